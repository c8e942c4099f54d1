"""A rule for every IR operator, in elementary operators of opset 17. Every target ends with these."""

import math

from blockc.ir import ops
from blockc.lowering.arrangement import Arrangement, PackedArrangement, PaddedArrangement
from blockc.lowering.emitter import FLOAT, Emitter, Value, is_float
from blockc.lowering.rules import Lowering, Rule, rule
from blockc.spec.model import Nonlinearity, NormKind, Pooling


@rule()
def arrange(to: Lowering, op: ops.Arrange, mask: Value) -> Arrangement:
    return (PackedArrangement if op.packed else PaddedArrangement)(to.emit, mask)


@rule()
def pack(to: Lowering, op: ops.Pack, x: Value, arrangement: Arrangement) -> Value:
    return to.emit.narrow(arrangement.pack(x, to.width())) if is_float(x) else arrangement.pack(x, None)


@rule()
def unpack(to: Lowering, op: ops.Unpack, x: Value, arrangement: Arrangement) -> Value:
    return to.emit.wide(arrangement.unpack(x, to.width()))


@rule()
def positions(to: Lowering, op: ops.Positions, arrangement: Arrangement) -> Value:
    return arrangement.positions()


@rule()
def lookup(to: Lowering, op: ops.Lookup, ids: Value) -> Value:
    return to.emit("Gather", op.table, ids)


@rule()
def linear(to: Lowering, op: ops.Linear, x: Value) -> Value:
    return to.emit("Gemm", x, op.weight, op.bias, transB=1)


@rule()
def activate(to: Lowering, op: ops.Activate, x: Value) -> Value:
    emit = to.emit
    if op.kind in (Nonlinearity.GELU, Nonlinearity.GELU_TANH):
        x = emit.wide(x)  # the cube overflows fp16, and 1 + curve cancels
    match op.kind:
        case Nonlinearity.RELU:
            return emit("Relu", x)
        case Nonlinearity.SIGMOID:
            return emit("Sigmoid", x)
        case Nonlinearity.SILU:
            return emit("Mul", x, emit("Sigmoid", x))
        case Nonlinearity.GELU:
            curve = emit("Erf", emit("Div", x, math.sqrt(2)))
        case Nonlinearity.GELU_TANH:
            cubic = emit("Add", x, emit("Mul", emit("Mul", emit("Mul", x, x), x), 0.044715))
            curve = emit("Tanh", emit("Mul", cubic, math.sqrt(2 / math.pi)))
    return emit.narrow(emit("Mul", emit("Mul", x, emit("Add", curve, 1.0)), 0.5))


@rule()
def add(to: Lowering, op: ops.Add, x: Value, y: Value) -> Value:
    return to.emit("Add", x, y)


@rule()
def multiply(to: Lowering, op: ops.Multiply, x: Value, y: Value) -> Value:
    return to.emit("Mul", x, y)


@rule()
def scale(to: Lowering, op: ops.Scale, x: Value) -> Value:
    return to.emit.narrow(to.emit("Mul", to.emit.wide(x), op.factor))


@rule()
def unit_length(to: Lowering, op: ops.UnitLength, x: Value) -> Value:
    length = to.emit.reduce("ReduceL2", x, 1, keepdims=True)
    return to.emit("Div", x, to.emit("Max", length, 1e-12))


@rule()
def norm(to: Lowering, op: ops.Norm, x: Value) -> Value:
    emit = to.emit
    if op.kind is NormKind.LAYER:
        return emit("LayerNormalization", x, op.gain, op.bias, epsilon=op.eps)
    x = emit.wide(x)
    mean_square = emit.reduce("ReduceMean", emit("Mul", x, x), 1, keepdims=True)
    return emit.narrow(emit("Mul", emit("Div", x, emit("Sqrt", emit("Add", mean_square, op.eps))), op.gain))


@rule()
def attention(to: Lowering, op: ops.Attention, rows: Arrangement, *projections: Value) -> Value:
    emit = to.emit
    query, key, value = rows.projections_to_rows(projections, op.widths)

    def heads(x: Value, count: int, order: list[int]) -> Value:
        x = emit("Reshape", x, [0, 0, count, op.head_size])
        if count != op.heads:
            x = emit("Gather", x, [head * count // op.heads for head in range(op.heads)], axis=2)
        return emit("Transpose", x, perm=order)

    query, key = emit.wide(query), emit.wide(key)
    scores = emit("MatMul", heads(query, op.heads, [0, 2, 1, 3]), heads(key, op.kv_heads, [0, 2, 3, 1]))
    scores = emit("Where", rows.visible(op.causal, op.window), emit("Mul", scores, op.scale), -math.inf)
    mixed = emit(
        "MatMul", emit.narrow(emit("Softmax", scores, axis=-1)), heads(value, op.kv_heads, [0, 2, 1, 3])
    )
    return merge_heads(emit, rows, mixed, op.widths[0])


def merge_heads(emit: Emitter, rows: Arrangement, x: Value, width: int) -> Value:
    """From [batch, heads, length, head size] to slots."""
    return rows.from_rows(emit("Reshape", emit("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, width]), width)


@rule()
def pool(to: Lowering, op: ops.Pool, x: Value, arrangement: Arrangement) -> Value:
    emit = to.emit
    if op.kind is Pooling.MEAN:
        total = emit.reduce("ReduceSum", emit.wide(arrangement.unpack(x, to.width())), 1, keepdims=False)
        return emit("Div", total, emit("Cast", arrangement.lengths, to=FLOAT))
    token = emit.wide(arrangement.end_token(x, last=op.kind is Pooling.LAST))
    return emit("Where", emit("Greater", arrangement.counts, 0), token, 0.0)


@rule()
def linear_then_activate(to: Lowering, op: ops.LinearActivate, x: Value) -> Value:
    result: Value = to.lower(op.activate, to.lower(op.linear, x))
    return result


@rule()
def add_then_norm(to: Lowering, op: ops.AddNorm, x: Value, y: Value) -> tuple[Value, Value]:
    total = to.lower(ops.Add(), x, y)
    return total, to.lower(op.norm, total)


RULES = tuple(value for value in list(globals().values()) if isinstance(value, Rule))
