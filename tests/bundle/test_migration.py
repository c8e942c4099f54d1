"""Bundles that the released blockc wrote open, whole, in this one."""

from pathlib import Path

import numpy as np
import pytest

import blockc
from blockc.bundle.opening import open_bundle
from blockc.frontend.weights import load_weights
from blockc.frontend.weights.proof import valid_proof
from blockc.runtime.loading import probing
from blockc.runtime.replay import replay
from blockc.spec import read_spec
from tests.frontend.test_families import FAMILIES, main_class
from tests.support import MASK, assert_close, contents, on_this_cpu, published
from tests.support.released import BUNDLES, run_released, write_released_bundles
from tests.support.servers import serving, tensor

IDS = np.where(MASK, np.arange(MASK.size).reshape(MASK.shape) % 50, 10**9)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    write_released_bundles(folder, BUNDLES)
    return folder


@pytest.mark.slow
def test_the_proofs_of_imported_specs_still_hold(tmp_path):
    run_released(tmp_path, "import blockc")
    names = [path.stem for path in Path("blockc/weights/families").glob("*.yaml")]
    assert len(names) == 16
    for name in names:
        family = FAMILIES[name]
        published(family.written.model_type[0], main_class(family), name, **family.part("examples", {})[0])
    run_released(tmp_path, "import blockc, sys; [*map(blockc.import_model, sys.argv[1:])]", *names)
    proved = [name for name in names if read_spec(f"{name}.yaml").written.proof]
    assert len(proved) >= 15
    for name in proved:
        file = read_spec(f"{name}.yaml")
        assert valid_proof(file, load_weights(file)), name
        changed = read_spec(f"{name}.yaml", ["block.norm.eps=0.01"])
        assert not valid_proof(changed, load_weights(changed)), name


def test_each_one_runs_validates_and_inspects_unchanged(released):
    for name in BUNDLES:
        before, bundle = contents(released / name), open_bundle(released / name)
        assert b'"format_version": 3' in before["manifest.json"]
        engine = on_this_cpu(bundle)
        assert replay(probing(engine), bundle, everything=True)
        assert not engine.run(input_ids=IDS, attention_mask=MASK)["last_hidden_state"][MASK == 0].any()
        blockc.assert_valid(bundle)
        inspection = blockc.inspect(bundle)
        assert "layers.0.attention" in inspection.summary()
        assert "Attention<" in inspection.ir()
        assert contents(released / name) == before

    old = released / "cpu classifier"
    new = blockc.compile(released / "cpu classifier.yaml", "new")
    inputs = {"input_ids": IDS, "attention_mask": MASK, "outputs": ["sentence_embedding"]}
    expected = blockc.load(new).run(**inputs)["sentence_embedding"]
    for folder in (old, blockc.build(old, "rebuilt")):
        assert_close(blockc.load(folder).run(**inputs)["sentence_embedding"], expected)
    assert "1/model.onnx/model.onnx" in contents(blockc.export_triton(old, "repo", name="old"))
    with serving(open_bundle(old), "--name", "old") as server:
        status, body = server.request("/v2/models/old/infer", {"inputs": [tensor(data=IDS[3].tolist())]})
    assert status == 200
    assert_close(body["outputs"][-1]["data"], expected[3])


@pytest.mark.slow
def test_inductor_plans_load_as_they_are_and_build_again(tmp_path):
    names = [name for name in BUNDLES if "inductor" in name]
    write_released_bundles(tmp_path, names, graph_only=False)
    for name in names:
        results = [
            blockc.load(folder).run(input_ids=IDS, attention_mask=MASK)["last_hidden_state"]
            for folder in (name, blockc.build(name, "rebuilt"))
        ]
        assert_close(*results)
