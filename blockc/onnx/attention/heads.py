"""What every rule for attention needs: query, key and value rotated, cached and laid out by head."""

from collections.abc import Sequence

from blockc.ir import ops
from blockc.onnx.attention.base import AttentionPattern
from blockc.onnx.attention.kv_cache import CrossAttentionCache, DecodeLayout, SlidingWindowCache
from blockc.onnx.builder import GraphBuilder, Value
from blockc.onnx.rules import Lowering


def rotated(
    to: Lowering, op: ops.TokenMixer, rows: AttentionPattern, qkv: Sequence[Value]
) -> Sequence[Value]:
    if not op.rope:
        return qkv
    query, key, value = separate(to.emit, op, qkv)
    query = to.lower(op.rope, rows, query, op.heads, op.head_size)
    return query, to.lower(op.rope, rows, key, op.kv_heads, op.head_size), value


def separate(emit: GraphBuilder, op: ops.TokenMixer, qkv: Sequence[Value]) -> Sequence[Value]:
    return emit.split(qkv[0], op.widths) if len(qkv) == 1 else qkv


def by_row(to: Lowering, op: ops.TokenMixer, rows: AttentionPattern, qkv: Sequence[Value]) -> list[Value]:
    """Query, key and value as [batch, length, heads * head size]."""
    return rows.projections_to_rows(rotated(to, op, rows, qkv), op.widths)


def split_heads(emit: GraphBuilder, op: ops.TokenMixer, parts: Sequence[Value]) -> list[Value]:
    """From [batch, length, heads * head size] to [batch, heads, length, head size]."""
    return [
        emit.Transpose(emit.Reshape(x, [0, 0, count, op.head_size]), perm=[0, 2, 1, 3])
        for x, count in zip(parts, (op.heads, op.kv_heads, op.kv_heads), strict=False)
    ]


def by_head(to: Lowering, op: ops.Attention, rows: AttentionPattern, qkv: Sequence[Value]) -> list[Value]:
    """Query, key and value as [batch, heads, length, head size]. Any cache is updated, and then read."""
    if isinstance(rows, CrossAttentionCache):
        return [*split_heads(to.emit, op, [rows.to_rows(qkv[0], op.widths[0])]), *to.past]
    query, *new = split_heads(to.emit, op, by_row(to, op, rows, qkv))
    if not isinstance(rows, DecodeLayout | SlidingWindowCache):
        return [query, *new]
    layout = rows if isinstance(rows, DecodeLayout) else rows.rows
    return [query, *rows.read(op, layout.append(to, op, new))]


def merge_heads(emit: GraphBuilder, rows: AttentionPattern, x: Value, width: int) -> Value:
    """From [batch, heads, length, head size] to [tokens, width]."""
    return rows.from_rows(emit.Reshape(emit.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, width]), width)
