"""An engine in a service of one's own, and in Triton's repository."""

import gc
import re
import sys
import tomllib
import weakref
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

import blockc
from blockc import InputError
from tests.support import DECODER, ROOT, assert_close, bare_session, cli, contents
from tests.support.servers import started


def test_the_example_service(embedder):
    with started(sys.executable, ROOT / "examples/service.py", embedder.path, 0) as server:
        assert_close(server.request("/", ["the cat", "a"])[1], blockc.load(embedder).embed(["the cat", "a"]))
        assert {server.request("/", body)[0] for body in ("a", [1], b"{", ["a " * 99])} == {400}
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_closing_frees_an_engine_but_not_under_a_stream(write_spec):
    bundle, count = blockc.compile(write_spec(**DECODER)), psutil.Process().num_threads
    gc.collect()
    before = count()
    with blockc.load(bundle, threads=4, spin=False) as engine:
        assert count() == before + 3
        runner, expected, stream = (
            weakref.ref(engine.model.runner),
            engine.generate([[1]], 5),
            engine.stream([[1]], 5),
        )
    assert [[token.id for token in stream]] == expected
    assert runner() is None
    engine.close()
    for call in (
        lambda: engine.run(input_ids=[[1]]),
        lambda: engine.generate([[1]], 1),
        engine.new_cache,
        engine.warm_up,
    ):
        with pytest.raises(InputError, match="closed"):
            call()


@pytest.mark.parametrize("name", ["patches", "encoder-decoder", "masked", "lora"])
def test_warming_up_any_kind_of_engine(name, monkeypatch):
    engine, sizes = (
        blockc.load(blockc.compile(ROOT / f"specs/{name}.yaml", set={"width": 32, "layers": 1})),
        [],
    )
    method = "generate" if engine.bundle.manifest.decoding else "run"
    real = getattr(engine, method)

    def noting(*given, **named):
        sizes.append(len(given[0] if given else named[next(iter(engine.signature.inputs))]))
        return real(*given, **named)

    monkeypatch.setattr(engine, method, noting)
    engine.warm_up(batch=3)
    assert sizes == [1, 3]
    with pytest.raises(InputError):
        engine.warm_up(length=10**6)


def test_the_slim_requirements_agree_with_the_packages_own():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    own = {
        each.partition(";")[0] for each in project["dependencies"] + project["optional-dependencies"]["serve"]
    }
    slim = {
        line
        for path in ROOT.glob("requirements/*.txt")
        for line in re.findall(r"(?m)^\w[^;\n]*", path.read_text())
    }
    assert {each.partition(";")[0] for each in project["optional-dependencies"]["serve"]} < slim < own


def config_of(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), triton.ModelConfig())


@pytest.mark.parametrize("name", ["embedder", "lora"])
def test_tritons_schema_reads_the_config_and_plain_onnx_runtime_runs_the_graph(embedder, name):
    bundle = embedder if name == "embedder" else blockc.compile(ROOT / "specs/lora.yaml", set={"width": 32})
    assert cli("triton", bundle.path, "-o", "a repo").returncode == 0
    config = config_of(folder := Path("a repo", name))
    assert (config.name, config.backend, config.max_batch_size) == (
        name,
        "onnxruntime",
        bundle.manifest.signature.max_batch,
    )
    assert config.HasField("dynamic_batching")
    assert config.instance_group[0].kind == triton.ModelInstanceGroup.KIND_CPU
    session = onnxruntime.InferenceSession(
        folder / "1/model.onnx/model.onnx", providers=["CPUExecutionProvider"]
    )
    for stated, real in zip(
        [*config.input, *config.output], session.get_inputs() + session.get_outputs(), strict=True
    ):
        dims = stated.reshape.shape if stated.HasField("reshape") else stated.dims
        assert stated.dims
        assert [stated.name, -1, *dims] == [real.name, *(x if isinstance(x, int) else -1 for x in real.shape)]
        assert (
            stated.data_type
            == {"tensor(int64)": triton.TYPE_INT64, "tensor(float)": triton.TYPE_FP32}[real.type]
        )
    ids, mask = np.array([[9, 9, 9, 2, 7], [2, 5, 6, 7, 3]]), np.array([[0, 0, 0, 1, 1], [1] * 5])
    extra = {"token_type_ids": 0 * ids} if name == "embedder" else {"adapter_ids": np.array([1, 0])}
    found, engine = (
        session.run(None, {"input_ids": ids, "attention_mask": mask, **extra}),
        blockc.load(bundle),
    )
    alone = engine.run(input_ids=[[2, 7]], adapter=next(iter(engine.signature.adapters), None))
    for output, expected in zip(found, alone.values(), strict=True):
        assert_close(output[0, 3:] if output.ndim == 3 else output[0], expected[0])


@pytest.mark.parametrize("name", ["input_ids", "token_type_ids"])
def test_the_bare_graph_gives_no_number_for_a_bad_id(token_bundle, name):
    inputs = {name: np.ones((2, 3), np.int64) for name in token_bundle.manifest.signature.inputs}
    inputs[name][0, 1] = -1
    (found,) = bare_session(token_bundle).run(["sentence_embedding"], inputs)
    assert (np.isnan(found[0]).all(), np.isfinite(found[1]).all()) == (True, True)


def test_a_gpu_model_keeps_the_precision_that_was_checked(write_spec):
    config = config_of(
        blockc.export_triton(blockc.compile(write_spec(), target="cuda", dtype="fp32"), "repo")
    )
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters), config.optimization.graph.level) == (
        "cuda",
        {"sdpa_kernel": "19", "use_tf32": "0"},
        2,
    )
    assert config.instance_group[0].kind == triton.ModelInstanceGroup.KIND_GPU


@pytest.mark.parametrize(
    ("target", "changes", "words"),
    [
        ("tensorrt-rtx", {}, "`tensorrt-rtx`"),
        ("inductor", {}, "`inductor`"),
        ("tensorrt", DECODER, "a decoder's plan"),
    ],
)
def test_what_triton_has_no_backend_for(write_spec, target, changes, words):
    bundle = blockc.compile(write_spec(**changes, layers=1), target=target, graph_only=True)
    with pytest.raises(InputError, match=f"no backend for {words}"):
        blockc.export_triton(bundle, "repo")


def test_a_repository_loses_nothing(embedder, write_spec, monkeypatch):
    folder = blockc.export_triton(embedder, "repo")
    assert blockc.export_triton(embedder, "repo") == folder
    (folder / "config.pbtxt").write_text("edited")
    before, unbuilt = contents("repo"), blockc.compile(write_spec(), target="tensorrt", graph_only=True)
    for bundle, options, message in [
        (embedder, {}, "was edited"),
        (embedder, {"name": '../x"\n'}, "cannot be a model's name"),
        ("nowhere", {}, "not a bundle"),
    ]:
        with pytest.raises(InputError, match=message):
            blockc.export_triton(bundle, "repo", **options)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(blockc.MachineError, match="pip install tensorrt"):
        blockc.export_triton(unbuilt, "repo", name="unbuilt")
    assert contents("repo") == before
    with pytest.raises(InputError, match="cannot write"):
        blockc.export_triton(embedder, folder / "config.pbtxt")
