"""A backend is one file and one line in a list."""

import ast
import subprocess
import sys

import numpy as np
import pytest

import blockc
from blockc import CheckError, InputError, MachineError
from blockc.backends import BACKENDS
from blockc.quantization.formats import Format
from tests.support import DECODER, MASK, ROOT, TOKENS, assert_close
from tests.support.toy_backend import Toy, ToyRunner


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", Toy())


@pytest.mark.parametrize("changes", [TOKENS, DECODER], ids=["encoder", "decoder"])
def test_it_compiles_checks_loads_and_inspects(write_spec, toy, changes):
    spec = write_spec(**changes, layers=1)
    bundle = blockc.compile(spec, "toy", target="toy")
    check = bundle.manifest.check
    assert (check.engine_has_run, check.device) == (True, ToyRunner.device)
    ours, theirs = blockc.load(bundle), blockc.load(blockc.compile(spec, "cpu"))
    inputs = {"input_ids": MASK * np.arange(9), "attention_mask": MASK}
    assert_close(ours.run(**inputs)["last_hidden_state"], theirs.run(**inputs)["last_hidden_state"])
    if changes is DECODER:
        assert ours.generate([[1, 2], [3]], 4) == theirs.generate([[1, 2], [3]], 4)
    assert blockc.assert_valid(bundle).runs[-1].device == ToyRunner.device
    assert "attention: fused as Attention" in blockc.inspect(bundle).summary()
    assert blockc.build(bundle).manifest.check.device == ToyRunner.device
    with pytest.raises(InputError, match="Triton has no backend for `toy`"):
        blockc.export_triton(bundle, "repo")


def test_an_engine_that_computes_wrongly_fails_the_compile(write_spec, toy, monkeypatch):
    run = ToyRunner.run
    monkeypatch.setattr(ToyRunner, "run", lambda *args: {name: x * 1.001 for name, x in run(*args).items()})
    with pytest.raises(CheckError, match="the graph passes on the CPU, and fails on the CPU, on ONNX's"):
        blockc.compile(write_spec(layers=1), target="toy")


def test_build_and_load_catch_an_engine_that_is_wrong_only_for_the_head_alone(write_spec, toy, monkeypatch):
    def wrong_for_few_reads(self, inputs):
        found, reads_all = run(self, inputs), len(inputs["read_tokens"]) == len(inputs["hidden_states"])
        return found if reads_all else found | {"sentence_embedding": found["sentence_embedding"] * 1.001}

    bundle = blockc.compile(write_spec(layers=1, head={"kind": "pooling", "pool": "first"}), target="toy")
    run = ToyRunner.run
    monkeypatch.setattr(ToyRunner, "run", wrong_for_few_reads)
    for start in (blockc.build, blockc.load):
        with pytest.raises(CheckError, match="a wrong `sentence_embedding`"):
            start(bundle)


def test_it_gets_only_the_dtypes_and_formats_that_it_declares(write_spec, toy, monkeypatch):
    monkeypatch.setattr(Toy, "devices", ("cuda",))
    monkeypatch.setattr(Toy, "formats", {"int8": Format(8, None)})
    manifest = blockc.compile(write_spec(layers=1), target="toy", quantize="int8").manifest
    assert (manifest.dtype, manifest.quantization.kind) == ("fp32", "int8")
    with pytest.raises(InputError, match="no kernels for quantised weights in int4"):
        blockc.compile(write_spec(layers=1), target="toy", quantize="int4")


def test_an_engine_that_cannot_run_here_is_not_recorded_as_run(write_spec, toy, monkeypatch):
    def lacking(self, device):
        raise MachineError("the toy is not installed", "install it")

    monkeypatch.setattr(Toy, "require_device", lacking)
    bundle = blockc.compile(write_spec(layers=1), target="toy")
    assert "THE ENGINE HAS NOT RUN: the toy is not installed" in bundle.summary()
    monkeypatch.delitem(BACKENDS, "toy")
    with pytest.raises(MachineError, match="has no engine for `toy`"):
        blockc.load(bundle)


def test_no_code_outside_the_backends_compares_a_targets_name():
    paths = [
        path for path in (ROOT / "blockc").rglob("*.py") if "backends" not in path.relative_to(ROOT).parts
    ]
    assert len(paths) > 100
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare | ast.Dict | ast.MatchValue):
                names = [x.value for x in ast.walk(node) if isinstance(x, ast.Constant)]
                assert not BACKENDS.keys() & names, f"{path}:{node.lineno}"


def test_the_list_of_backends_imports_no_runtime():
    libraries = "{'torch', 'onnx', 'onnx_ir', 'onnxruntime', 'tensorrt_rtx', 'cuda'}"
    script = f"import sys, blockc.backends; print(sorted({libraries} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"
