"""Attention at linear cost, against the dense forms of the same formulas."""

import hashlib
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx_ir
import pytest
import torch
from torch.nn import functional

import blockc
from blockc import CheckError, InputError
from blockc.ir import ops
from blockc.spec import read_spec
from blockc.verify import executor as runner
from blockc.verify.executor import Executor
from tests.support import (
    DECODER,
    assert_close,
    assert_padding_rule,
    bare_session,
    changing,
    merged,
    saved,
    states,
    torch_encoder,
)

SPARSE = {"size": 8, "window_blocks": 1, "global_blocks": 2, "random_blocks": 2, "seed": 5}
KINDS = {
    "window": {"window": 20},
    "causal window": {"window": 20, "causal": True},
    "longformer": {"window": 20, "global_tokens": {"default": "first"}},
    "bigbird": {"sparse": SPARSE},
    "linear": {"kind": "linear"},
    "causal linear": {"kind": "linear", "causal": True},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
RAGGED = (np.random.default_rng(0).random((5, 333)) < [[1], [0.8], [0.3], [0.02], [0]]).astype(int)


def visible(kind, length):
    queries, keys = np.indices((length, length))
    if kind == "bigbird":
        ours, theirs, count = queries // 8, keys // 8, -(-length // 8)
        digests = [
            [hashlib.sha256(f"5,{block},{draw}".encode()).hexdigest() for draw in range(2)]
            for block in range(count)
        ]
        drawn = np.array([[int(digest[:6], 16) % count for digest in row] for row in digests])
        return (
            (abs(ours - theirs) <= 1) | (ours < 2) | (theirs < 2) | (drawn[ours] == theirs[..., None]).any(-1)
        )
    near = abs(queries - keys) < (length if "linear" in kind else 20)
    if kind == "longformer":
        return near | (queries == 0) | (keys == 0)
    return near & (keys <= queries) if "causal" in kind else near


def linear_layer(layer, x, seen):
    own = layer.self_attn
    projected = functional.linear(layer.norm1(x[0]), own.in_proj_weight, own.in_proj_bias)
    query, key, value = projected.reshape(-1, 3, 4, 8).unbind(1)
    weights = torch.einsum("ihd,jhd->hij", functional.elu(query) + 1, functional.elu(key) + 1) * seen
    x = x + own.out_proj(
        torch.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdim=True), value).flatten(1)
    )
    return x + layer.linear2(functional.gelu(layer.linear1(layer.norm2(x))))


@every_kind
def test_each_kind_matches_its_dense_form(build, options, kind):
    model = torch_encoder(layers=1)

    def oracle(x):
        seen = torch.tensor(visible(kind, x.shape[1]))
        return linear_layer(model.layers[0], x, seen) if "linear" in kind else model(x, ~seen)

    changes = {
        "block": {"attention": KINDS[kind]},
        "limits": {"sequence": 333},
        "weights": {"source": saved(model)},
    }
    assert_padding_rule(build(options, layers=1, **changes), oracle, states(*RAGGED.shape, 32), RAGGED)


@every_kind
@pytest.mark.parametrize(
    "target", [{"target": "onnx"}, {"fuse": False}, {"target": "tensorrt", "graph_only": True}]
)
def test_no_value_grows_with_the_square_of_the_length(write_spec, monkeypatch, kind, target):
    spec = write_spec(layers=1, block={"attention": KINDS[kind]}, limits={"sequence": 4000})
    monkeypatch.setattr("blockc.verify.probes._MAX_FLOPS", 1)
    graph, sizes = onnx_ir.load(blockc.compile(spec, **target).path / "model.onnx"), []
    monkeypatch.setattr(runner, "_overflowed", lambda _, results: sizes.append(results[0].numel()))

    def total(length):
        sizes.clear()
        ones = np.ones((1, length), np.int64)
        inputs = {
            "hidden_states": states(1, length, 32),
            "attention_mask": ones,
            "global_attention_mask": 0 * ones,
        }
        Executor(graph).run(inputs)
        return sum(sizes)

    assert total(4000) < 10.5 * total(400)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", "cpu", "onnx"])
def test_a_relative_bias_takes_memory_in_proportion_to_the_length(write_spec, target):
    length, attention = 16384, {"relative_bias": {"buckets": 32, "distance": 128}}
    spec = write_spec(layers=1, block={"attention": attention}, limits={"sequence": length})
    code = f"""
import blockc, numpy, re
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
engine = blockc.load({str(blockc.compile(spec, target=target).path)!r})
before = peak()
engine.run(hidden_states=numpy.ones((1, {length}, 32), "float32"))
print(peak() - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", code]))
    print(f"{growth / 1e6:.0f} MB")
    assert growth < 4 * length**2  # the scores of one head of the four


def test_the_causal_kernel_on_the_cpu_never_gets_a_whole_long_row(write_spec):
    bundle = blockc.compile(
        write_spec(block={"attention": KINDS["causal window"]}, limits={"sequence": 1000})
    )
    graph = onnx_ir.load(bundle.path / "model.onnx")
    name = next(node for node in graph.graph if node.op_type == "GroupQueryAttention").inputs[0].name
    inputs = {"hidden_states": states(1, 1000, 32), "attention_mask": np.ones((1, 1000), np.int64)}
    assert Executor(graph, [name]).run(inputs)[name].shape[:2] == (8, 142)
    assert "(GroupQueryAttention; in blocks)" in bundle.summary()


@pytest.mark.parametrize(("window", "kernel"), [(12, "GroupQueryAttention"), (11, "Attention")])
def test_a_step_reads_only_its_window_once_the_cache_is_far_longer(build, window, kernel):
    engine = build(**merged(DECODER, {"block": {"attention": {"window": window}}}))
    assert {site.kernel for site in engine.bundle.manifest.fusions if site.pattern == "attention"} == {kernel}


def test_linear_attention_decodes_from_a_state_of_one_size(build, options):
    engine = build(options, **merged(DECODER, {"block": {"attention": {"kind": "linear"}}}))
    decoding, ids = engine.bundle.manifest.decoding, np.random.default_rng(0).integers(50, size=(2, 30))
    assert (decoding.caches, [state.shape for state in decoding.states]) == ((), [("batch", 2, 16, 17)] * 2)
    whole = bare_session(engine.bundle).run(
        ["logits"], {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    )[0]
    cache = engine.new_cache(3)
    cache.extend([ids[0, :20], [1, 2], ids[1, :4]])
    cache.clear(1)
    assert_close(cache.extend([ids[0, 20:21], [], ids[1, 4:5]])[::2], whole[[0, 1], [20, 4]])
    assert_close(cache.extend([ids[0, 21:], ids[1, :9], []])[:2], whole[[0, 1], [29, 8]])


def test_too_many_global_tokens(write_spec):
    bundle = blockc.compile(write_spec(block={"attention": KINDS["longformer"]}, limits={"global_tokens": 2}))
    inputs = {"hidden_states": states(1, 4, 32), "attention_mask": np.ones((1, 4), np.int64)}
    inputs["global_attention_mask"] = np.array([[1, 1, 0, 1]])
    with pytest.raises(InputError, match="3 global tokens, and this model takes 2"):
        blockc.load(bundle).run(**inputs)
    assert np.isnan(bare_session(bundle).run(None, inputs)[0]).any()


@pytest.mark.parametrize(
    ("kind", "op", "changes"),
    [
        ("window", ops.Attention, {"window": 21}),
        ("longformer", ops.Attention, {"window": 19}),
        ("longformer", ops.Attention, {"pattern": ops.Longformer(2)}),
        ("causal linear", ops.LinearAttention, {"causal": False}),
        ("bigbird", ops.Attention, {"sparse": {"seed": 6}}),
        ("bigbird", ops.Attention, {"sparse": {"global_blocks": 1}}),
    ],
)
def test_the_probes_see_a_wrong_pattern(write_spec, plant, kind, op, changes):
    spec = write_spec(block={"attention": KINDS[kind]}, limits={"sequence": 200})
    if sparse := read_spec(spec).spec.layers[0].attention.sparse:
        changes = {"pattern": ops.BigBird(replace(sparse, **changes["sparse"]))}
    plant("layers.1.attention", changing(op, **changes))
    with pytest.raises(CheckError, match=r"first stage that is wrong is `layers\.1\.attention`"):
        blockc.compile(spec)
