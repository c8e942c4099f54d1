"""Rules that choose a pairing for some variant of attention, and leave the kernel to the target."""

import math
from dataclasses import replace

from blockc.ir import ops
from blockc.onnx.attention import blocks
from blockc.onnx.attention.kv_cache import CrossAttentionCache, DecodeLayout, SlidingWindowCache
from blockc.onnx.attention.layouts import Attached, BatchLayout
from blockc.onnx.attention.masks import CrossAttention, Masked
from blockc.onnx.attention.pattern import AttentionPattern
from blockc.onnx.builder import Value
from blockc.onnx.rules import Lowering, Rule, rule

_IN_BLOCKS = "in blocks"


def _attend(to: Lowering, op: ops.Attention, pattern: AttentionPattern, *projections: Value) -> Value:
    chosen = replace(op, keys=ops.Keys.CHOSEN, global_tokens=None, sparse=None)
    mixed: Value = to.lower(chosen, pattern, *projections)
    return mixed


@rule(when=lambda op: op.keys is ops.Keys.MEMORY)
def cross_attention(to: Lowering, op: ops.Attention, both: Attached, *projections: Value) -> Value:
    rows, memory = both.rows, both.extra
    if isinstance(rows, DecodeLayout):
        return _attend(to, op, rows.once(memory, lambda: CrossAttentionCache(rows, memory)), *projections)
    assert isinstance(rows, BatchLayout)
    return _attend(to, op, rows.once(memory, lambda: CrossAttention(rows, memory)), *projections)


@rule(when=lambda op: op.keys is ops.Keys.MASKED)
def masked(to: Lowering, op: ops.Attention, both: Attached, *projections: Value) -> Value:
    rows = both.rows
    assert isinstance(rows, BatchLayout)
    pattern = rows.once(
        (Masked, op.causal, op.window), lambda: Masked(rows, both.extra, op.causal, op.window)
    )
    return _attend(to, op, pattern, *projections)


@rule(when=lambda op: op.window and op.sees_its_row, note=_IN_BLOCKS)
def window(to: Lowering, op: ops.Attention, rows: BatchLayout | DecodeLayout, *projections: Value) -> Value:
    size = op.window or 0
    pattern = rows.once(
        ("window", size, op.causal),
        lambda: (
            SlidingWindowCache(rows, size)
            if isinstance(rows, DecodeLayout)
            else blocks.banded(rows, size, op.causal)
        ),
    )
    return _attend(to, op, pattern, *projections)


@rule(when=lambda op: op.global_tokens, note=_IN_BLOCKS)
def longformer(to: Lowering, op: ops.Attention, both: Attached, *projections: Value) -> Value:
    emit, rows, size, most = to.emit, both.rows, op.window or 0, op.global_tokens or 0
    assert isinstance(rows, BatchLayout)
    marks = rows.once((blocks.GlobalTokens, most), lambda: blocks.GlobalTokens(rows, both.extra, most))
    band = rows.once((marks, size), lambda: blocks.BandAndGlobalTokens(rows, size, marks, most))
    local = _attend(to, op, band, *projections[:3])
    wide = _attend(to, replace(op, window=None), marks.leaders, *projections[-3:])
    # `Engine` refuses too many global tokens. The bare graph must not quietly drop them either.
    return emit("Where", marks.is_global, emit("Where", marks.has_room, wide, math.nan), local)


@rule(when=lambda op: op.sparse, note=_IN_BLOCKS)
def bigbird(to: Lowering, op: ops.Attention, rows: BatchLayout, *projections: Value) -> Value:
    emit, sparse = to.emit, op.sparse
    assert sparse
    local = _attend(to, op, rows.once(sparse, lambda: blocks.drawn(rows, sparse, op.longest)), *projections)
    if not (count := sparse.global_blocks * sparse.size):
        return local

    def leaders() -> tuple[AttentionPattern, Value]:
        queries, positions = emit("Unsqueeze", emit("Range", 0, count, 1), [0, 1]), rows.positions()
        return blocks.GlobalQueries(rows, queries, positions, count), emit(
            "Less", emit("Unsqueeze", positions, [1]), count
        )

    pattern, is_global = rows.once((blocks.GlobalQueries, count), leaders)
    return emit("Where", is_global, _attend(to, op, pattern, *projections), local)


RULES = tuple(value for value in list(globals().values()) if isinstance(value, Rule))
