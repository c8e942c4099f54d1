"""Rules for the fused operators of standard ONNX, opset 23 and 24."""

import math

from blockc.ir import ops
from blockc.onnx.attention.heads import by_head, by_row, merge_heads
from blockc.onnx.attention.layouts import BatchLayout
from blockc.onnx.attention.pattern import AttentionPattern
from blockc.onnx.builder import GraphBuilder, Operand, Value
from blockc.onnx.rules import Lowering, rule
from blockc.spec.model import Nonlinearity, NormKind, Pairs

_GELUS = {Nonlinearity.GELU: "none", Nonlinearity.GELU_TANH: "tanh"}


def _attention(
    emit: GraphBuilder, op: ops.Attention, rows: AttentionPattern, *inputs: Operand, causal: bool = False
) -> Value:
    mixed = emit(
        "Attention",
        *inputs,
        q_num_heads=op.heads,
        kv_num_heads=op.kv_heads,
        scale=op.scale,
        is_causal=int(causal),
    )
    return rows.from_rows(mixed, op.widths[0])


def _mask_for(op: ops.Attention, rows: AttentionPattern) -> Value | None:
    """None where causality is enough: padding lies to the right of every real query.

    On a cache it is not, because the operator would anchor its triangle at the first key.
    """
    if op.causal and op.sees_its_row and not (op.window or op.slopes or op.cache):
        return None
    emit, visible, offsets = rows.emit, rows.attention_mask(op.causal, op.window), rows.attention_bias(op)
    if offsets is None:
        return visible
    return rows.once((offsets, visible), lambda: emit.downcast(emit("Where", visible, offsets, -math.inf)))


def _has_no_cap(op: ops.Attention) -> str | None:
    return "TensorRT has no soft cap, and elsewhere a cap may undo the mask" if op.softcap else None


@rule("Attention", _has_no_cap)
def attention_by_head(to: Lowering, op: ops.Attention, rows: AttentionPattern, *projections: Value) -> Value:
    """In four dimensions, as caches are, and with either causality or a mask."""
    inputs, mask = by_head(to, op, rows, projections), _mask_for(op, rows)
    mixed = to.emit("Attention", *inputs, mask, scale=op.scale, is_causal=int(mask is None))
    return merge_heads(to.emit, rows, mixed, op.widths[0])


@rule("Attention", _has_no_cap)
def attention(to: Lowering, op: ops.Attention, rows: AttentionPattern, *projections: Value) -> Value:
    if op.cache:
        mixed: Value = attention_by_head.emit(to, op, rows, *projections)
        return mixed
    inputs, mask = by_row(to, op, rows, projections), _mask_for(op, rows)
    return _attention(to.emit, op, rows, *inputs, mask, causal=mask is None)


@rule(
    "Attention", when=lambda op: op.sees_its_row and not (op.causal or op.window or op.slopes or op.softcap)
)
def attention_by_lengths(to: Lowering, op: ops.Attention, rows: BatchLayout, *projections: Value) -> Value:
    """Needs opset 24 and no mask. TensorRT parses this input and ignores it, so it is not portable."""
    return _attention(
        to.emit, op, rows, *by_row(to, op, rows, projections), None, None, None, rows.flat_lengths
    )


@rule("RotaryEmbedding")
def rotary_embedding(
    to: Lowering, op: ops.RoPE, rows: AttentionPattern, x: Value, heads: int, head_size: int
) -> Value:
    """All slots go as one row, with the angles already looked up."""
    emit = to.emit
    turned = emit(
        "RotaryEmbedding",
        emit("Unsqueeze", x, [0]),
        rows.by_position(op.cos),
        rows.by_position(op.sin),
        num_heads=heads,
        interleaved=int(op.pairs is Pairs.INTERLEAVED),
        rotary_embedding_dim=op.size,
    )
    return emit("Reshape", turned, [-1, heads * head_size])


@rule("RMSNormalization", when=lambda op: op.kind is NormKind.RMS)
def rms_norm(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit("RMSNormalization", x, op.gain, epsilon=op.eps)


@rule("Gelu", when=lambda op: op.kind in _GELUS)
def gelu(to: Lowering, op: ops.Activate, x: Value) -> Value:
    return to.emit("Gelu", x, approximate=_GELUS[op.kind])
