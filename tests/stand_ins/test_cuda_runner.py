"""ONNX Runtime's real CUDA provider under blockc's runner, on stand-in libraries. No kernel computes."""

import numpy as np
import onnx
import onnxruntime
import pytest

import blockc
from blockc import MachineError
from blockc.backends.onnxruntime import cuda_runner
from blockc.onnx.attention.kv_cache import DecodeLayout
from blockc.runtime.loading import start_engine
from tests.stand_ins import libraries
from tests.stand_ins.machine import use_gpu
from tests.support import DECODER, MASK, merged, on_this_cpu, states

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("gpu")]


def session_of_edited_graph(write_spec, edit):
    bundle = blockc.compile(write_spec(layers=1), target="cuda", dtype="fp32")
    path = bundle.path / "packed.onnx"
    model = onnx.load(path, load_external_data=False)
    edit(model.graph)
    onnx.save(model, path)
    return start_engine(bundle)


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
    session = build({"target": "cuda"}, **merged(DECODER, {"layers": 1})).model.runner._worker.session.real
    caches = {"key": np.zeros((1, 2, 48, 16), np.float16), "value": np.zeros((1, 2, 40, 16), np.float16)}
    inputs = {"token_ids": np.ones((1, 3), int), "past_lengths": np.array([4]), "read_tokens": np.array([0])}
    with pytest.raises(Exception, match="GroupQueryAttention"):
        session.run(None, inputs | {f"past_key_values.0.{name}": x for name, x in caches.items()})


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

    monkeypatch.setattr(engine.model.runner._worker.session, "run_with_iobinding", fail)
    with pytest.raises(MachineError, match=r"a kernel is missing$"):
        engine.run(hidden_states=states(1, 4, 32))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_products_of_many_rows_dequantise_no_matrix(build, kind, dtype):
    use_gpu((9, 0))
    spec = merged(DECODER, {"layers": 1, "width": 128, "embeddings": {"vocab": 64}})
    engine = build({"target": "cuda", "quantize": kind, "dtype": dtype}, **spec)
    libraries.launched_kernels()
    engine.run(input_ids=np.ones((1, 32), int))
    launched = libraries.launched_kernels()
    assert any("FpAIntB" in name for name in launched), launched
    assert not [name for name in launched if "Dequantize" in name]


def test_a_layer_has_four_products(write_spec):
    spec = write_spec(**merged(DECODER, {"layers": 3, "block": {"ffn": {"activation": "swiglu"}}}))
    graph = onnx.load(blockc.compile(spec, target="cuda").path / "step.onnx", load_external_data=False).graph
    assert sum(node.op_type == "Gemm" and node.name.startswith("layers.1.") for node in graph.node) == 4


def test_prompts_of_any_length_take_flash_attention(build):
    use_gpu((9, 0))
    engine = build({"target": "cuda"}, **merged(DECODER, {"layers": 1}))
    settings = engine.model.runner._worker.session.get_provider_options()[cuda_runner.PROVIDER]
    assert settings["sdpa_kernel"] == "19"
    for length in (2, 7, 30):
        libraries.launched_kernels()
        engine.generate([[1] * length], 1)
        assert any("flash_fwd" in name for name in libraries.launched_kernels())
    config = blockc.export_triton(engine.bundle, "repo") / "config.pbtxt"
    assert 'key: "sdpa_kernel" value: "19"' in " ".join(config.read_text().split())


def test_a_step_that_copies_from_the_host_is_never_replayed(write_spec, monkeypatch, gpu, caplog):
    """A sum with a size is such a copy, since sizes are on the host."""
    initialize = DecodeLayout.__init__

    def through_the_host(self, emit, *inputs):
        initialize(self, emit, *inputs)
        self.last_positions = emit.Add(self.last_positions, emit.Sub(self.count, self.count))

    monkeypatch.setattr(DecodeLayout, "__init__", through_the_host)
    engine = blockc.load(blockc.compile(write_spec(**DECODER, layers=1), target="cuda"))
    assert engine.generate([[1, 2]], 8) == on_this_cpu(engine.bundle).generate([[1, 2]], 8)
    assert not gpu.calls["cuGraphLaunch"]
    assert "depends on the host" in caplog.text


def test_an_older_onnx_runtime_replays_nothing_and_says_so(build, monkeypatch, gpu, caplog):
    monkeypatch.setattr(onnxruntime, "__version__", "1.30.0")
    engine = build({"target": "cuda"}, **merged(DECODER, {"layers": 1}))
    assert engine.generate([[1, 2]], 8) == on_this_cpu(engine.bundle).generate([[1, 2]], 8)
    assert not gpu.calls["cuGraphLaunch"]
    assert "cannot replay CUDA graphs" in caplog.text
