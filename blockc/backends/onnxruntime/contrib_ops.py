"""Rules for ONNX Runtime's own fused operators, the domain com.microsoft."""

from collections.abc import Sequence

from blockc.ir import ops
from blockc.ir.ops import Feature
from blockc.kinds import QUICK_GELU_SLOPE, Nonlinearity, NormKind, Pairs
from blockc.onnx.attention.base import NEED_NO_MASK
from blockc.onnx.attention.blocks import Overlapping
from blockc.onnx.attention.heads import rotated, separate
from blockc.onnx.attention.kv_cache import DecodeLayout
from blockc.onnx.attention.layouts import PackedLayout, TokenLayout
from blockc.onnx.builder import INT32, INT64, Value
from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.quantized import format_of
from blockc.onnx.rules import Lowering, rule

_GQA_FEATURES = NEED_NO_MASK | {Feature.CAUSAL, Feature.CACHED, Feature.WINDOW, Feature.SOFTCAP}


def _has_gqa_heads(op: ops.Attention) -> str | None:
    return f"needs a head size that is a multiple of 8, not {op.head_size}" if op.head_size % 8 else None


@rule(
    "GroupQueryAttention",
    _has_gqa_heads,
    supports=_GQA_FEATURES,
    when=lambda op: op.causal and not op.pattern,
)
def group_query_attention(
    to: Lowering, op: ops.Attention, rows: TokenLayout | Overlapping, *qkv: Value
) -> Value:
    return _group_query_attention(to, op, rows, qkv, rows.last_keys_and_length)


@rule(
    "GroupQueryAttention",
    _has_gqa_heads,
    supports=_GQA_FEATURES,
    when=lambda op: op.cached and not op.pattern,
)
def group_query_attention_on_a_gpu(to: Lowering, op: ops.Attention, rows: DecodeLayout, *qkv: Value) -> Value:
    """The host reads the total length, so it must follow from shapes alone, or every call would wait for it.

    The kernel needs just a bound, except to tell that several rows with several tokens each are new.
    """
    emit = to.emit

    def lengths() -> tuple[Value, Value]:
        are_new = emit.Greater(emit.Min(emit.size(to.past[0], 0), rows.count), 1)
        total = emit.Where(are_new, rows.count, emit.Min(emit.size(to.past[0], 2), op.max_length))
        return emit.Cast(rows.last_positions, to=INT32), emit.Cast(total, to=INT32)

    return _group_query_attention(to, op, rows, qkv, rows.once(group_query_attention_on_a_gpu.emit, lengths))


def _group_query_attention(
    to: Lowering,
    op: ops.Attention,
    rows: TokenLayout | Overlapping,
    qkv: Sequence[Value],
    last_keys_and_length: tuple[Value, Value],
) -> Value:
    """The kernel appends to the cache itself, and applies RoPE too where the sizes are multiples of 16."""
    rope = op.rope if op.rope and op.rope.size % 16 == op.head_size % 16 == 0 else None
    inputs = qkv if rope else rotated(to, op, rows, qkv)
    is_one_matrix = len(inputs) == 1
    mixed, *presents = to.emit.node(
        "GroupQueryAttention",
        *(
            (rows.to_rows(inputs[0], sum(op.widths)), None, None)
            if is_one_matrix
            else rows.projections_to_rows(inputs, op.widths)
        ),
        *(to.past or (None, None)),
        *last_keys_and_length,
        *((rope.cos, rope.sin) if rope else ()),
        domain=MICROSOFT,
        outputs=3,
        num_heads=op.heads,
        kv_num_heads=op.kv_heads,
        scale=op.scale,
        local_window_size=op.window or -1,
        softcap=op.softcap or 0.0,
        do_rotary=int(rope is not None),
        rotary_interleaved=int(rope is not None and rope.pairs is Pairs.INTERLEAVED),
    )
    to.present = presents if op.cached else []
    return rows.from_rows(mixed, op.widths[0])


@rule(
    "GroupQueryAttention",
    _has_gqa_heads,
    supports=_GQA_FEATURES,
    when=lambda op: op.causal and op.window and not (op.pattern or op.cached),
    note="in blocks",
)
def group_query_attention_in_blocks(
    to: Lowering, op: ops.Attention, rows: PackedLayout, *qkv: Value
) -> Value:
    """On whole rows, the CPU kernel's time grows with the square of the length, whatever the window.

    The kernel's RoPE restarts in each block, which changes no distance.
    """
    blocks = rows.once((Overlapping, op.window), lambda: Overlapping(rows, op.window or 0))
    mixed: Value = group_query_attention.emit(to, op, blocks, *qkv)
    return mixed


@rule("PackedMultiHeadAttention", supports={Feature.ROPE}, when=lambda op: not (op.causal or op.pattern))
def packed_attention(to: Lowering, op: ops.Attention, rows: PackedLayout, *qkv: Value) -> Value:
    """Tokens stay packed. Separate query, key and value reach the flash kernel without a copy."""
    offsets = rows.once(_token_offsets, lambda: _token_offsets(rows))
    inputs = *separate(to.emit, op, rotated(to, op, rows, qkv)), None, *offsets
    return to.emit.PackedMultiHeadAttention(*inputs, domain=MICROSOFT, num_heads=op.heads, scale=op.scale)


def _token_offsets(rows: PackedLayout) -> tuple[Value, Value]:
    """In int32: the tokens' and then the gaps' places in the flattened rows, and the rows' boundaries."""
    emit = rows.emit
    occupied = emit.Less(rows.columns, rows.lengths)
    flat = emit.Reshape(occupied, [-1])
    places = emit.arange(emit.Size(flat))
    seen = emit.CumSum(emit.Cast(flat, to=INT64), 0)
    ranks = emit.Where(flat, emit.Sub(seen, 1), emit.Add(emit.Size(rows.owners), emit.Sub(places, seen)))
    offsets = emit.Reshape(emit.ScatterElements(places, ranks, places), emit.Shape(occupied))
    boundaries = emit.Concat([0], emit.CumSum(rows.flat_lengths, 0), axis=0)
    return emit.Cast(offsets, to=INT32), emit.Cast(boundaries, to=INT32)


def _skip_norm(to: Lowering, kernel: str, norm: ops.Norm, x: Value, y: Value) -> tuple[Value, Value]:
    normed, mean, deviation, total = to.emit.node(
        kernel, x, y, norm.gain, norm.bias, domain=MICROSOFT, outputs=4, epsilon=norm.eps
    )
    for unused in (mean, deviation):  # outputs for training only
        unused.name, unused.type = "", None
    return total, normed


@rule("SkipLayerNormalization", when=lambda op: op.norm.kind is NormKind.LAYER)
def skip_layer_norm(to: Lowering, op: ops.AddNorm, x: Value, y: Value) -> tuple[Value, Value]:
    return _skip_norm(to, "SkipLayerNormalization", op.norm, x, y)


@rule("SkipSimplifiedLayerNormalization", when=lambda op: op.norm.kind is NormKind.RMS)
def skip_rms_norm(to: Lowering, op: ops.AddNorm, x: Value, y: Value) -> tuple[Value, Value]:
    return _skip_norm(to, "SkipSimplifiedLayerNormalization", op.norm, x, y)


def _bias_in_activation(to: Lowering, kernel: str, linear: ops.Linear, x: Value) -> Value:
    product = to.lower(ops.Linear(linear.weight, None), x)
    return to.emit.op(kernel, product, linear.bias, domain=MICROSOFT)


@rule(
    "BiasGelu",
    lambda op: None if op.linear.bias else "there is no bias to fuse",
    when=lambda op: op.activate.kind is Nonlinearity.GELU,
)
def bias_gelu(to: Lowering, op: ops.LinearActivate, x: Value) -> Value:
    return _bias_in_activation(to, "BiasGelu", op.linear, x)


@rule("FastGelu", when=lambda op: op.activate.kind is Nonlinearity.GELU_TANH)
def fast_gelu(to: Lowering, op: ops.LinearActivate, x: Value) -> Value:
    return _bias_in_activation(to, "FastGelu", op.linear, x)


_GEMM_ACTIVATIONS = {Nonlinearity.RELU: "Relu", Nonlinearity.SIGMOID: "Sigmoid"}


@rule("FusedGemm", when=lambda op: op.activate.kind in _GEMM_ACTIVATIONS and not format_of(op.linear.weight))
def fused_gemm(to: Lowering, op: ops.LinearActivate, x: Value) -> Value:
    activation = _GEMM_ACTIVATIONS[op.activate.kind]
    return to.emit.FusedGemm(
        x, op.linear.weight, op.linear.bias, domain=MICROSOFT, transB=1, activation=activation
    )


_SIGMOID_SLOPES = {Nonlinearity.SILU: 1.0, Nonlinearity.QUICK_GELU: QUICK_GELU_SLOPE}


@rule("QuickGelu", when=lambda op: op.kind in _SIGMOID_SLOPES)
def quick_gelu(to: Lowering, op: ops.Activate, x: Value) -> Value:
    """QuickGelu is x * sigmoid(alpha * x)."""
    return to.emit.QuickGelu(x, domain=MICROSOFT, alpha=_SIGMOID_SLOPES[op.kind])
