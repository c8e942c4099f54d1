"""ONNX Runtime's real CUDA provider under blockc's runner, on stand-in libraries. No kernel computes."""

import numpy as np
import onnx
import onnxruntime
import pytest

import blockc
from blockc import MachineError
from blockc.backends.onnxruntime import cuda_runner
from tests.stand_ins import libraries
from tests.stand_ins.machine import use_gpu
from tests.support import DECODER, MASK, merged, states

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("gpu")]


def session_of_edited_graph(write_spec, edit):
    bundle = blockc.compile(write_spec(layers=1), target="cuda", dtype="fp32")
    path = bundle.path / "packed.onnx"
    model = onnx.load(path, load_external_data=False)
    edit(model.graph)
    onnx.save(model, path)
    return cuda_runner.CudaRunner(path, bundle.manifest)


@pytest.mark.parametrize(
    ("capability", "dtype", "causal", "kernel"),
    [
        ((9, 0), "fp16", True, "flash_fwd"),
        ((9, 0), "bf16", True, "flash_fwd"),
        ((9, 0), "fp16", False, "flash_fwd"),
        ((9, 0), "fp32", True, "attention_kernel_batched"),
        ((7, 5), "fp16", True, "attention_kernel_batched"),
    ],
)
def test_the_provider_picks_a_fused_attention_kernel(build, capability, dtype, causal, kernel):
    use_gpu(capability)
    attention = {"causal": causal, "head_size": 64}
    engine = build({"target": "cuda", "dtype": dtype}, layers=1, block={"attention": attention})
    libraries.launched_kernels()
    engine.run(hidden_states=states(*MASK.shape, 32), attention_mask=MASK)
    launched = libraries.launched_kernels()
    assert any(kernel in name for name in launched), launched


def test_a_node_without_a_cuda_kernel_is_refused(write_spec):
    def use_an_operator_of_the_cpu_alone(graph):
        node = next(node for node in graph.node if node.op_type == "BiasGelu")
        node.CopyFrom(onnx.helper.make_node("Celu", node.input[:1], node.output, "the planted node"))

    with pytest.raises(MachineError, match="would compute the planted node on the CPU"):
        session_of_edited_graph(write_spec, use_an_operator_of_the_cpu_alone)


def test_the_provider_checks_its_inputs(build):
    """It limits this operator to empty caches, which the interpreter's caller must respect."""
    runner = build({"target": "cuda"}, **merged(DECODER, {"layers": 1})).model.runner
    session = runner._session.real
    with pytest.raises(Exception, match="batch_size must be 1"):
        session.run(
            None,
            {
                "token_ids": np.ones((2, 3), int),
                "past_lengths": np.array([4, 4]),
                "read_tokens": np.array([0]),
            }
            | {f"past_key_values.0.{x}": np.zeros((2, 2, 48, 16), np.float16) for x in ("key", "value")},
        )


def test_a_missing_cudnn_is_named_before_any_work(write_spec, monkeypatch):
    monkeypatch.setattr(cuda_runner, "_CUDNN", "libcudnn.so.missing")
    with pytest.raises(MachineError, match=r"(?s)needs cuDNN.*onnxruntime-gpu\[cuda,cudnn\]"):
        blockc.compile(write_spec(), target="cuda", require_device=True)


def test_a_build_without_the_provider_is_named(write_spec, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(MachineError, match="has no CUDA provider"):
        blockc.compile(write_spec(), target="cuda", require_device=True)


def test_only_a_lack_of_memory_gets_advice_about_memory(build, monkeypatch):
    engine = build({"target": "cuda"}, layers=1, block={"ffn": {"hidden": 2**13}})
    libraries.limit_allocations(0)
    with pytest.raises(MachineError, match="send smaller batches"):
        engine.run(hidden_states=states(8, 48, 32))

    def fail(*_):
        raise RuntimeError("a kernel is missing")

    monkeypatch.setattr(engine.model.runner._session, "run_with_iobinding", fail)
    with pytest.raises(MachineError, match=r"a kernel is missing$"):
        engine.run(hidden_states=states(1, 4, 32))
