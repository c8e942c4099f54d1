"""The passes and rules for ONNX Runtime's CPU and CUDA providers, and for standard ONNX."""

import math
from dataclasses import replace
from functools import partial

from blockc.backends.onnxruntime import contrib_ops, scanning, support
from blockc.dtypes import DType
from blockc.ir import ops, passes
from blockc.onnx import experts, quantized, standard_ops
from blockc.onnx.config import GROUPING_PASSES, LoweringConfig


def _outgrows_its_window(op: ops.Attention) -> str | None:
    is_long = op.cached and op.window and op.max_length > 4 * op.window
    return "on a CPU it reads the whole cache, whatever the window" if is_long else None


def _holds_all_scores(op: ops.Attention) -> str | None:
    is_large = op.softcap and scanning.is_dense_and_long(op)
    return "with a soft cap it holds the scores of all pairs at once" if is_large else None


def _has_a_large_bias(op: ops.Attention) -> bool:
    return isinstance(op.bias, ops.Relative) and scanning.is_dense_and_long(op)


def _has_large_experts(op: ops.MoE) -> str | None:
    is_large = math.prod(op.experts[0].up.weight.shape) > 2**20
    return "slower on a CPU than gathering, for experts this large" if is_large else None


CPU_CONFIG = LoweringConfig(
    DType.FP32,
    opset=24,
    passes=(passes.drop_padding, passes.fuse_qkv, passes.fuse_gate_up, *GROUPING_PASSES),
    rules=(
        quantized.by_token,
        quantized.by_block,
        quantized.embedding_by_block,
        contrib_ops.group_query_attention_in_blocks,
        contrib_ops.group_query_attention.unless(_outgrows_its_window).unless(_holds_all_scores),
        scanning.scanned_attention,
        standard_ops.attention_by_lengths,
        # 1.3 ms against 0.3 ms for 1024 x 384, in ONNX Runtime 1.30 and 1.32, and with more rounding error.
        contrib_ops.skip_layer_norm.never("4 times slower on a CPU than Add and LayerNormalization"),
        contrib_ops.skip_rms_norm,
        contrib_ops.bias_gelu,
        contrib_ops.fast_gelu,
        contrib_ops.fused_gemm,
        contrib_ops.quick_gelu,
        *standard_ops.RULES,
        experts.fused.unless(_has_large_experts),
        experts.gathered,
    ),
    why_unfused="ONNX Runtime has no such kernel",
    unsupported=partial(support.unsupported, support.NOT_ON_CPU, "CPU kernel"),
)

STANDARD_CONFIG = LoweringConfig(
    DType.FP32,
    opset=23,
    passes=(passes.drop_padding, passes.fuse_qkv, *GROUPING_PASSES),
    rules=(
        replace(scanning.scanned_attention, when=_has_a_large_bias),
        *standard_ops.RULES,
        experts.gathered,
    ),
    why_unfused="standard ONNX has no such operator",
)


def _cuda_experts(dtype: DType, op: ops.MoE) -> str | None:
    """From the kernel's source, which leaves these cases in doubt or refuses them."""
    if dtype is not DType.FP16:
        return "may read bf16 scores as fp32" if dtype is DType.BF16 else "has no switch for TF32"
    if any(size % 8 or size < 16 for size in op.experts[0].up.weight.shape):
        return "takes sizes from 16 in steps of 8"
    return "does not say which GELU it computes" if experts.kernel_activation(op) == "gelu" else None


def cuda_config(dtype: DType) -> LoweringConfig:
    """Attention takes lengths wherever it can, because any mask rules out flash attention."""
    is_half = dtype is not DType.FP32
    packed = contrib_ops.packed_attention
    cached, grouped = (
        each.unless(lambda op: "takes heads of up to 256" if op.head_size > 256 else None)
        for each in (contrib_ops.group_query_attention_on_a_gpu, contrib_ops.group_query_attention)
    )
    grouped = replace(grouped, when=lambda op: op.causal and not (op.pattern or op.cached))
    padding = (passes.drop_padding, passes.pad_heads(8, 256)) if is_half else (passes.drop_padding,)
    return LoweringConfig(
        dtype,
        opset=24,
        passes=(*padding, passes.fuse_qkv, passes.fuse_gate_up, *GROUPING_PASSES),
        rules=(
            quantized.by_block,
            quantized.embedding_by_block,
            packed.never("has no bf16 kernel") if dtype is DType.BF16 else packed,
            *(x if is_half else x.never("has no fp32 kernel for CUDA") for x in (cached, grouped)),
            standard_ops.attention_by_lengths,
            contrib_ops.skip_layer_norm,
            contrib_ops.skip_rms_norm,
            contrib_ops.bias_gelu,
            contrib_ops.fast_gelu,
            contrib_ops.quick_gelu,
            *standard_ops.RULES,
            experts.fused.unless(partial(_cuda_experts, dtype)),
            experts.gathered,
        ),
        why_unfused="the CUDA provider has no such kernel",
        step_tokens=2048 if is_half else LoweringConfig.step_tokens,
        unsupported=partial(support.unsupported, support.NOT_ON_CUDA, "CUDA kernel, so it runs on the CPU"),
    )
