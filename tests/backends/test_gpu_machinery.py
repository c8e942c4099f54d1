"""The parts of the GPU engines that need no GPU. Nothing here stands in for one."""

import gc
import json
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import blockc
from blockc import CheckError, InputError, MachineError
from blockc.backends.cuda.dlpack import DL_CPU, DL_CUDA, DeviceArray, address_of, is_on_gpu
from blockc.backends.cuda.graph_cache import GraphCache
from blockc.backends.onnxruntime import cuda_runner
from blockc.backends.onnxruntime.cpu_runner import CpuRunner
from blockc.backends.onnxruntime.library import open_session
from blockc.backends.onnxruntime.settings import provider_settings
from blockc.backends.plans import mismatches
from blockc.backends.tensorrt import builder as trt_builder
from blockc.backends.tensorrt.library import library
from blockc.bundle.manifest import PlanInfo
from blockc.progress import silent
from tests.support import cli, contents, needs_rtx
from tests.support.onnx_nodes import one_node


def load_error(bundle):
    script = (
        "import sys, blockc\ntry: blockc.load(sys.argv[1])\nexcept blockc.MachineError as error: print(error)"
    )
    return subprocess.check_output(
        [sys.executable, "-c", script, bundle], text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )


@pytest.mark.parametrize("target", ["cuda", pytest.param("tensorrt-rtx", marks=needs_rtx)])
def test_without_a_gpu_the_bundle_says_so_and_does_not_load(write_spec, target):
    result = cli("compile", write_spec(), "--target", target, "-o", "out")
    assert result.returncode == 0
    assert "THE ENGINE HAS NOT RUN ON A GPU" in result.stdout
    check = json.loads(Path("out/manifest.json").read_text())["check"]
    assert (check["engine_has_run"], check["device"][:7]) == (False, "the CPU")
    assert "NVIDIA" in load_error("out")
    before, built = contents("out"), cli("build", "out")
    assert (built.returncode, "NVIDIA" in built.stderr, contents("out")) == (3, True, before)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--target", "cuda", "--require-device"], 3, "NVIDIA"),
        (["--target", "tensorrt"], 3, "--graph-only"),
        (["--require-device"], 3, "NVIDIA"),
        ([], 0, "cpu, fp32"),
    ],
)
def test_what_a_machine_without_a_gpu_answers(write_spec, arguments, status, words):
    result = cli("compile", write_spec(), *arguments)
    assert result.returncode == status
    assert words in result.stdout + result.stderr


def test_options_that_do_not_combine(write_spec):
    with pytest.raises(InputError, match="has no plan"):
        blockc.compile(write_spec(), target="cuda", graph_only=True)
    with pytest.raises(InputError, match="no engine to run"):
        blockc.compile(write_spec(), target="tensorrt", graph_only=True, require_device=True)


def test_a_missing_library_is_named(write_spec, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(MachineError, match="pip install tensorrt`"):
        blockc.compile(write_spec(), target="tensorrt")


def test_a_bundle_without_its_plan_names_the_command(write_spec):
    bundle = blockc.compile(write_spec(), "my bundle", target="tensorrt", graph_only=True)
    assert "model.plan" not in contents(bundle)
    with pytest.raises(MachineError, match=r"(?s)needs a plan for tensorrt.*`blockc build 'my bundle'`"):
        blockc.load(bundle)


@needs_rtx
def test_a_plan_from_another_version_shows_both(write_spec):
    path = blockc.compile(write_spec(), "out", target="tensorrt-rtx").path / "manifest.json"
    here = library("tensorrt-rtx").name
    path.write_text(path.read_text().replace(here, "tensorrt-rtx 1.6.0"))
    with pytest.raises(
        MachineError, match=f"(?s)with tensorrt-rtx 1.6.0, and this machine has {here}.*blockc build"
    ):
        blockc.load("out")
    Path("out/model.plan").unlink()
    with pytest.raises(MachineError, match=r"(?s)has only its graph.*blockc build"):
        blockc.load("out")


def test_what_a_plan_is_tied_to():
    plan = PlanInfo("tensorrt 11.0", "Linux x86_64", ("SM80", "SM86"))
    assert mismatches(plan, PlanInfo("tensorrt 11.0", "Linux x86_64", ("SM86",))) == []
    assert mismatches(plan, PlanInfo("tensorrt 11.0", "Windows AMD64", ("SM90",))) == [
        "it was built on Linux x86_64, and this machine has Windows AMD64",
        "it was built for SM80, SM86, and this GPU is SM90",
    ]


def test_build_needs_neither_torch_nor_onnx_and_runs_every_probe(write_spec, monkeypatch):
    bundle = blockc.compile(write_spec(), "out", target="cpu")
    script = (
        "import sys; sys.modules.update(torch=None, onnx=None, onnx_ir=None);"
        "from blockc.cli import main; sys.argv = ['blockc', 'build', 'out']; main()"
    )
    assert "passed on cpu" in subprocess.check_output([sys.executable, "-c", script], text=True)

    Path("out/tokenizer.json").touch()
    assert blockc.load(blockc.build("out", "elsewhere")).bundle.path == Path("elsewhere")
    Path("out/tokenizer.json").unlink()

    def wrong_when_long(self, inputs):
        return {
            k: v * (1.001 if inputs["sequence.counts"].tolist() == [48] else 1)
            for k, v in run(self, inputs).items()
        }

    run, before = CpuRunner.run, contents("out")
    monkeypatch.setattr(CpuRunner, "run", wrong_when_long)
    blockc.load(bundle)
    with pytest.raises(CheckError, match=r'probe "(longest|padded, with long rows)"'):
        blockc.build(bundle)
    assert contents("out") == before


@needs_rtx
def test_the_builder_uses_the_specs_limits_and_shows_progress(write_spec, monkeypatch):
    profiles, make = [], trt_builder._optimization_profile
    monkeypatch.setattr(
        trt_builder,
        "_optimization_profile",
        lambda *arguments: profiles.append(make(*arguments)) or profiles[0],
    )
    shapes = []

    def watch(stage, *_):
        if stage.startswith("TensorRT") and not shapes:
            for name in ("hidden_states", "sequence.counts", "sequence.columns"):
                shapes.append(list(map(tuple, profiles[0].get_shape(name))))

    blockc.compile(write_spec(limits={"batch": 12, "sequence": 40}), target="tensorrt-rtx", progress=watch)
    # 480 tokens are rounded up to 512, and the spare ones get rows of their own.
    assert shapes == [[(1, 32), (320, 32), (512, 32)], [(1,), (8,), (16,)], [(1,), (40,), (40,)]]


@needs_rtx
@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_off_unless_asked_for(write_spec, monkeypatch, tf32):
    flags, choose = [], trt_builder._set_architectures

    def watching(lib, config, current):
        flags.append(config.get_flag(lib.trt.BuilderFlag.TF32))
        return choose(lib, config, current)

    monkeypatch.setattr(trt_builder, "_set_architectures", watching)
    bundle = blockc.compile(write_spec(), target="tensorrt-rtx", dtype="fp32", tf32=tf32)
    assert flags == [tf32]
    assert provider_settings(bundle.manifest)["use_tf32"] == ("1" if tf32 else "0")


@needs_rtx
@pytest.mark.parametrize("where", ["progress", "logger"])
def test_an_interrupted_build_leaves_nothing(write_spec, monkeypatch, where):
    def interrupt(stage, *_):
        if where == "progress" and stage.startswith("TensorRT"):
            raise KeyboardInterrupt

    if where == "logger":
        monkeypatch.setattr(
            type(library("tensorrt-rtx").logger), "log", lambda *_: signal.raise_signal(signal.SIGINT)
        )
    with pytest.raises(KeyboardInterrupt):
        blockc.compile(write_spec(), "out/x", target="tensorrt-rtx", progress=interrupt)
    assert not contents("out")


@needs_rtx
def test_an_input_that_tensorrt_would_ignore_is_an_error():
    x = np.zeros((2, 2, 64), np.float16)
    lengths = np.ones((2, 2), np.int64)
    model, _ = one_node(
        "Attention", [x, x, x, None, None, None, lengths], {"q_num_heads": 2, "kv_num_heads": 2}
    )
    for tensor in model.graph.input:
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
        tensor.type.tensor_type.shape.dim[1].dim_param = "sequence"
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, "model.onnx")
    profile = dict.fromkeys(["batch", "sequence"], (1, 1, 2))
    with pytest.raises(MachineError, match=r"would ignore an input.*in6"):
        trt_builder.build_plan(
            library("tensorrt-rtx"), Path("model.onnx"), Path("plan"), [profile], ("SM89",), False, silent
        )
    assert not Path("plan").exists()


def test_compute_that_lands_on_the_cpu_is_refused(write_spec):
    bundle = blockc.compile(write_spec(block={"attention": {"causal": True}}), target="cuda", dtype="fp32")
    options = cuda_runner.cuda_options(bundle.manifest)
    packed = open_session(bundle.path / "packed.onnx", options, "CPUExecutionProvider", {}, "")
    with pytest.raises(MachineError, match=r"would compute .* on the CPU") as caught:
        cuda_runner.require_placement(packed)
    assert "padding/" not in str(caught.value)


def test_dlpack_shares_memory_both_ways():
    tensor = torch.arange(24.0).reshape(4, 2, 3)
    array = DeviceArray.borrow(tensor)
    assert (array.shape, array.dtype, address_of(array)) == ((4, 2, 3), np.float32, tensor.data_ptr())
    assert not DeviceArray.borrow(tensor.mT).is_contiguous
    torch.from_dlpack(DeviceArray.over(address_of(array), tensor, array.shape, (DL_CPU, 0))[2:]).zero_()
    assert tensor.sum() == sum(range(12))


def test_a_device_array_lives_as_long_as_its_consumer():
    memory = torch.arange(6.0)
    alive, consumer = (
        weakref.ref(memory),
        torch.from_dlpack(DeviceArray.over(memory.data_ptr(), memory, (2, 3), (DL_CPU, 0))),
    )
    del memory
    gc.collect()
    assert (alive() is not None, consumer[1, 2]) == (True, 5)
    del consumer
    gc.collect()
    assert alive() is None


def test_a_capsule_carries_the_arrays_device():
    array = DeviceArray.over(256, None, (2, 3), (DL_CUDA, 0))
    assert is_on_gpu(array)
    assert not is_on_gpu(torch.ones(1))
    with pytest.raises((BufferError, RuntimeError), match="Unsupported device"):
        np.from_dlpack(array)
    assert address_of(DeviceArray.borrow(array)[1:]) == 256 + 12


def test_only_tensorrt_keeps_outputs_on_the_device(token_bundle):
    with pytest.raises(InputError, match="host arrays only"):
        blockc.load(token_bundle).run_on_device(input_ids=[[1]])


def test_only_recurring_shapes_are_kept_and_stale_ones_make_room():
    repeats, kept = GraphCache(), []

    def call(shape):
        if repeats.get(shape) is None and repeats.is_worth_keeping(shape):
            repeats.keep(shape, shape)
            kept.append(shape)

    for shape in range(1000, 1500):
        call(shape)
    assert not kept
    for shape in list(range(1, 12)) * 50:
        call(shape)
    assert len(kept) == len(set(kept)) == 8
    for _ in range(200):
        call("new")
    assert kept[8:] == ["new"]


def test_a_gpu_tensor_is_asked_to_order_its_work(monkeypatch):
    streams, export = [], DeviceArray.__dlpack__
    monkeypatch.setattr(
        DeviceArray, "__dlpack__", lambda self, stream: streams.append(stream) or export(self)
    )
    DeviceArray.borrow(DeviceArray.over(256, None, (2,), (DL_CUDA, 0)))
    assert streams == [1]
