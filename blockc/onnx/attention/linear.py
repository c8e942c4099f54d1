"""Linear attention, in fp32 on every backend: its sums grow with the length."""

from blockc.ir import ops
from blockc.onnx.attention import blocks
from blockc.onnx.attention.base import NEED_NO_MASK, AttentionPattern
from blockc.onnx.attention.heads import merge_heads, rotated, split_heads
from blockc.onnx.attention.kv_cache import DecodeLayout
from blockc.onnx.attention.layouts import PackedLayout
from blockc.onnx.builder import FLOAT, GraphBuilder, Value
from blockc.onnx.rules import Lowering, rule
from blockc.spec.model import LEAST_LINEAR_WEIGHT

_CHUNK = 64


@rule(
    supports=NEED_NO_MASK | {ops.Feature.CAUSAL, ops.Feature.CACHED},
    note="as running sums, with no scores to fuse",
)
def linear_attention(
    to: Lowering, op: ops.LinearAttention, rows: PackedLayout | DecodeLayout, *qkv: Value
) -> Value:
    emit = to.emit
    size = op.head_size
    pattern: AttentionPattern = rows
    if op.causal and isinstance(rows, PackedLayout):
        pattern, count = rows.once(blocks.chunks, lambda: blocks.chunks(rows, _CHUNK))
    query, key, value = map(emit.upcast, rotated(to, op, rows, qkv))
    laid_out = pattern.projections_to_rows(
        [_elu_plus_1(emit, query), _elu_plus_1(emit, key), value], op.widths
    )
    query, key, value = split_heads(emit, op, laid_out)
    # A column of ones makes the sum of the weights come out beside the weighted sum.
    ones = emit.Expand(emit.Cast([1], to=FLOAT), emit.Concat(emit.size(value, [0, 1, 2]), [1], axis=0))
    value = emit.Concat(value, ones, axis=3)
    key = emit.Transpose(key, perm=[0, 1, 3, 2])

    def for_each_head(shared: Value) -> Value:
        return shared if op.kv_heads in (1, op.heads) else emit.Gather(shared, op.key_heads, axis=1)

    if isinstance(rows, DecodeLayout):
        (sums,) = to.past
        to.present = [emit.Add(sums, emit.MatMul(key, value))]
    elif op.causal:
        by_row = emit.Concat([-1], count, [op.kv_heads * size * (size + 1)], axis=0)
        earlier = emit.CumSum(emit.Reshape(emit.MatMul(key, value), by_row), 1, exclusive=1)
        sums = emit.Reshape(earlier, [-1, op.kv_heads, size, size + 1])
    else:
        sums = emit.MatMul(emit.Where(rows.real_keys, key, 0.0), value)
    mixed = emit.MatMul(query, for_each_head(sums))
    if op.causal:
        triangle = pattern.once("triangle", lambda: _triangle(emit, query))
        weights = emit.Where(triangle, emit.MatMul(query, for_each_head(key)), 0.0)
        mixed = emit.Add(mixed, emit.MatMul(weights, for_each_head(value)))
    weighted, total = emit.split(mixed, [size, 1], axis=3)
    mixed = emit.downcast(emit.Div(weighted, emit.Max(total, LEAST_LINEAR_WEIGHT)))
    return merge_heads(emit, pattern, mixed, op.widths[0])


def _elu_plus_1(emit: GraphBuilder, x: Value) -> Value:
    """Written so that nothing cancels."""
    return emit.Add(emit.Relu(x), emit.Exp(emit.Min(x, 0.0)))


def _triangle(emit: GraphBuilder, query: Value) -> Value:
    columns = emit.arange(emit.size(query, 2))
    return emit.LessOrEqual(columns, emit.Unsqueeze(columns, [1]))
