"""Rules for the fused operators of standard ONNX, opset 23 and 24."""

import math

from blockc.ir import ops
from blockc.kinds import Nonlinearity, NormKind, Pairs
from blockc.onnx.attention import patterns
from blockc.onnx.attention.base import MASKABLE, NEED_NO_MASK, AttentionPattern
from blockc.onnx.attention.heads import by_head, by_row, merge_heads
from blockc.onnx.attention.layouts import PackedLayout
from blockc.onnx.builder import Operand, Value
from blockc.onnx.rules import Lowering, rule

_GELUS = {Nonlinearity.GELU: "none", Nonlinearity.GELU_TANH: "tanh"}


def _mask_for(op: ops.Attention, rows: AttentionPattern) -> Value | None:
    """None where causality is enough: padding lies to the right of every real query.

    On a cache it is not enough, because the operator would anchor its triangle at the first key.
    """
    if op.features - NEED_NO_MASK == {ops.Feature.CAUSAL}:
        return None
    emit = rows.emit
    mask, bias = rows.attention_mask(op.causal, op.window), rows.attention_bias(op)
    if bias is None:
        return mask
    return rows.once((bias, mask), lambda: emit.downcast(emit.Where(mask, bias, -math.inf)))


# No rule here declares a soft cap: TensorRT has none, and elsewhere the operator's cap may undo the mask.
@rule("Attention", supports=MASKABLE)
def attention_by_head(to: Lowering, op: ops.Attention, rows: AttentionPattern, *qkv: Value) -> Value:
    """In four dimensions, as caches are, and with either causality or a mask."""
    inputs = by_head(to, op, rows, qkv)
    mask = _mask_for(op, rows)
    mixed = to.emit.Attention(*inputs, mask, scale=op.scale, is_causal=int(mask is None))
    return merge_heads(to.emit, rows, mixed, op.widths[0])


@rule("Attention", supports=MASKABLE)
def attention(to: Lowering, op: ops.Attention, rows: AttentionPattern, *qkv: Value) -> Value:
    if op.cached:
        mixed: Value = attention_by_head.emit(to, op, rows, *qkv)
        return mixed
    inputs = by_row(to, op, rows, qkv)
    mask = _mask_for(op, rows)
    return _attention_by_row(op, rows, *inputs, mask, causal=mask is None)


@rule("Attention", supports=NEED_NO_MASK, when=lambda op: op.features <= NEED_NO_MASK)
def attention_by_lengths(to: Lowering, op: ops.Attention, rows: PackedLayout, *qkv: Value) -> Value:
    """Needs opset 24 and no mask. TensorRT parses this input and ignores it, so it is not portable."""
    return _attention_by_row(op, rows, *by_row(to, op, rows, qkv), None, None, None, rows.flat_lengths)


def _attention_by_row(
    op: ops.Attention, rows: AttentionPattern, *inputs: Operand, causal: bool = False
) -> Value:
    heads = {"q_num_heads": op.heads, "kv_num_heads": op.kv_heads}
    mixed = rows.emit.Attention(*inputs, **heads, scale=op.scale, is_causal=int(causal))
    return rows.from_rows(mixed, op.widths[0])


@rule("RotaryEmbedding")
def rope(to: Lowering, op: ops.RoPE, rows: AttentionPattern, x: Value, heads: int, head_size: int) -> Value:
    """All tokens go as one row, with the angles already looked up."""
    emit = to.emit
    turned = emit.RotaryEmbedding(
        emit.Unsqueeze(x, [0]),
        rows.by_position(op.cos),
        rows.by_position(op.sin),
        num_heads=heads,
        interleaved=int(op.pairs is Pairs.INTERLEAVED),
        rotary_embedding_dim=op.size,
    )
    return emit.Reshape(turned, [-1, heads * head_size])


@rule("RMSNormalization", when=lambda op: op.kind is NormKind.RMS)
def rms_norm(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit.RMSNormalization(x, op.gain, epsilon=op.eps)


@rule("Gelu", when=lambda op: op.kind in _GELUS)
def gelu(to: Lowering, op: ops.Activate, x: Value) -> Value:
    return to.emit.Gelu(x, approximate=_GELUS[op.kind])


RULES = (*patterns.RULES, attention, rms_norm, gelu, rope)
"""What any runtime of opset 23 takes. The patterns come first, to keep sparse attention sparse."""
