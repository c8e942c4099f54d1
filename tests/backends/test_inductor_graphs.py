"""What needs no C++ compiler: the `inductor` target's graphs, their packing, and the traced kernels."""

import re
from itertools import product

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
import yaml

import blockc
from blockc import InputError, MachineError
from blockc.backends import BACKENDS
from blockc.backends.buckets import axis_limits
from blockc.backends.cuda.graph_cache import GraphCache
from blockc.backends.inductor.aot import kernels, step_kernels
from blockc.backends.inductor.aot.compiling import for_all_sizes
from blockc.backends.inductor.aot.exporting import export
from blockc.backends.inductor.aot.pieces import cut
from blockc.backends.inductor.aot.tracer import Tracer
from blockc.backends.inductor.cuda_graphs import MAX_GRAPHS, REPEATS
from blockc.onnx.conventions import function_kind
from blockc.onnx.interpreter.evaluation import read
from blockc.runtime.loading import probing
from blockc.runtime.packing import Packer
from blockc.runtime.replay import replay
from blockc.verify.executor import Executor
from tests.stand_ins.attention import cuda_operators
from tests.support import DECODER, MASK, TOKENS, assert_close, bare_session, merged, on_this_cpu
from tests.support.random_specs import random_spec

GRAPH_ONLY = {"target": "inductor", "graph_only": True}


@pytest.fixture
def cuda_operators_on_the_cpu():
    with cuda_operators():
        yield


class Untraced(Executor):
    """The kernels that would be compiled, called one by one."""

    def __init__(self, model, flash):
        super().__init__(model)
        self._tracers = {
            x: Tracer(model, torch.device("cpu"), flash, x) for x in {False, model.graph.name == "decode"}
        }
        held = model.graph.initializers.values()
        self._weights = {
            x: read(x.const_value) for x in held if isinstance(x.const_value, onnx_ir.ExternalTensor)
        }

    def evaluate(self, nodes, given, wanted):
        is_step = any(x.name == "token_ids" and tensor.shape[1] == 1 for x, tensor in given.items())
        return self._tracers[is_step].evaluate(nodes, given | self._weights, wanted)


def replay_kernels(bundle, flash):
    entries = bundle.manifest.entries
    runners = {name: Untraced(onnx_ir.load(bundle.path / x.graph), flash) for name, x in entries.items()}
    assert replay(probing(blockc.Engine(bundle, runners)), bundle, everything=True)


def check_random(write_spec, request, seed):
    dtype = ["fp32", "bf16", "fp32", "fp16", "fp32"][seed % 5]
    bundle = blockc.compile(write_spec(yaml.safe_dump(random_spec(seed))), dtype=dtype, **GRAPH_ONLY)
    for path in bundle.path.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
    replay_kernels(bundle, flash=False)
    if request.node.get_closest_marker("slow"):
        run_on_zeroed_examples(bundle)
    request.getfixturevalue("cuda_operators_on_the_cpu")
    replay_kernels(bundle, flash=True)
    return bundle


@pytest.mark.parametrize("seed", range(6))
def test_random_specs(write_spec, request, seed):
    check_random(write_spec, request, seed)


def run_on_zeroed_examples(bundle):
    """As AOTInductor does on a GPU to tune the kernels, where an index out of range ends the process."""
    cpu = torch.device("cpu")
    for entry in bundle.manifest.entries.values():
        model = onnx_ir.load(bundle.path / entry.graph)
        for piece in cut(model):
            with for_all_sizes():
                program = export(
                    piece, Tracer(model, cpu, False), cpu, axis_limits(bundle.manifest, entry), {}
                )
                assert program.module()(*map(torch.zeros_like, program.example_inputs[0]))


def test_examples_longer_than_a_table_of_positions(write_spec):
    run_on_zeroed_examples(blockc.compile(write_spec(**DECODER, layers=1), dtype="fp32", **GRAPH_ONLY))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6, 60))
def test_many_more_random_specs_also_export_with_cudas_operators(write_spec, request, seed):
    """On PyTorch's meta device, which has shapes and no values. No size may be fixed."""
    bundle, meta = check_random(write_spec, request, seed), torch.device("meta")
    for entry in bundle.manifest.entries.values():
        model = onnx_ir.load(bundle.path / entry.graph)
        for piece, is_step in product(cut(model), {False, entry.graph == "step.onnx"}):
            with for_all_sizes():
                assert export(
                    piece, Tracer(model, meta, True, is_step), meta, axis_limits(bundle.manifest, entry), {}
                ).graph.nodes


@pytest.mark.parametrize("attention", [{"window": 5}, {"window": 5, "causal": True}, {"kv_heads": 1}])
def test_flash_attentions_windows_and_groups(write_spec, cuda_operators_on_the_cpu, attention):
    base = DECODER if "window" not in attention or "causal" in attention else {}
    replay_kernels(
        blockc.compile(
            write_spec(**merged(base, {"block": {"attention": attention}})), dtype="fp32", **GRAPH_ONLY
        ),
        True,
    )


def test_depth_adds_calls_and_nothing_to_compile(write_spec):
    def pieces(layers):
        overrides = [{"layers": ["::2"], "attention": {"window": 4}}]
        spec = write_spec(**DECODER, layers=layers, final_norm=True, overrides=overrides)
        found = cut(onnx_ir.load(blockc.compile(spec, dtype="fp32", **GRAPH_ONLY).path / "step.onnx"))
        return len(found), len({piece.identity for piece in found})

    assert [pieces(5), pieces(9)] == [(6, 4), (10, 4)]


def test_plain_onnx_runtime_runs_the_functions_bodies(write_spec):
    spec = write_spec(**TOKENS, layers=3, block={"ffn": {"experts": {"count": 4, "top_k": 2}}})
    bundle, ids = (
        blockc.compile(spec, dtype="fp32", **GRAPH_ONLY),
        np.arange(MASK.size).reshape(MASK.shape) % 50,
    )
    model = onnx_ir.load(bundle.path / "model.onnx")
    assert {function_kind(each.name) for each in model.functions.values()} == {
        "Layer",
        "PackedAttention",
        "GroupedExperts",
    }
    assert {node.domain for body in model.functions.values() for node in body} == {"", "blockc"}
    inputs = {"input_ids": ids, "attention_mask": MASK, "token_type_ids": ids % 2}
    expected = blockc.load(blockc.compile(spec, "oracle")).run(**inputs)
    for found, each in zip(bare_session(bundle).run(None, inputs), expected.values(), strict=True):
        assert_close(found, each)
    blockc.assert_valid(bundle)


def test_a_program_that_holds_only_for_some_sizes_is_refused(write_spec, monkeypatch):
    bundle, cpu = blockc.compile(write_spec(layers=1), dtype="fp32", **GRAPH_ONLY), torch.device("cpu")
    monkeypatch.setitem(
        kernels.KERNELS, ("", "Gelu"), lambda x, approximate: x if x.shape[0] % 2 == 0 else -x
    )
    model = onnx_ir.load(bundle.path / "packed.onnx")
    with for_all_sizes(), pytest.raises(Exception, match="Constraints violated"):
        export(
            cut(model)[0],
            Tracer(model, cpu, False),
            cpu,
            axis_limits(bundle.manifest, bundle.manifest.entries["forward"]),
            {},
        )


def test_a_graph_alone_says_so_and_does_not_load(write_spec):
    bundle = blockc.compile(write_spec(**DECODER), **GRAPH_ONLY)
    assert "inductor on cuda, fp16" in bundle.summary()
    assert "THE ENGINE HAS NOT RUN ON A GPU" in bundle.summary()
    assert len(on_this_cpu(bundle).generate([[1, 2]], 3)[0]) == 3
    assert re.search(r"layers.1.attention: .*Gemm.*CachedAttention", blockc.inspect(bundle).summary())
    with pytest.raises(MachineError, match="blockc build"):
        blockc.load(bundle)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cpu", "device": "cuda"}, "runs on `cpu`, not `cuda`"),
        ({"target": "cuda", "device": "cpu"}, "runs on `cuda`, not `cpu`"),
        ({"target": "inductor", "device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"device": "cpu", "require_device": True}, "remove one"),
        ({"device": "gpu"}, "no device `gpu`"),
        ({"target": "inductor", "quantize": "fp8"}, "no kernels for quantised weights"),
        ({"target": "inductor", "device": "cpu", "dtype": "fp32", "tf32": True}, "only to fp32 on a GPU"),
    ],
)
def test_options_that_do_not_go_together(write_spec, options, message):
    with pytest.raises(InputError, match=message):
        blockc.compile(write_spec(), **options)


@pytest.mark.parametrize(("dtype", "rows"), [("fp16", 32), ("fp16", 256), ("fp32", 32)])
def test_95_percent_of_ragged_calls_find_their_graph(write_spec, dtype, rows):
    """The real packing and the real cache of graphs, after some minutes of a service's traffic."""
    spec = write_spec(embeddings={"vocab": 9}, layers=1, limits={"batch": rows, "sequence": 512})
    manifest = blockc.compile(spec, dtype=dtype, **GRAPH_ONLY).manifest
    entry = manifest.entries["forward"]
    packer = Packer(None, entry, manifest.signature, BACKENDS["inductor"].buckets(manifest))
    graphs, random, replayed = GraphCache(MAX_GRAPHS, REPEATS), np.random.default_rng(0), []
    for _ in range(6000):
        lengths = random.lognormal(3.7, 0.8, random.integers(1, rows + 1)).clip(3, 512).astype(int)
        layout = packer._layout({"attention_mask": np.arange(lengths.max()) < lengths[:, None]})
        key = tuple(x.shape for x in layout.inputs.values())
        replayed.append(bool(graphs.get(key)))
        if graphs.is_worth_keeping(key):
            graphs.keep(key, "a graph")
        assert layout.rows <= axis_limits(manifest, entry)["batch"]
    assert np.mean(replayed[2000:]) >= 0.95


@pytest.mark.parametrize("count", [1, 256, 257, 1000])
def test_a_long_sum_in_parts_is_the_whole_sum(count):
    x, y = torch.randn(2, 3, 1, count), torch.randn(2, 3, count, 5)
    assert_close(step_kernels.matmul(x, y), x @ y)


@pytest.mark.parametrize(("kind", "dtype"), [("int8", "fp16"), ("int4", "fp32")])
def test_quantised_weights(write_spec, monkeypatch, kind, dtype):
    pytest.importorskip("triton", reason="Triton is not installed")
    from tests.support.triton_interpreter import Interpreted

    monkeypatch.setattr("blockc.backends.inductor.aot.quantized_product.wrap_triton", Interpreted)
    spec = merged(DECODER, {"layers": 1, "head": {"tied": True}, "block": {"ffn": {"hidden": 48}}})
    bundle = blockc.compile(write_spec(**spec), quantize=kind, dtype=dtype, **GRAPH_ONLY)
    assert len(bundle.manifest.quantization.matrices) == 8
    replay_kernels(bundle, flash=False)
    blockc.assert_valid(bundle)
