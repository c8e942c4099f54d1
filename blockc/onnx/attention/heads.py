"""What every rule for attention needs: query, key and value rotated, cached and laid out by head."""

from collections.abc import Sequence

from blockc.ir import ops
from blockc.onnx.attention.kv_cache import CrossAttentionCache, DecodeLayout, SlidingWindowCache
from blockc.onnx.attention.pattern import AttentionPattern
from blockc.onnx.builder import GraphBuilder, Value
from blockc.onnx.rules import Lowering


def rotated(
    to: Lowering, op: ops.TokenMixer, rows: AttentionPattern, projections: Sequence[Value]
) -> Sequence[Value]:
    if not op.rotate:
        return projections
    if len(projections) == 1:
        projections = to.emit.node("Split", projections[0], list(op.widths), axis=1, outputs=3)
    query, key, value = projections
    return (
        to.lower(op.rotate, rows, query, op.heads, op.head_size),
        to.lower(op.rotate, rows, key, op.kv_heads, op.head_size),
        value,
    )


def by_row(
    to: Lowering, op: ops.TokenMixer, rows: AttentionPattern, projections: Sequence[Value]
) -> list[Value]:
    """Each as [batch, length, heads * head size]."""
    return rows.projections_to_rows(rotated(to, op, rows, projections), op.widths)


def split_heads(emit: GraphBuilder, op: ops.TokenMixer, parts: Sequence[Value]) -> list[Value]:
    """From [batch, length, heads * head size] to [batch, heads, length, head size]."""
    return [
        emit("Transpose", emit("Reshape", x, [0, 0, count, op.head_size]), perm=[0, 2, 1, 3])
        for x, count in zip(parts, (op.heads, op.kv_heads, op.kv_heads), strict=False)
    ]


def by_head(
    to: Lowering, op: ops.Attention, rows: AttentionPattern, projections: Sequence[Value]
) -> list[Value]:
    """With a cache, the keys and values come from it."""
    if isinstance(rows, CrossAttentionCache):
        return split_heads(to.emit, op, [rows.to_rows(projections[0], op.widths[0])]) + rows.open_memory(op)
    query, key, value = split_heads(to.emit, op, by_row(to, op, rows, projections))
    return [
        query,
        *(
            rows.append(op, key, value)
            if isinstance(rows, DecodeLayout | SlidingWindowCache)
            else (key, value)
        ),
    ]


def merge_heads(emit: GraphBuilder, rows: AttentionPattern, x: Value, width: int) -> Value:
    """From [batch, heads, length, head size] to slots."""
    return rows.from_rows(emit("Reshape", emit("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, width]), width)
