"""Every IR operator in elementary ONNX operators of opset 17. Each backend's rules end with these."""

import math
from collections.abc import Callable, Collection
from functools import partial, reduce
from typing import Any

import numpy as np

from blockc.bundle.signature import MEMORY
from blockc.frontend.weights.tensors import Transposed
from blockc.ir import ops
from blockc.kinds import QUICK_GELU_SLOPE, Nonlinearity, NormKind, Pairs, Pooling
from blockc.onnx.attention.base import MASKABLE, AttentionPattern
from blockc.onnx.attention.heads import by_head, merge_heads
from blockc.onnx.attention.kv_cache import DecodeLayout
from blockc.onnx.attention.layouts import Attached, MaskLayout, PackedLayout, PaddedMaskLayout, TokenLayout
from blockc.onnx.builder import FLOAT, INT64, Value, is_float
from blockc.onnx.conventions import MEMORY_SLOTS, TOKEN_SLOTS
from blockc.onnx.rules import Lowering, Rule, rule

RULES: list[Rule] = []


def _decomposition(emit: Callable[..., Any], supports: Collection[str] = ()) -> Rule:
    """Each operator has exactly one, so their order does not matter."""
    RULES.append(rule(supports=supports)(emit))
    return RULES[-1]


@_decomposition
def layout_from_mask(to: Lowering, op: ops.LayoutFromMask, mask: Value) -> TokenLayout:
    layout = (MaskLayout if op.drops_padding else PaddedMaskLayout)(to.emit, mask)
    name = MEMORY_SLOTS if to.types[0].shape[-1] == MEMORY else TOKEN_SLOTS
    to.for_the_check.setdefault(name, layout.slots).name = name
    return layout


@_decomposition
def packed_layout(to: Lowering, op: ops.PackedLayout, *tensors: Value) -> TokenLayout:
    return PackedLayout(to.emit, *tensors)


@_decomposition
def decode_layout(to: Lowering, op: ops.DecodeLayout, *inputs: Value) -> TokenLayout:
    return DecodeLayout(to.emit, *inputs)


@_decomposition
def attach(to: Lowering, op: ops.Attach, layout: TokenLayout, extra: Value | TokenLayout) -> Attached:
    return Attached(layout, extra)


@_decomposition
def rows_to_tokens(to: Lowering, op: ops.RowsToTokens, ids: Value, layout: TokenLayout) -> Value:
    return to.emit.Gather(ids, layout.owners)


@_decomposition
def concat_ids(to: Lowering, op: ops.ConcatIds, *ids: Value) -> Value:
    return to.emit.Cast(to.emit.Concat(*ids, axis=1), to=FLOAT)


@_decomposition
def patches(to: Lowering, op: ops.Patches, pixels: Value) -> tuple[Value, Value]:
    emit = to.emit
    width, inputs = op.projection.weight.shape
    channels, high, wide = map(int, to.types[0].shape[1:])
    down, across = high // op.size, wide // op.size
    grid = emit.Reshape(emit.downcast(pixels), [-1, channels, down, op.size, across, op.size])
    rows = emit.Reshape(emit.Transpose(grid, perm=[0, 2, 4, 1, 3, 5]), [-1, inputs])
    states = emit.Reshape(to.lower(op.projection, rows), [-1, down * across, width])
    if op.leading:
        batch = emit.Concat(emit.size(pixels, [0]), [1, 1], axis=0)
        states = emit.Concat(emit.Expand(op.leading, batch), states, axis=1)
    return emit.upcast(states), emit.Expand([1], emit.size(states, [0, 1]))


@_decomposition
def split(to: Lowering, op: ops.Split, x: Value) -> tuple[Value, ...]:
    return tuple(to.emit.split(x, [to.width() // 2] * 2))


@_decomposition
def truncate(to: Lowering, op: ops.Truncate, x: Value) -> Value:
    return to.emit.split(x, [op.size, to.width() - op.size])[0]


@_decomposition
def unfold(to: Lowering, op: ops.Unfold, x: Value, layout: PackedLayout) -> Value:
    return to.emit.Reshape(layout.neighbours(x, to.width(), op.size), [-1, op.size * to.width()])


@_decomposition
def select(to: Lowering, op: ops.Select, x: Value, chosen: Value) -> Value:
    return to.emit.Gather(x, chosen)


@_decomposition
def cast_input(to: Lowering, op: ops.Input, x: Value) -> Value:
    return to.emit.Cast(x, to=to.emit.dtype)


@_decomposition
def cast_output(to: Lowering, op: ops.Output, x: Value) -> Value:
    return to.emit.Cast(x, to=FLOAT)


@_decomposition
def pack(to: Lowering, op: ops.Pack, x: Value, layout: TokenLayout) -> Value:
    return to.emit.downcast(layout.pack(x, to.width())) if is_float(x) else layout.pack(x, None)


@_decomposition
def unpack(to: Lowering, op: ops.Unpack, x: Value, layout: PackedLayout) -> Value:
    return to.emit.upcast(layout.unpack(x, to.width()))


@_decomposition
def positions(to: Lowering, op: ops.Positions, layout: TokenLayout) -> Value:
    return to.emit.Reshape(layout.positions, [-1])  # a new value, since a graph's input cannot be renamed


@_decomposition
def embedding(to: Lowering, op: ops.Embedding, ids: Value) -> Value:
    return to.emit.Gather(op.table, ids)


@_decomposition
def check_ids(to: Lowering, op: ops.CheckIds, x: Value, ids: Value) -> Value:
    emit = to.emit
    is_valid = emit.And(emit.GreaterOrEqual(ids, 0), emit.Less(ids, op.size))
    return emit.Div(x, emit.Unsqueeze(emit.Cast(is_valid, to=emit.dtype), [1]))


@_decomposition
def linear(to: Lowering, op: ops.Linear, x: Value) -> Value:
    return to.emit.Gemm(x, op.weight, op.bias, transB=1)


@_decomposition
def activate(to: Lowering, op: ops.Activate, x: Value) -> Value:
    emit = to.emit
    if op.kind in (Nonlinearity.GELU, Nonlinearity.GELU_TANH):
        x = emit.upcast(x)  # the cube overflows fp16, and 1 + curve cancels
    match op.kind:
        case Nonlinearity.RELU:
            return emit.Relu(x)
        case Nonlinearity.SIGMOID:
            return emit.Sigmoid(x)
        case Nonlinearity.TANH:
            return emit.Tanh(x)
        case Nonlinearity.SILU:
            return emit.Mul(x, emit.Sigmoid(x))
        case Nonlinearity.QUICK_GELU:
            return emit.Mul(x, emit.Sigmoid(to.lower(ops.Scale(QUICK_GELU_SLOPE), x)))
        case Nonlinearity.GELU:
            curve = emit.Erf(emit.Div(x, math.sqrt(2)))
        case Nonlinearity.GELU_TANH:
            cubic = emit.Add(x, emit.Mul(emit.Mul(emit.Mul(x, x), x), 0.044715))
            curve = emit.Tanh(emit.Mul(cubic, math.sqrt(2 / math.pi)))
    return emit.downcast(emit.Mul(emit.Mul(x, emit.Add(curve, 1.0)), 0.5))


@_decomposition
def add(to: Lowering, op: ops.Add, x: Value, y: Value) -> Value:
    operands = (x, y) if x.dtype is y.dtype else map(to.emit.upcast, (x, y))  # a pooled row may be in fp32
    return to.emit.Add(*operands)


@_decomposition
def multiply(to: Lowering, op: ops.Multiply, x: Value, y: Value) -> Value:
    return to.emit.Mul(x, to.emit.upcast(y) if x.dtype is FLOAT else y)  # a pooled row stays in fp32


@_decomposition
def scale(to: Lowering, op: ops.Scale, x: Value) -> Value:
    scaled = to.emit.Mul(to.emit.upcast(x), op.factor)
    return scaled if x.dtype is FLOAT else to.emit.downcast(scaled)


@_decomposition
def scale_channels(to: Lowering, op: ops.ScaleChannels, x: Value) -> Value:
    return to.emit.Mul(x, op.gain)


@_decomposition
def log1p_relu(to: Lowering, op: ops.Log1pRelu, x: Value) -> Value:
    return to.emit.Log(to.emit.Add(to.emit.Relu(to.emit.upcast(x)), 1.0))


@_decomposition
def soft_cap(to: Lowering, op: ops.SoftCap, x: Value) -> Value:
    """The result is in fp32."""
    return to.emit.Mul(to.emit.Tanh(to.emit.Div(to.emit.upcast(x), op.cap)), op.cap)


@_decomposition
def l2_normalize(to: Lowering, op: ops.L2Normalize, x: Value) -> Value:
    x = to.emit.upcast(x)
    length = to.emit.reduce("ReduceL2", x, 1, keepdims=True)
    return to.emit.Div(x, to.emit.Max(length, 1e-12))


@_decomposition
def norm(to: Lowering, op: ops.Norm, x: Value) -> Value:
    emit = to.emit
    if op.kind is NormKind.LAYER:
        return emit.LayerNormalization(x, op.gain, op.bias, epsilon=op.eps)
    x = emit.upcast(x)
    mean_square = emit.reduce("ReduceMean", emit.Mul(x, x), 1, keepdims=True)
    return emit.downcast(emit.Mul(emit.Div(x, emit.Sqrt(emit.Add(mean_square, op.eps))), op.gain))


@_decomposition
def head_norm(to: Lowering, op: ops.HeadNorm, x: Value) -> Value:
    heads = to.emit.Reshape(x, [-1, *op.norm.gain.shape])
    return to.emit.Reshape(to.lower(op.norm, heads), [-1, to.width()])


@_decomposition
def rope(to: Lowering, op: ops.RoPE, rows: AttentionPattern, x: Value, heads: int, head_size: int) -> Value:
    emit = to.emit
    channels = list(range(op.size))
    halves = op.pairs is Pairs.HALVES
    firsts = channels[: op.size // 2] if halves else channels[::2]
    seconds = channels[op.size // 2 :] if halves else channels[1::2]
    rest = list(range(op.size, head_size))
    cos, sin = (emit.Unsqueeze(rows.by_position(table), [2]) for table in (op.cos, op.sin))
    x = emit.Reshape(x, [1, -1, heads, head_size])
    a, b, *kept = (emit.Gather(x, part, axis=3) for part in (firsts, seconds, rest) if part)
    turned_a = emit.Sub(emit.Mul(a, cos), emit.Mul(b, sin))
    turned_b = emit.Add(emit.Mul(b, cos), emit.Mul(a, sin))
    x = emit.Concat(turned_a, turned_b, *kept, axis=3)
    if not halves:
        x = emit.Gather(x, np.argsort(firsts + seconds + rest).tolist(), axis=3)
    return emit.Reshape(x, [-1, heads * head_size])


@partial(_decomposition, supports=MASKABLE | {ops.Feature.SOFTCAP, ops.Feature.DISENTANGLED})
def attention(to: Lowering, op: ops.Attention, rows: AttentionPattern, *qkv: Value) -> Value:
    emit = to.emit
    query, key, value = by_head(to, op, rows, qkv)
    if op.kv_heads != op.heads:
        key, value = (emit.Gather(shared, op.key_heads, axis=1) for shared in (key, value))
    scores = emit.MatMul(emit.upcast(query), emit.Transpose(emit.upcast(key), perm=[0, 1, 3, 2]))
    scores = emit.Mul(scores, op.scale)
    if op.softcap:
        scores = to.lower(ops.SoftCap(op.softcap), scores)
    if (bias := rows.attention_bias(op)) is not None:
        scores = emit.Add(scores, bias)
    if isinstance(op.bias, ops.Disentangled):
        scores = emit.Add(scores, emit.Mul(_disentangled(rows, op, query, key, scores), op.scale))
    scores = emit.Where(rows.attention_mask(op.causal, op.window), scores, -math.inf)
    mixed = emit.MatMul(emit.downcast(emit.Softmax(scores, axis=-1)), value)
    return merge_heads(emit, rows, mixed, op.widths[0])


def _disentangled(
    rows: AttentionPattern, op: ops.Attention, query: Value, key: Value, scores: Value
) -> Value:
    """Each token meets the whole table, and each pair then picks its row."""
    emit, bias = rows.emit, op.bias
    assert isinstance(bias, ops.Disentangled)
    index = rows.once((bias.rows, op.heads), lambda: emit.Expand(rows.table_rows(bias), emit.Shape(scores)))
    terms = []
    if bias.keys:
        by_row = emit.MatMul(emit.upcast(query), Transposed(bias.keys))
        terms.append(emit.GatherElements(by_row, index, axis=3))
    if bias.queries:
        by_row = emit.MatMul(bias.queries, emit.Transpose(emit.upcast(key), perm=[0, 1, 3, 2]))
        terms.append(emit.GatherElements(by_row, index, axis=2))
    return reduce(emit.Add, terms)


@_decomposition
def find_token(to: Lowering, op: ops.FindToken, ids: Value, layout: PackedLayout) -> Value:
    """In fp32, since not every runtime reduces integers."""
    emit = to.emit
    by_row = emit.Flatten(layout.to_rows(emit.Unsqueeze(ids, [1]), 1), axis=1)
    ranks = emit.Cast(by_row if op.id is None else emit.Equal(by_row, op.id), to=FLOAT)
    ranks = emit.Where(emit.Less(layout.columns, layout.lengths), ranks, -1.0)
    is_best = emit.Equal(ranks, emit.reduce("ReduceMax", ranks, 1, keepdims=True))
    is_before = emit.Less(emit.CumSum(emit.Cast(is_best, to=FLOAT), 1), 1.0)
    return emit.Cast(emit.reduce("ReduceSum", emit.Cast(is_before, to=FLOAT), 1, keepdims=False), to=INT64)


@_decomposition
def pool(to: Lowering, op: ops.Pool, x: Value, layout: PackedLayout, skips: Value | None = None) -> Value:
    emit = to.emit
    last = emit.Sub(layout.lengths, 1)
    first = None
    if skips is not None or op.skip:
        first = emit.Min(last, op.skip if skips is None else emit.Max(emit.Unsqueeze(skips, [1]), 0))
    if op.kind in (Pooling.FIRST, Pooling.LAST):
        return emit.upcast(layout.token_at(x, last if op.kind is Pooling.LAST else first))
    is_pooled = emit.Less(layout.columns, layout.lengths)
    count = layout.lengths
    if first is not None:
        is_pooled = emit.And(is_pooled, emit.GreaterOrEqual(layout.columns, first))
        count = emit.Sub(count, first)
    is_max = op.kind is Pooling.MAX
    rows = emit.Where(
        emit.Unsqueeze(is_pooled, [2]), layout.to_rows(x, to.width()), -math.inf if is_max else 0.0
    )
    if is_max:
        return emit.reduce("ReduceMax", emit.upcast(rows), 1, keepdims=False)
    return emit.Div(
        emit.reduce("ReduceSum", emit.upcast(rows), 1, keepdims=False), emit.Cast(count, to=FLOAT)
    )


@_decomposition
def clear_empty(to: Lowering, op: ops.ClearEmpty, x: Value, layout: PackedLayout) -> Value:
    return to.emit.Where(to.emit.Greater(layout.counts, 0), to.emit.upcast(x), 0.0)


@_decomposition
def linear_then_activate(to: Lowering, op: ops.LinearActivate, x: Value) -> Value:
    result: Value = to.lower(op.activate, to.lower(op.linear, x))
    return result


@_decomposition
def add_then_norm(to: Lowering, op: ops.AddNorm, x: Value, y: Value) -> tuple[Value, Value]:
    total = to.lower(ops.Add(), x, y)
    return total, to.lower(op.norm, total)
