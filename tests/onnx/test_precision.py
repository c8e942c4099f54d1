"""Half precision: what it must keep wide, and what the two checks catch."""

from dataclasses import replace

import numpy as np
import onnx_ir
import pytest
import torch

import blockc
from blockc import CheckError, InputError
from blockc.backends import BACKENDS
from blockc.dtypes import DType
from blockc.frontend.weights import load_weights
from blockc.ir import ops
from blockc.ir.builder import build_graph
from blockc.kinds import Nonlinearity
from blockc.onnx.lowering import lower, save
from blockc.onnx.rules import Lowering, rule
from blockc.progress import silent
from blockc.spec import read_spec
from blockc.verify.executor import Executor
from blockc.verify.rounding import Rounding
from blockc.verify.runners import OnCpu
from tests.support import assert_close, bare_session, changing, only_norms, saved, states, torch_encoder

GRAPH_ONLY = {"target": "tensorrt", "graph_only": True}


@pytest.fixture(
    params=[GRAPH_ONLY, {"target": "cuda"}, {"target": "cuda", "fuse": False}],
    ids=["tensorrt", "cuda", "plain"],
)
def options(request):
    return request.param


def execute(bundle, x):
    inputs = {"hidden_states": x, "attention_mask": np.ones(x.shape[:2], np.int64)}
    return Executor(onnx_ir.load(bundle.path / "model.onnx")).run(inputs)["last_hidden_state"]


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_noise_model_rounds_like_the_type_but_keeps_its_range(precision, dtype):
    x = torch.cat([torch.rand(9999) + 0.5, torch.arange(2040.0, 4200) / 2048])
    with Rounding(precision):
        found, huge = x * 1, x * 2**30
    assert torch.equal(found, x.to(dtype).float())
    assert torch.equal(huge, found * 2**30)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 2e-3), ("bf16", 1.6e-2)])
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("eps", [1e-12, 1e-6, 1e-2])
def test_norms_on_zero_tiny_and_outlying_rows(write_spec, options, dtype, tolerance, kind, eps):
    changes, x, expected = only_norms(kind, eps)
    found = execute(blockc.compile(write_spec(**changes), dtype=dtype, **options), x)
    assert (np.linalg.norm(found - expected, axis=-1) <= tolerance * np.linalg.norm(expected, axis=-1)).all()


@rule()
def naive_rms_norm(to: Lowering, op: ops.Norm, x):
    emit = to.emit
    mean_square = emit.reduce("ReduceMean", emit.Mul(x, x), 1, keepdims=True)
    return emit.Mul(emit.Div(x, emit.Sqrt(emit.Add(mean_square, op.eps))), op.gain)


def test_a_naive_fp16_rms_norm_passes_on_onnx_runtime_and_fails_the_check(write_spec, monkeypatch, tmp_path):
    naive = replace(BACKENDS["tensorrt"].lowering(DType.FP16), rules=(naive_rms_norm,))
    monkeypatch.setattr(BACKENDS["tensorrt"], "lowering", lambda _: naive)
    changes, _, _ = only_norms("rms", 1e-6)
    spec = write_spec(**changes)
    with pytest.raises(CheckError, match=r"`layers.0.attention.norm` overflows fp16"):
        blockc.compile(spec, **GRAPH_ONLY)

    file = read_spec(spec)
    lowered = lower(build_graph(file.spec, load_weights(file).parameters), naive)
    save({"model.onnx": lowered}, tmp_path, "weights", silent)
    folder, x = blockc.Bundle(tmp_path, None), np.full((1, 1, 32), 300, np.float32)
    hidden = bare_session(folder).run(
        None, {"hidden_states": x, "attention_mask": np.ones((1, 1), np.int64)}
    )[0]
    assert_close(hidden, np.ones_like(x))
    assert not execute(folder, x).any()


def test_a_residual_stream_past_fp16s_range(write_spec, options):
    model = torch_encoder()
    for layer in model.layers:
        layer.linear2.bias.data[3] = 40_000
    with pytest.raises(CheckError, match=r"(?s)`(layers.1.ffn.residual)` overflows fp16.*--dtype bf16"):
        blockc.compile(write_spec(), weights=saved(model), dtype="fp16", **options)
    bundle = blockc.compile(write_spec(), weights=saved(model), dtype="bf16", **options)
    assert execute(bundle, states(1, 2, 32))[0, 0, 3] == pytest.approx(80_000, rel=1e-2)


def test_a_weight_past_fp16s_range(write_spec):
    model = torch_encoder()
    model.layers[1].linear1.weight.data[0, 0] = 1e5
    with pytest.raises(CheckError, match=r"(?s)`layers.1.ffn.up.weight` holds a value beyond.*bf16"):
        blockc.compile(write_spec(), weights=saved(model), **GRAPH_ONLY)


def test_scores_past_fp16s_range_stay_wide(write_spec, options):
    model = torch_encoder(layers=1)
    model.layers[0].self_attn.in_proj_bias.data[[0, 32]] = 300
    model.layers[0].self_attn.in_proj_weight.data[[0, 32]] = 0
    spec = write_spec(layers=1, block={"attention": {"scale": 1e-3}})
    bundle = blockc.compile(spec, weights=saved(model), dtype="fp16", **options)
    assert np.isfinite(execute(bundle, states(1, 5, 32))).all()


def test_an_input_that_overflows_an_fp16_engine_raises(write_spec):
    bundle = blockc.compile(write_spec(), **GRAPH_ONLY)
    engine = OnCpu(bundle).engine()
    assert engine.run(hidden_states=states(19, 3, 32))["last_hidden_state"].shape == (19, 3, 32)
    with pytest.raises(CheckError, match="overflows fp16"):
        engine.run(hidden_states=states(1, 3, 32) * 1e5)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "fault",
    [changing(ops.Activate, kind=Nonlinearity.GELU_TANH), changing(ops.Norm, eps=1e-4)],
    ids=["gelu", "eps"],
)
def test_faults_that_rounding_hides_fail_on_the_twin(write_spec, plant, dtype, fault):
    plant("layers.1.ffn", fault)
    for options in (GRAPH_ONLY, {"target": "cuda"}):
        with pytest.raises(CheckError, match=r"(?s)in fp32, the engine's.*wrong is `layers.1.ffn`"):
            blockc.compile(write_spec(), dtype=dtype, **options)


def test_needless_rounding_fails_in_the_real_types(write_spec, monkeypatch):
    @rule()
    def coarse_add(to: Lowering, op: ops.Add, x, y):
        detour = 0.0 if x.dtype is onnx_ir.DataType.FLOAT else 99.0
        return to.emit.Sub(to.emit.Add(to.emit.Add(x, y), detour), detour)

    config = BACKENDS["tensorrt"].lowering(DType.FP16)
    monkeypatch.setattr(
        BACKENDS["tensorrt"], "lowering", lambda _: replace(config, rules=(coarse_add, *config.rules))
    )
    with pytest.raises(CheckError, match=r"(?s)in fp16, the engine's.*wrong is `layers.0.attention`"):
        blockc.compile(write_spec(), **GRAPH_ONLY)


@pytest.mark.parametrize(
    ("stored", "asked", "dtype", "element"),
    [
        (torch.float32, None, "fp16", "FLOAT16"),
        (torch.bfloat16, None, "bf16", "BFLOAT16"),
        (torch.bfloat16, "fp16", "fp16", "FLOAT16"),
        (torch.float16, "fp32", "fp32", "FLOAT"),
    ],
)
def test_the_types_are_what_was_asked_for(write_spec, options, stored, asked, dtype, element):
    bundle = blockc.compile(write_spec(), weights=saved(torch_encoder().to(stored)), dtype=asked, **options)
    graph = onnx_ir.load(bundle.path / "model.onnx").graph
    assert (bundle.manifest.dtype, bundle.manifest.tf32) == (dtype, False)
    assert {x.dtype.name for node in graph if node.op_type == "Gemm" for x in node.inputs} == {element}
    assert [value.dtype.name for value in (*graph.inputs, *graph.outputs)] == ["FLOAT", "INT64", "FLOAT"]


def test_tf32_loosens_only_what_the_device_is_held_to(write_spec):
    bundle = blockc.compile(write_spec(), dtype="fp32", tf32=True, **GRAPH_ONLY)
    assert "fp32 with TF32 products" in bundle.summary()
    assert bundle.manifest.check.outputs["last_hidden_state"].overall.budget < 1e-5
    assert 1e-4 < np.load(bundle.path / "probes.npz")["0/worst_noise/last_hidden_state"] < 1e-2
    for options in ({"target": "cpu", "dtype": "fp32"}, {"target": "cuda"}):
        with pytest.raises(InputError, match="TF32 applies only"):
            blockc.compile(write_spec(), tf32=True, **options)


def test_a_dtype_whose_budget_would_admit_anything_is_refused(write_spec):
    model = torch_encoder(layers=12, norm_first=False)
    for layer in model.layers:
        layer.self_attn.in_proj_weight.data *= 4.2
    spec = write_spec(layers=12, block={"norm": {"placement": "post"}}, weights={"source": saved(model)})
    with pytest.raises(CheckError, match=r"(?s)inconclusive: rounding to bf16.*more precise --dtype"):
        blockc.compile(spec, target="cuda", dtype="bf16")
    assert blockc.compile(spec, target="cuda", dtype="fp32").manifest.check.sublayers
