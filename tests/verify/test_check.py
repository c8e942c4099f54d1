"""The check passes right engines and fails wrong ones."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import yaml

import blockc
from blockc import CheckError
from blockc.ir import ops
from blockc.kinds import Nonlinearity
from blockc.onnx.attention import layouts
from tests.support import TOKENS, changing, saved, torch_encoder
from tests.support.random_specs import random_spec


def compile_random(write_spec, spec, options):
    check = blockc.compile(write_spec(yaml.safe_dump(spec)), **options).manifest.check
    assert all(measure.passed for measure in (check.sublayers or check.outputs).values())
    extra_tokens = sum(spec.get("patches", {}).get(key, 0) for key in ("class_token", "registers"))
    assert check.longest == spec["limits"].get("sequence", 21 + extra_tokens)


@pytest.mark.parametrize("seed", range(30))
def test_random_specs_pass(write_spec, options, seed):
    compile_random(write_spec, random_spec(seed), options)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_deep_random_specs_pass(write_spec, options, seed):
    compile_random(write_spec, random_spec(seed, layers=24), options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 200))
def test_many_more_random_specs_pass(write_spec, options, seed):
    compile_random(write_spec, random_spec(seed, layers=24 if seed % 10 == 0 else None), options)


def swap_gate_and_up(node, nodes):
    other = {"layers.1.ffn.gate": "layers.1.ffn.up", "layers.1.ffn.up": "layers.1.ffn.gate"}
    return nodes[other.get(str(node.scope), str(node.scope))].op


@dataclass(frozen=True)
class Reordered:
    """A projection's heads in another order."""

    source: object
    order: tuple
    axis: int

    @property
    def shape(self):
        return self.source.shape

    def load(self):
        heads = self.source.load().chunk(len(self.order), self.axis)
        return torch.cat([heads[head] for head in self.order], self.axis)


def group_heads_round_robin(node, _):
    """Query head h then reads key head h % 2, where it should read h // 2."""
    axis = {"query": 0, "output": 1}.get(node.scope.path.rpartition(".")[2])
    return node.op if axis is None else replace(node.op, weight=Reordered(node.op.weight, (0, 2, 1, 3), axis))


def read_the_nearest_row_from_afar(node, _):
    if not isinstance(node.op, ops.Attention):
        return node.op
    rows = node.op.bias.rows
    return replace(node.op, bias=replace(node.op.bias, rows=(rows[len(rows) // 2], *rows[1:])))


def take_the_first_layer_scale(node, nodes):
    scales = [each.op for each in nodes.values() if isinstance(each.op, ops.ScaleChannels)]
    return scales[0] if isinstance(node.op, ops.ScaleChannels) else node.op


FAULTS = {
    "gate and up swapped": ({"ffn": {"activation": "swiglu"}}, "layers.1.ffn", swap_gate_and_up),
    "tanh GELU for exact": ({}, "layers.1.ffn", changing(ops.Activate, kind=Nonlinearity.GELU_TANH)),
    "exact GELU for tanh": (
        {"ffn": {"activation": "geglu_tanh"}},
        "layers.0.ffn",
        changing(ops.Activate, kind=Nonlinearity.GELU),
    ),
    "default eps": ({"norm": {"eps": 1e-6}}, "layers.0.attention", changing(ops.Norm, eps=1e-5)),
    "eps in a deep norm": ({"norm": {"kind": "rms"}}, "layers.1.ffn", changing(ops.Norm, eps=1e-3)),
    "head grouping": (
        {"attention": {"kv_heads": 2, "bias": False}},
        "layers.1.attention",
        group_heads_round_robin,
    ),
    "head count": ({}, "layers.0.attention", changing(ops.Attention, heads=2, kv_heads=2, head_size=16)),
    "causality dropped": (
        {"attention": {"causal": True}},
        "layers.1.attention",
        changing(ops.Attention, causal=False),
    ),
    "window off by one": (
        {"attention": {"window": 30}},
        "layers.0.attention",
        changing(ops.Attention, window=31),
    ),
    "the farthest bucket of a relative bias": (
        {"attention": {"relative_bias": {"buckets": 8, "distance": 40}}},
        "layers.1.attention",
        read_the_nearest_row_from_afar,
    ),
    "the farthest row of disentangled attention": (
        {"attention": {"disentangled": {"distance": 40, "buckets": 8}}},
        "layers.0.attention",
        read_the_nearest_row_from_afar,
    ),
    "exact GELU for quick": (
        {"ffn": {"activation": "quick_gelu"}},
        "layers.0.ffn",
        changing(ops.Activate, kind=Nonlinearity.GELU),
    ),
    "another sublayer's LayerScale": ({"layer_scale": True}, "layers.1.ffn", take_the_first_layer_scale),
    "bias dropped": ({}, "layers.1.ffn", changing(ops.Linear, bias=None)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_and_is_located(write_spec, plant, options, fault):
    block, scope, rewrite = FAULTS[fault]
    plant(scope, rewrite)
    with pytest.raises(CheckError, match=f"the first stage that is wrong is `{scope}`") as caught:
        blockc.compile(write_spec(block=block), **options)
    assert caught.value.exit_status == 1
    assert not list(Path("build").iterdir())


def test_a_wrong_pooling_is_located(write_spec, plant, options):
    plant("head", changing(ops.Pool, kind=ops.Pooling.FIRST))
    with pytest.raises(CheckError, match="wrong is `sentence_embedding`"):
        blockc.compile(write_spec(**TOKENS), **options)


def test_a_dropped_mask_fails(write_spec, monkeypatch, options):
    def every_key_counts(self, emit, *tensors):
        start(self, emit, *tensors)
        self.flat_lengths = emit.Add(emit.Mul(self.flat_lengths, 0), self.row_length)
        self.real_keys = emit.Or(self.real_keys, emit.Not(self.real_keys))

    start = layouts.PackedLayout.__init__
    monkeypatch.setattr(layouts.PackedLayout, "__init__", every_key_counts)
    with pytest.raises(CheckError, match=r"wrong is `layers.0.attention`, most on the probe \"padd"):
        blockc.compile(write_spec(), **options)


def test_padding_that_is_not_cleared_fails(write_spec, monkeypatch):
    def leaky(self, x, width):
        return self.emit.Add(unpack(self, x, width), 1e-30)

    unpack = layouts.MaskLayout.unpack
    monkeypatch.setattr(layouts.MaskLayout, "unpack", leaky)
    with pytest.raises(CheckError, match="not zero at the padding"):
        blockc.compile(write_spec())


def test_nan_never_passes(write_spec, plant):
    plant("layers.1.ffn", changing(ops.Norm, eps=-1e9))
    with pytest.raises(CheckError, match="error inf"):
        blockc.compile(write_spec())


@pytest.fixture(params=[3, 12], ids=["amplifying", "chaotic"])
def chaotic(write_spec, request):
    """A deep post-norm stack with sharp attention, in which rounding grows from layer to layer."""
    model = torch_encoder(layers=24, norm_first=False)
    for layer in model.layers:
        layer.self_attn.in_proj_weight.data[:64] *= request.param
        layer.self_attn.in_proj_weight.data[64:] *= 3
    return write_spec(layers=24, block={"norm": {"placement": "post"}}, weights={"source": saved(model)})


def test_a_chaotic_model_is_judged_a_sublayer_at_a_time(chaotic):
    bundle = blockc.compile(chaotic)
    assert bundle.manifest.check.outputs["last_hidden_state"].overall.budget > 1e-4
    assert len(bundle.manifest.check.sublayers) == 50
    assert "each sublayer was also judged" in bundle.summary()
    assert blockc.load(bundle).signature.max_sequence == 48


def test_a_chaotic_model_does_not_hide_a_fault(chaotic, plant):
    plant("layers.23.ffn", changing(ops.Activate, kind=Nonlinearity.GELU_TANH))
    with pytest.raises(CheckError, match=r"wrong is `layers.23.ffn`"):
        blockc.compile(chaotic)


def test_an_inconclusive_check_fails(write_spec):
    model = torch_encoder(norm_first=False)
    model.layers[0].linear2.bias.data += 3e4  # the norm then subtracts nearly all the digits
    with pytest.raises(CheckError, match=r"inconclusive: in `layers.0.ffn`"):
        blockc.compile(write_spec(block={"norm": {"placement": "post"}}), weights=saved(model))


def test_a_callers_torch_settings_do_not_loosen_the_budget(write_spec):
    spec = write_spec()
    plain = blockc.compile(spec).manifest.check
    with torch.autocast("cpu"), torch.inference_mode():
        assert blockc.compile(spec).manifest.check == plain


def test_mean_pooling_over_a_long_row_passes(write_spec, options):
    spec = write_spec(
        layers=1,
        width=8,
        block={"attention": {"heads": 1}},
        head={"kind": "pooling"},
        limits={"sequence": 12_000},
    )
    assert blockc.compile(spec, **options).manifest.check.longest == 12_000
