"""Rules that lay out the keys for one pattern of attention, and leave the kernel to the backend."""

import math
from dataclasses import replace

from blockc.ir import ops
from blockc.onnx.attention import blocks, masks
from blockc.onnx.attention.base import AttentionPattern
from blockc.onnx.attention.kv_cache import CrossAttentionCache, DecodeLayout, SlidingWindowCache
from blockc.onnx.attention.layouts import Attached, PackedLayout
from blockc.onnx.builder import Value
from blockc.onnx.rules import DELEGATES, Lowering, rule

_IN_BLOCKS = "in blocks"


def _attend(to: Lowering, op: ops.Attention, pattern: AttentionPattern, *qkv: Value) -> Value:
    mixed: Value = to.lower(replace(op, pattern=ops.Prepared()), pattern, *qkv)
    return mixed


@rule(supports=DELEGATES, when=lambda op: isinstance(op.pattern, ops.Cross))
def cross_attention(to: Lowering, op: ops.Attention, both: Attached, *qkv: Value) -> Value:
    rows, memory = both.rows, both.extra
    if isinstance(rows, DecodeLayout):
        return _attend(to, op, rows.once(memory, lambda: CrossAttentionCache(rows, memory, to.past[0])), *qkv)
    assert isinstance(rows, PackedLayout)
    return _attend(to, op, rows.once(memory, lambda: masks.CrossAttention(rows, memory)), *qkv)


@rule(supports=DELEGATES, when=lambda op: isinstance(op.pattern, ops.Masked))
def masked(to: Lowering, op: ops.Attention, both: Attached, *qkv: Value) -> Value:
    rows = both.rows
    assert isinstance(rows, PackedLayout)
    key = masks.Masked, op.causal, op.window
    return _attend(to, op, rows.once(key, lambda: masks.Masked(rows, both.extra, op.causal, op.window)), *qkv)


@rule(supports=DELEGATES, when=lambda op: op.window and not op.pattern, note=_IN_BLOCKS)
def window(to: Lowering, op: ops.Attention, rows: PackedLayout | DecodeLayout, *qkv: Value) -> Value:
    size = op.window or 0
    if isinstance(rows, DecodeLayout):
        return _attend(to, op, rows.once(size, lambda: SlidingWindowCache(rows, size, to.past[0])), *qkv)
    return _attend(to, op, rows.once((size, op.causal), lambda: blocks.banded(rows, size, op.causal)), *qkv)


@rule(supports=DELEGATES, when=lambda op: isinstance(op.pattern, ops.Longformer), note=_IN_BLOCKS)
def longformer(to: Lowering, op: ops.Attention, both: Attached, *qkv: Value) -> Value:
    rows = both.rows
    assert isinstance(rows, PackedLayout)
    assert isinstance(op.pattern, ops.Longformer)
    size = op.window or 0
    limit = op.pattern.max_global_tokens
    tokens = rows.once(op.pattern, lambda: blocks.GlobalTokens(rows, both.extra, limit))
    band = rows.once((tokens, size), lambda: blocks.BandAndGlobalTokens(rows, size, tokens, limit))
    local = _attend(to, op, band, *qkv[:3])
    whole = _attend(to, replace(op, window=None), tokens.queries, *qkv[-3:])
    # `Engine` refuses too many global tokens. The bare graph must not quietly drop them either.
    return to.emit.Where(tokens.is_global, to.emit.Where(tokens.has_room, whole, math.nan), local)


@rule(supports=DELEGATES, when=lambda op: isinstance(op.pattern, ops.BigBird), note=_IN_BLOCKS)
def bigbird(to: Lowering, op: ops.Attention, rows: PackedLayout, *qkv: Value) -> Value:
    assert isinstance(op.pattern, ops.BigBird)
    emit = to.emit
    sparse = op.pattern.blocks
    local = _attend(to, op, rows.once(sparse, lambda: blocks.block_sparse(rows, sparse, op.max_length)), *qkv)
    if not (count := sparse.global_blocks * sparse.size):
        return local

    def global_queries() -> tuple[AttentionPattern, Value]:
        pattern = blocks.GlobalQueries(
            rows, emit.Unsqueeze(emit.arange(count), [0, 1]), rows.positions, count
        )
        return pattern, emit.Less(emit.Unsqueeze(rows.positions, [1]), count)

    pattern, is_global = rows.once((blocks.GlobalQueries, count), global_queries)
    return emit.Where(is_global, _attend(to, op, pattern, *qkv), local)


RULES = (cross_attention, masked, window, longformer, bigbird)
