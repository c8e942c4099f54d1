"""Rules for the fused operators of standard ONNX, opset 23 and 24."""

from blockc.ir import ops
from blockc.lowering.arrangement import Arrangement
from blockc.lowering.emitter import Emitter, Operand, Value
from blockc.lowering.rules import Lowering, rule
from blockc.spec.model import Nonlinearity, NormKind

_GELUS = {Nonlinearity.GELU: "none", Nonlinearity.GELU_TANH: "tanh"}


def _attention(
    emit: Emitter, op: ops.Attention, rows: Arrangement, *inputs: Operand, causal: bool = False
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


def mask_for(op: ops.Attention, rows: Arrangement) -> Value | None:
    """None where causality is enough: padding lies to the right of every real query."""
    return None if op.causal and not op.window else rows.visible(op.causal, op.window)


@rule("Attention")
def attention(to: Lowering, op: ops.Attention, rows: Arrangement, *projections: Value) -> Value:
    inputs, mask = rows.projections_to_rows(projections, op.widths), mask_for(op, rows)
    return _attention(to.emit, op, rows, *inputs, mask, causal=mask is None)


@rule("Attention", when=lambda op: not op.causal and not op.window)
def attention_by_lengths(to: Lowering, op: ops.Attention, rows: Arrangement, *projections: Value) -> Value:
    """Needs opset 24 and no mask. TensorRT parses this input and ignores it, so it is not portable."""
    inputs = rows.projections_to_rows(projections, op.widths)
    return _attention(to.emit, op, rows, *inputs, None, None, None, rows.flat_lengths)


@rule("RMSNormalization", when=lambda op: op.kind is NormKind.RMS)
def rms_norm(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit("RMSNormalization", x, op.gain, epsilon=op.eps)


@rule("Gelu", when=lambda op: op.kind in _GELUS)
def gelu(to: Lowering, op: ops.Activate, x: Value) -> Value:
    return to.emit("Gelu", x, approximate=_GELUS[op.kind])
