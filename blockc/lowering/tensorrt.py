"""Rules for the part of standard ONNX that both TensorRT packages implement."""

from blockc.ir import ops
from blockc.lowering import plain, standard
from blockc.lowering.arrangement import Arrangement
from blockc.lowering.emitter import Value
from blockc.lowering.rules import Lowering, rule
from blockc.spec.model import NormKind

SMALLEST_HEAD, LARGEST_HEAD = 16, 256


def _has_kernel(op: ops.Attention) -> str | None:
    if op.head_size % 8 or not SMALLEST_HEAD <= op.head_size <= LARGEST_HEAD:
        return f"takes heads of {SMALLEST_HEAD} to {LARGEST_HEAD} in steps of 8, not {op.head_size}"
    # TensorRT-RTX 1.7 drops an axis of size 1, and then finds no kernel.
    return "has no kernel for a single head" if op.heads == 1 else None


@rule("Attention", _has_kernel)
def attention(to: Lowering, op: ops.Attention, rows: Arrangement, *projections: Value) -> Value:
    """In four dimensions, and with either causality or a mask. It is never marked decomposable, so a
    plan that builds has a fused kernel."""
    emit, counts = to.emit, (op.heads, op.kv_heads, op.kv_heads)
    inputs = [
        emit("Transpose", emit("Reshape", x, [0, 0, count, op.head_size]), perm=[0, 2, 1, 3])
        for x, count in zip(rows.projections_to_rows(projections, op.widths), counts, strict=True)
    ]
    mask = standard.mask_for(op, rows)
    mixed = emit("Attention", *inputs, mask, scale=op.scale, is_causal=int(mask is None))
    return plain.merge_heads(emit, rows, mixed, op.widths[0])


# A strongly typed network promises no more than the types in the graph, so a norm's casts are written out.


@rule(when=lambda op: op.kind is NormKind.LAYER)
def wide_layer_norm(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit.narrow(plain.norm.emit(to, op, to.emit.wide(x)))


@rule("RMSNormalization", when=lambda op: op.kind is NormKind.RMS)
def wide_rms_norm(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit.narrow(standard.rms_norm.emit(to, op, to.emit.wide(x)))
