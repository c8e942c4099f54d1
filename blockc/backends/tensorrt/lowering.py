"""The passes and rules for the part of standard ONNX that both TensorRT packages implement."""

from functools import partial

from blockc.backends.tensorrt import support
from blockc.dtypes import DType
from blockc.ir import ops, passes
from blockc.onnx import decompositions, standard_ops
from blockc.onnx.attention import patterns
from blockc.onnx.builder import Value
from blockc.onnx.config import GROUPING_PASSES, LoweringConfig
from blockc.onnx.rules import Lowering, rule
from blockc.spec.model import NormKind

_MIN_HEAD, _MAX_HEAD = 16, 256


def _has_kernel(op: ops.Attention) -> str | None:
    if op.head_size % 8 or not _MIN_HEAD <= op.head_size <= _MAX_HEAD:
        return f"takes heads of {_MIN_HEAD} to {_MAX_HEAD} in steps of 8, not {op.head_size}"
    # TensorRT-RTX 1.7 drops an axis of size 1, and then finds no kernel.
    return "has no kernel for a single head" if op.heads == 1 else None


# A strongly typed network promises no more than the types in the graph, so a norm's casts are written out.


@rule(when=lambda op: op.kind is NormKind.LAYER)
def layer_norm_in_fp32(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit.downcast(decompositions.norm.emit(to, op, to.emit.upcast(x)))


@rule("RMSNormalization", when=lambda op: op.kind is NormKind.RMS)
def rms_norm_in_fp32(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit.downcast(standard_ops.rms_norm.emit(to, op, to.emit.upcast(x)))


def config(dtype: DType, is_rtx: bool) -> LoweringConfig:
    """The masked export keeps its padding, because TensorRT-RTX has no NonZero."""
    is_half = dtype is not DType.FP32
    # The Attention node is never marked decomposable, so a plan that builds has a fused kernel.
    attention = standard_ops.attention_by_head.unless(_has_kernel)
    return LoweringConfig(
        dtype,
        opset=23,
        passes=(passes.pad_heads(_MIN_HEAD, _MAX_HEAD), *GROUPING_PASSES) if is_half else GROUPING_PASSES,
        rules=(
            *patterns.RULES,
            attention if is_half else attention.never("TensorRT has no fused kernel in fp32"),
            rms_norm_in_fp32,
            standard_ops.gelu,
            standard_ops.rope,
        ),
        why_unfused="left to TensorRT's own fusion",
        required_rules=(layer_norm_in_fp32,),
        gathers_experts=False,
        static_cache=True,
        unsupported=partial(support.unsupported, is_rtx),
        ignored=support.ignored,
    )
