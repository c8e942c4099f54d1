"""Linear attention, in fp32 on every target: its sums grow with the length."""

from blockc.ir import ops
from blockc.lowering import blocks
from blockc.lowering.arrangement import MaskedArrangement
from blockc.lowering.emitter import FLOAT, Emitter, Value
from blockc.lowering.heads import merge_heads, rotated, split_heads
from blockc.lowering.pairing import Pairing
from blockc.lowering.resumed import ResumedArrangement
from blockc.lowering.rules import Lowering, rule
from blockc.spec.model import LEAST_LINEAR_WEIGHT

_CHUNK = 64


@rule(note="as running sums, with no scores to fuse")
def linear_attention(
    to: Lowering, op: ops.LinearAttention, rows: MaskedArrangement | ResumedArrangement, *projections: Value
) -> Value:
    emit, size = to.emit, op.head_size
    pairing: Pairing = rows
    if op.causal and isinstance(rows, MaskedArrangement):
        pairing, count = rows.once(blocks.chunks, lambda: blocks.chunks(rows, _CHUNK))
    query, key, value = map(emit.wide, rotated(to, op, rows, projections))
    laid_out = pairing.projections_to_rows([_features(emit, query), _features(emit, key), value], op.widths)
    query, key, value = split_heads(emit, op, laid_out)
    # A column of ones makes the sum of the weights come out beside the weighted sum.
    ones = emit(
        "Expand",
        emit("Cast", [1], to=FLOAT),
        emit("Concat", emit("Gather", emit("Shape", value), [0, 1, 2]), [1], axis=0),
    )
    value, key = emit("Concat", value, ones, axis=3), emit("Transpose", key, perm=[0, 1, 3, 2])

    def for_each_head(shared: Value) -> Value:
        return shared if op.kv_heads in (1, op.heads) else emit("Gather", shared, op.key_heads, axis=1)

    if isinstance(rows, ResumedArrangement):
        sums = rows.open_state(op)
        rows.close_state(sums, emit("Add", sums, emit("MatMul", key, value)))
    elif op.causal:
        by_row = emit("Concat", [-1], count, [op.kv_heads * size * (size + 1)], axis=0)
        earlier = emit("CumSum", emit("Reshape", emit("MatMul", key, value), by_row), 1, exclusive=1)
        sums = emit("Reshape", earlier, [-1, op.kv_heads, size, size + 1])
    else:
        sums = emit("MatMul", emit("Where", rows.real_keys, key, 0.0), value)
    mixed = emit("MatMul", query, for_each_head(sums))
    if op.causal:
        triangle = pairing.once("triangle", lambda: _triangle(emit, query))
        weights = emit("Where", triangle, emit("MatMul", query, for_each_head(key)), 0.0)
        mixed = emit("Add", mixed, emit("MatMul", weights, for_each_head(value)))
    weighted, total = emit.node("Split", mixed, [size, 1], axis=3, outputs=2)
    mixed = emit.narrow(emit("Div", weighted, emit("Max", total, LEAST_LINEAR_WEIGHT)))
    return merge_heads(emit, pairing, mixed, op.widths[0])


def _features(emit: Emitter, x: Value) -> Value:
    """elu(x) + 1, without the cancellation."""
    return emit("Add", emit("Relu", x), emit("Exp", emit("Min", x, 0.0)))


def _triangle(emit: Emitter, query: Value) -> Value:
    columns = emit("Range", 0, emit("Gather", emit("Shape", query), 2), 1)
    return emit("LessOrEqual", columns, emit("Unsqueeze", columns, [1]))
