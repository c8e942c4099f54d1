"""Rules for the part of standard ONNX that both TensorRT packages implement."""

from blockc.ir import ops
from blockc.onnx import decompositions, standard_ops
from blockc.onnx.builder import Value
from blockc.onnx.rules import Lowering, rule
from blockc.spec.model import NormKind

SMALLEST_HEAD, LARGEST_HEAD = 16, 256


def _has_kernel(op: ops.Attention) -> str | None:
    if op.head_size % 8 or not SMALLEST_HEAD <= op.head_size <= LARGEST_HEAD:
        return f"takes heads of {SMALLEST_HEAD} to {LARGEST_HEAD} in steps of 8, not {op.head_size}"
    # TensorRT-RTX 1.7 drops an axis of size 1, and then finds no kernel.
    return "has no kernel for a single head" if op.heads == 1 else None


# It is never marked decomposable, so a plan that builds has a fused kernel.
attention = standard_ops.attention_by_head.unless(_has_kernel)


# A strongly typed network promises no more than the types in the graph, so a norm's casts are written out.


@rule(when=lambda op: op.kind is NormKind.LAYER)
def wide_layer_norm(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit.downcast(decompositions.norm.emit(to, op, to.emit.upcast(x)))


@rule("RMSNormalization", when=lambda op: op.kind is NormKind.RMS)
def wide_rms_norm(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit.downcast(standard_ops.rms_norm.emit(to, op, to.emit.upcast(x)))
