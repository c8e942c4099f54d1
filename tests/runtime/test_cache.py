"""Masks and caches on every target. A GPU target's graph runs on the executor."""

import json
from dataclasses import replace

import numpy as np
import onnx_ir
import onnxruntime
import pytest
import torch

import blockc
from blockc import CheckError, InputError
from blockc.driver import compile as stages
from blockc.frontend.weights import load_weights
from blockc.ir import ops
from blockc.ir.builder import build_graph
from blockc.ir.entries import make_program
from blockc.onnx.attention.kv_cache import DecodeLayout
from blockc.runtime.budget import folded
from blockc.spec import read_spec
from tests.support import (
    DECODER,
    MASK,
    assert_close,
    assert_within_budget,
    bare_session,
    contents,
    merged,
    on_this_cpu,
    published,
)

TARGETS = {
    "cpu": {"target": "cpu"},
    "onnx": {"target": "onnx"},
    "plain": {"target": "cpu", "fuse": False},
    "cuda-fp16": {"target": "cuda", "dtype": "fp16"},
    "cuda-fp32": {"target": "cuda", "dtype": "fp32"},
    "tensorrt-fp16": {"target": "tensorrt", "dtype": "fp16", "graph_only": True},
    "tensorrt-fp32": {"target": "tensorrt", "dtype": "fp32", "graph_only": True},
}
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its first layer sees everything, and the others have a window of 4."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("qwen")
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    model = published(
        "qwen2", folder=folder, intermediate_size=40, num_key_value_heads=2, head_dim=16, **window
    )
    return blockc.import_model(
        folder, folder / "spec.yaml"
    ), lambda ids: model(torch.tensor(ids)[None]).logits[0].detach().numpy()


@pytest.fixture(scope="module", params=TARGETS)
def engine(request, qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    return on_this_cpu(blockc.compile(qwen[0], folder, set={"limits.batch": 4}, **TARGETS[request.param]))


@pytest.fixture
def assert_right(engine, qwen):
    def check(found, ids, positions=slice(None)):
        expected = qwen[1](ids)[positions]
        if engine.bundle.manifest.dtype == "fp32":
            assert_close(found, expected)
        else:
            assert_within_budget(engine, found, expected)

    return check


@pytest.mark.parametrize("pieces", [[12], [5, 4, 3], [1] * 12], ids=["whole", "5+4+3", "singly"])
def test_twelve_tokens_in_any_pieces_on_a_ragged_batch(engine, assert_right, pieces):
    rows = [RANDOM.integers(50, size=12 + lead).tolist() for lead in (0, 6, 1, 0, 0, 3)]
    cache = engine.new_cache(len(rows), 18)
    cache.extend([row[:-12] for row in rows])
    for count in pieces:
        starts = cache.lengths
        logits = cache.extend([row[start : start + count] for row, start in zip(rows, starts, strict=True)])
        for row, start, found in zip(rows, starts, logits, strict=True):
            assert_right(found, row[: start + count], -1)
    assert cache.lengths == list(map(len, rows))


@pytest.mark.parametrize("queries", [1, 3])
def test_queries_on_eight_keys(engine, assert_right, queries):
    ids, cache = RANDOM.integers(50, size=8), engine.new_cache()
    cache.extend([ids[:-queries]])
    ((_, results),) = cache.feed([ids[-queries:]], everywhere=True)
    assert_right(results["logits"], ids, slice(-queries, None))


def test_a_full_cache_raises_and_stays_as_it_was(engine, assert_right):
    cache = engine.new_cache(2, 4)
    cache.extend([[1], [5, 6, 7]])
    with pytest.raises(InputError, match="cache is full: row 1 holds 3 of 4"):
        cache.extend([[2], [8, 9]])
    assert_right(cache.extend([[3], [8]])[0], [1, 3], -1)
    with pytest.raises(InputError, match="cache is full"):
        cache.extend([[], [1]])
    with pytest.raises(InputError, match=r"(?s)cache would be full.*lower `max_new_tokens` to 63"):
        engine.generate([[1, 2]], max_new_tokens=64)


def test_idle_and_cleared_rows(engine, assert_right):
    cache = engine.new_cache(3, 9)
    cache.extend([[1, 2], [3, 4, 5, 6], [7]])
    first = cache.extend([[8], [], [9]])
    kept = first.copy()
    assert not first[1].any()
    assert_right(cache.extend([[], [10], []])[1], [3, 4, 5, 6, 10], -1)
    cache.clear(1)
    assert_right(cache.extend([[11], [], [12]])[2], [7, 9, 12], -1)
    assert_right(cache.extend([[], [13, 14], []])[1], [13, 14], -1)
    np.testing.assert_array_equal(first, kept)


def test_the_padding_rule_with_left_padding_longer_than_the_window(engine, assert_right):
    mask = np.vstack([MASK, [0] * 8 + [1]])
    ids = np.where(mask, RANDOM.integers(50, size=mask.shape), -7)
    found = engine.run(input_ids=ids, attention_mask=mask)["logits"]
    assert not found[mask == 0].any()
    for row in np.flatnonzero(mask.any(axis=1)):
        assert_right(found[row, mask[row] == 1], ids[row, mask[row] == 1])


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (4, 4), (1, 64)])
def test_no_shape_is_baked_in(engine, assert_right, shape):
    ids = RANDOM.integers(50, size=shape)
    assert_right(engine.run(input_ids=ids)["logits"][-1], ids[-1])


def test_the_cache_is_updated_by_the_targets_own_operator(engine):
    manifest, graph = engine.bundle.manifest, onnx_ir.load(engine.bundle.path / "step.onnx").graph
    writers = {value.producer().op_type for value in graph.outputs if value.name.startswith("present")}
    grouped = any(site.kernel == "GroupQueryAttention" for site in manifest.fusions)
    assert grouped == (
        (manifest.target, manifest.dtype, graph.opset_imports[""])
        in [("cpu", "fp32", 24), ("cuda", "fp16", 24)]
    )
    # On the CPU, the layer with a short window leaves that kernel.
    assert writers - ({"TensorScatter"} if grouped and manifest.target == "cpu" else set()) == {
        "GroupQueryAttention"
        if grouped
        else "TensorScatter"
        if manifest.target in ("cuda", "tensorrt")
        else "ScatterElements"
    }
    assert {cache.shape[2] for cache in manifest.decoding.caches} == {
        64 if manifest.target == "tensorrt" else "capacity"
    }


@pytest.mark.parametrize("options", TARGETS.values(), ids=TARGETS)
def test_a_window_of_four_on_a_cache(write_spec, options):
    spec = write_spec(**merged(DECODER, {"layers": 1, "block": {"attention": {"window": 4}}}))
    engine = on_this_cpu(blockc.compile(spec, **options))

    def last(changed):
        cache = engine.new_cache()
        cache.extend([[2 if at == changed else 1 + at % 2 * 7 for at in range(9)]])
        return cache.extend([[5]])

    assert np.abs(last(6) - last(None)).max() > 1e-2
    np.testing.assert_array_equal(last(5), last(None))


def test_a_prompt_longer_than_one_call(build):
    engine = build(**merged(DECODER, {"limits": {"sequence": 1100}}))
    ids = RANDOM.integers(50, size=(1, 1025))
    whole = bare_session(engine.bundle).run(
        ["logits"], {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    )[0]
    assert_close(engine.run(input_ids=ids)["logits"], whole)
    assert_close(engine.new_cache().extend(ids), whole[:, -1])


def test_both_graphs_run_without_blockc(qwen):
    bundle, ids = blockc.compile(qwen[0]), [3, 9, 27, 31]
    left_padded = {"input_ids": [[-1, *ids]], "attention_mask": [[0, 1, 1, 1, 1]]}
    assert_close(bare_session(bundle).run(["logits"], left_padded)[0][0, 1:], qwen[1](ids))

    session = onnxruntime.InferenceSession(bundle.path / "step.onnx", providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for cache in json.loads((bundle.path / "manifest.json").read_text())["decoding"]["caches"]:
        value = onnxruntime.OrtValue.ortvalue_from_numpy(
            np.zeros((1, cache["shape"][1], 8, cache["shape"][3]), np.float32)
        )
        binding.bind_ortvalue_input(cache["past"], value)
        binding.bind_ortvalue_output(cache["present"], value)
    for past, tokens in ((0, ids[:3]), (3, ids[3:])):
        for name, array in {
            "token_ids": [tokens],
            "past_lengths": [past],
            "read_tokens": [len(tokens) - 1],
        }.items():
            binding.bind_cpu_input(name, np.array(array))
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
    assert_close(binding.get_outputs()[-1].numpy(), qwen[1](ids)[-1:])


def test_only_tokens_that_are_read_pass_the_last_attention(write_spec):
    file = read_spec(write_spec(**DECODER))
    types = (
        make_program(file.spec, build_graph(file.spec, load_weights(file).parameters), False)
        .entries["decode"]
        .verify()
    )
    assert [
        types[name].shape[0] for name in ("layers.1.attention.key", "layers.1.ffn.up", "head.output")
    ] == ["batch*sequence", "reads", "reads"]


@pytest.mark.parametrize("options", TARGETS.values(), ids=TARGETS)
def test_positions_that_forget_the_cache_fail_the_check(write_spec, monkeypatch, options):
    start = DecodeLayout.__init__
    monkeypatch.setattr(
        DecodeLayout,
        "__init__",
        lambda self, emit, tokens, past: start(self, emit, tokens, emit.Min(past, 4)),
    )
    with pytest.raises(
        CheckError, match=r"(?s)on a cache.*first stage that is wrong is `layers\.0\.attention`"
    ):
        blockc.compile(write_spec(**DECODER), **options)


def test_a_window_that_is_off_by_one_only_on_the_cache_fails_the_check(write_spec, monkeypatch):
    def widened(*arguments):
        program = make_program(*arguments)
        step = program.entries["decode"]
        nodes = (
            replace(n, op=replace(n.op, window=31)) if isinstance(n.op, ops.Attention) else n
            for n in step.nodes
        )
        return replace(program, entries={"decode": replace(step, nodes=tuple(nodes))})

    monkeypatch.setattr(stages, "make_program", widened)
    with pytest.raises(CheckError, match="on a cache"):
        blockc.compile(write_spec(**merged(DECODER, {"block": {"attention": {"window": 30}}})))


def test_tied_weights_are_stored_once_for_both_graphs(write_spec, options):
    spec = write_spec(**merged(DECODER, {"embeddings": {"vocab": 5000}, "head": {"tied": True}}))
    first, second = (blockc.compile(spec, folder, **options) for folder in ("first", "second"))
    stored = sum(path.stat().st_size for path in first.path.glob("*.data"))
    assert first.manifest.parameters < 2 * 5000 * 32
    assert 0.95 < stored / (4 * first.manifest.parameters) < 1.05
    assert (first.path / "probes.npz").stat().st_size < stored * 4
    assert contents(first.path) == contents(second.path)


def test_folding_keeps_distances_and_misses_no_column():
    logits = RANDOM.standard_normal((4, 50257)) + 5
    assert folded(logits).shape == (4, 2048)
    np.testing.assert_allclose(
        np.linalg.norm(folded(logits), axis=1), np.linalg.norm(logits, axis=1), rtol=0.1
    )
    assert (np.linalg.norm(folded(np.eye(5000)), axis=1) == 1).all()
    assert np.linalg.norm(folded(np.roll(logits, 2048, axis=1)) - folded(logits)) > 100


@pytest.mark.parametrize("seed", range(8))
def test_one_logit_near_zero_is_no_false_alarm(write_spec, seed):
    head = {"kind": "sequence_classification", "labels": 1, "pool": "last"}
    check = blockc.compile(write_spec(head=head, weights={"seed": seed})).manifest.check
    assert check.outputs["logits"].worst_token.budget < 3e-5
