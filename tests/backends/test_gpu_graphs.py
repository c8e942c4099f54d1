"""What a CPU can prove of the GPU targets: their graphs pass both checks, and TensorRT-RTX builds them."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir
import pytest
import yaml

import blockc
from blockc import InputError
from blockc.verify.executor import Executor
from tests.stand_ins.process import assert_cuda_provider_runs
from tests.support import MASK, ROOT, bare_session, graph_of, needs_rtx, saved, states, torch_encoder
from tests.support.random_specs import random_spec

every_dtype = pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
GRAPH_ONLY = {"target": "tensorrt", "graph_only": True}


def nodes_of(bundle):
    return onnx_ir.load(bundle.path / "model.onnx").graph


def assert_checked(bundle, dtype):
    check = bundle.manifest.check
    assert all(measure.passed for measure in (check.sublayers or check.outputs).values())
    assert bool(check.structure) == (dtype != "fp32")
    assert all(measure.overall.budget < 1e-4 for measure in check.structure.values())


def build_random(write_spec, seed, dtype, target):
    spec = write_spec(yaml.safe_dump(random_spec(seed, layers=24 if seed % 25 == 24 else None)))
    bundle = blockc.compile(spec, target=target, dtype=dtype, fuse=seed % 7 != 0)
    assert_checked(bundle, dtype)
    if target == "cuda":
        assert_cuda_provider_runs(bundle)
    else:
        assert (bundle.path / "model.plan").stat().st_size > 1000
        for path in bundle.path.glob("*.onnx"):
            onnx.checker.check_model(path, full_check=True)
        assert {node.domain for node in nodes_of(bundle)} == {""}


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(["fp32", "fp16", "bf16", "fp16", "bf16"] * 2)))
@pytest.mark.parametrize("target", ["cuda", pytest.param("tensorrt-rtx", marks=needs_rtx)])
def test_random_specs(write_spec, seed, dtype, target):
    build_random(write_spec, seed, dtype, target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "dtype"), list(enumerate(["fp32", "fp16", "bf16", "fp16", "bf16"] * 10, start=10))
)
@pytest.mark.parametrize("target", ["cuda", pytest.param("tensorrt-rtx", marks=needs_rtx)])
def test_many_more_random_specs(write_spec, seed, dtype, target):
    build_random(write_spec, seed, dtype, target)


@needs_rtx
@every_dtype
@pytest.mark.parametrize(
    "spec",
    [
        ROOT / "specs/classic.yaml",
        *(pytest.param(ROOT / f"specs/{x}.yaml", marks=pytest.mark.slow) for x in ("llama-block", "minilm")),
    ],
    ids=lambda path: path.stem,
)
@pytest.mark.slow
def test_shipped_specs_build_into_plans(spec, dtype):
    bundle = blockc.compile(spec, target="tensorrt-rtx", dtype=dtype)
    assert_checked(bundle, dtype)
    assert (bundle.path / "model.plan").stat().st_size > bundle.manifest.parameters * 2
    attentions = [node for node in nodes_of(bundle) if node.op_type == "Attention"]
    assert len(attentions) == (0 if dtype == "fp32" else len(bundle.manifest.spec["layers"]))
    assert all(set(node.attributes) == {"scale", "is_causal"} for node in attentions)  # none is decomposable


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.slow
def test_minilm_for_cuda(dtype):
    bundle = blockc.compile(ROOT / "specs/minilm.yaml", target="cuda", dtype=dtype, require_fused=True)
    assert_checked(bundle, dtype)
    assert_cuda_provider_runs(bundle)
    assert Counter(node.op_type for node in nodes_of(bundle))["SkipLayerNormalization"] == 13


@pytest.mark.parametrize(
    ("dtype", "attention", "kernel"),
    [
        ("fp16", {}, "PackedMultiHeadAttention"),
        ("fp32", {}, "PackedMultiHeadAttention"),
        ("bf16", {}, "Attention"),
        ("fp16", {"kv_heads": 2}, "Attention"),
        ("fp16", {"causal": True, "window": 5}, "GroupQueryAttention"),
        ("bf16", {"causal": True, "heads": 8}, "GroupQueryAttention"),
        ("fp32", {"causal": True}, "Attention"),
    ],
)
def test_cuda_attention_takes_no_mask(write_spec, dtype, attention, kernel):
    bundle = blockc.compile(write_spec(block={"attention": attention}), target="cuda", dtype=dtype)
    nodes = [node for node in nodes_of(bundle) if "Attention" in node.op_type]
    assert [node.op_type for node in nodes] == [kernel] * 2
    assert not [
        x for node in nodes for x in node.inputs if x is not None and x.dtype is onnx_ir.DataType.BOOL
    ]


@needs_rtx
@pytest.mark.parametrize(("size", "padded"), [(3, 16), (8, 16), (20, 24), (250, 256)])
def test_an_awkward_head_is_padded_until_it_fuses(write_spec, size, padded):
    spec = write_spec(block={"attention": {"head_size": size, "kv_heads": 2}})
    summary = blockc.compile(spec, target="tensorrt-rtx", require_fused=True).summary()
    assert f"attention 2/2 (Attention; heads padded from {size} to {padded})" in summary


@needs_rtx
def test_a_head_that_cannot_fuse_is_decomposed_with_its_reason(write_spec):
    spec = write_spec(overrides=[{"layers": 1, "attention": {"head_size": 320}}])
    first, second = (
        f for f in blockc.compile(spec, target="tensorrt-rtx").manifest.fusions if f.pattern == "attention"
    )
    assert (first.kernel, second.kernel) == ("Attention", None)
    assert "not 320" in second.reasons[0]
    with pytest.raises(InputError, match=r"not fused: `layers.1.attention`\. .*not 320"):
        blockc.compile(spec, target="tensorrt-rtx", require_fused=True)
    with pytest.raises(InputError, match="no fused kernel in fp32"):
        blockc.compile(spec, target="tensorrt-rtx", dtype="fp32", require_fused=True)


@pytest.mark.parametrize("options", [GRAPH_ONLY, {"target": "cuda"}], ids=["tensorrt", "cuda"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("fp16", 4e-3), ("bf16", 3e-2)])
def test_gpu_graphs_match_torchs_encoder_under_the_padding_rule(write_spec, options, dtype, tolerance):
    model, x, real = torch_encoder(36, 3, 144), states(*MASK.shape, 36), MASK == 1
    spec = write_spec(width=36, block={"attention": {"heads": 3}})
    bundle = blockc.compile(spec, weights=saved(model), dtype=dtype, against=model, **options)
    inputs = {"hidden_states": np.where(real[..., None], x, np.nan), "attention_mask": MASK}
    found = Executor(onnx_ir.load(bundle.path / "model.onnx")).run(inputs)["last_hidden_state"]
    assert not found[~real].any()
    for row in range(5):
        expected = model(model.layers[0].norm1.weight.new_tensor(x[None, row, real[row]]))[0].detach().numpy()
        assert np.linalg.norm(found[row, real[row]] - expected) < tolerance * np.linalg.norm(expected)


def test_the_tensorrt_graph_also_runs_on_onnx_runtime(write_spec):
    bundle = blockc.compile(write_spec(block={"attention": {"kv_heads": 2, "window": 3}}), **GRAPH_ONLY)
    inputs = {"hidden_states": states(*MASK.shape, 32), "attention_mask": MASK}
    ours = Executor(onnx_ir.load(bundle.path / "model.onnx")).run(inputs)["last_hidden_state"]
    assert np.linalg.norm(bare_session(bundle).run(None, inputs)[0] - ours) < 3e-3 * np.linalg.norm(ours)
    assert "NonZero" not in {node.op_type for node in graph_of(bundle).graph.node}


@needs_rtx
@pytest.mark.parametrize(("heads", "limit", "kernel"), [(1, 9, None), (2, 1, "Attention")])
def test_axes_of_size_1_still_build(write_spec, heads, limit, kernel):
    spec = write_spec(block={"attention": {"heads": heads}}, limits={"batch": limit, "sequence": limit})
    fusions = blockc.compile(spec, target="tensorrt-rtx").manifest.fusions
    assert [site.kernel for site in fusions if site.pattern == "attention"] == [kernel] * 2
