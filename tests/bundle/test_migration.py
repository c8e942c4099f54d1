"""Bundles that the released blockc wrote open, whole, in this one."""

from pathlib import Path

import numpy as np
import pytest

import blockc
from blockc.bundle.opening import open_bundle
from blockc.runtime.loading import probing
from blockc.runtime.replay import replay
from tests.frontend.test_families import FAMILIES, assert_matches, main_class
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
def test_the_specs_that_it_imported_still_match_transformers(tmp_path):
    run_released(tmp_path, "import blockc")
    models = {}
    for path in Path("blockc/weights/families").glob("*.yaml"):
        family = FAMILIES[path.stem]
        example = family.part("examples", {})[0]
        models[path.stem] = published(family.written.model_type[0], main_class(family), path.stem, **example)
    assert len(models) == 16
    run_released(tmp_path, "import blockc, sys; [*map(blockc.import_model, sys.argv[1:])]", *models)
    for name, model in models.items():
        assert_matches(blockc.load(blockc.compile(f"{name}.yaml")), model)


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
