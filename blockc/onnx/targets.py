"""What each target supports in each dtype, as data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from blockc.backends.inductor import lowering as functions
from blockc.backends.onnxruntime import contrib_ops, scanning
from blockc.backends.tensorrt import lowering as tensorrt
from blockc.devices import CPU
from blockc.errors import InputError, listing, suggest
from blockc.ir import ops, passes
from blockc.onnx import decompositions, experts, quantized, standard_ops
from blockc.onnx.attention import linear, pattern_rules
from blockc.onnx.rules import Rule
from blockc.quantization.formats import Format


@dataclass(frozen=True)
class Target:
    opset: int
    passes: tuple[passes.Pass, ...]
    rules: tuple[Rule, ...]
    """Tried in order, before the plain rules."""
    why_unfused: str
    """The report's reason where no rule objected, because none was a candidate."""
    required_rules: tuple[Rule, ...] = ()
    """Rules that keep the result right, and so apply even without fusion."""
    gathers_experts: bool = True
    """If not, they become one wide network, whose matrices are not quantised."""
    static_cache: bool = False
    """Whether a cache is updated in place only by TensorScatter, and only at a fixed length."""
    formats: Mapping[str, Format] = field(default_factory=dict)
    """For each kind of quantisation."""
    decoding_formats: Mapping[str, Format] = field(default_factory=dict)
    """In their place for a decoder, whose steps are bound by memory and by the number of nodes."""
    narrows_the_last_layer: bool = False
    compiles_kernels: bool = False
    """If so, each distinct layer is a function, and the engine's graphs take their tokens packed."""
    step_tokens: int = 512
    """In one call of a step graph: enough for products at full speed. It bounds scores and activations."""

    def format(self, kind: str, generates: bool) -> Format:
        return {**self.formats, **(self.decoding_formats if generates else {})}[kind]

    def all_rules(self) -> tuple[Rule, ...]:
        fallbacks = (*pattern_rules.RULES, linear.linear_attention, experts.dense, *decompositions.RULES)
        return self.rules + self.required_rules + fallbacks

    def stepping(self) -> "Target":
        return replace(self, opset=24) if self.static_cache else self

    def unfused(self) -> "Target":
        """Opset 17, with no shape that depends on the data: what older runtimes load."""
        kept = tuple(step for step in self.passes if step in (passes.fuse_qkv, *_GROUPING))
        return replace(
            self,
            opset=17,
            passes=kept,
            rules=(),
            why_unfused="fusion is turned off",
            narrows_the_last_layer=False,
        )


_GROUPING = (passes.fuse_add_norm, passes.fuse_linear_activation)


def _outgrows_its_window(op: ops.Attention) -> str | None:
    is_long = op.cache and op.window and op.longest > 4 * op.window
    return "on a CPU it reads the whole cache, whatever the window" if is_long else None


def _holds_all_scores(op: ops.Attention) -> str | None:
    is_large = op.softcap and scanning.is_dense_and_long(op)
    return "with a soft cap it holds the scores of all pairs at once" if is_large else None


def _has_large_experts(op: ops.MoE) -> str | None:
    is_large = math.prod(op.networks[0].up.weight.shape) > 2**20
    return "slower on a CPU than gathering, for experts this large" if is_large else None


_CPU = Target(
    opset=24,
    passes=(passes.drop_padding, passes.fuse_qkv, passes.fuse_gate_up, *_GROUPING),
    rules=(
        quantized.by_token,
        quantized.by_block,
        quantized.lookup_by_block,
        contrib_ops.group_query_attention_in_blocks,
        contrib_ops.group_query_attention.unless(_outgrows_its_window).unless(_holds_all_scores),
        scanning.scanned_attention,
        *pattern_rules.RULES,
        standard_ops.attention_by_lengths,
        standard_ops.attention,
        # 1.3 ms against 0.3 ms for 1024 x 384, in ONNX Runtime 1.30 and 1.32, and with more rounding error.
        contrib_ops.skip_layer_norm.never("4 times slower on a CPU than Add and LayerNormalization"),
        contrib_ops.skip_rms_norm,
        standard_ops.rms_norm,
        contrib_ops.bias_gelu,
        contrib_ops.fast_gelu,
        contrib_ops.fused_gemm,
        contrib_ops.silu,
        standard_ops.gelu,
        standard_ops.rotary_embedding,
        experts.fused.unless(_has_large_experts),
        experts.gathered,
    ),
    why_unfused="ONNX Runtime has no such kernel",
    formats={"int8": Format(8, None, "token"), "int4": Format(4, 32, "block", has_zero_points=True)},
    decoding_formats={"int8": Format(8, 64, "block")},
    narrows_the_last_layer=True,
)

_ONNX = Target(
    opset=23,
    passes=(passes.drop_padding, passes.fuse_qkv, *_GROUPING),
    rules=(
        quantized.dequantizing,
        quantized.lookup_dequantizing,
        *pattern_rules.RULES,
        standard_ops.attention,
        standard_ops.rms_norm,
        standard_ops.gelu,
        standard_ops.rotary_embedding,
        experts.gathered,
    ),
    why_unfused="standard ONNX has no such operator",
    formats={"int8": Format(8, None), "int4": Format(4, 32)},
)


def _cuda_experts(dtype: str, op: ops.MoE) -> str | None:
    """From the kernel's source, which leaves these cases in doubt or refuses them."""
    if dtype != "fp16":
        return "may read bf16 scores as fp32" if dtype == "bf16" else "has no switch for TF32"
    if any(size % 8 or size < 16 for size in op.networks[0].up.weight.shape):
        return "takes sizes from 16 in steps of 8"
    return "does not say which GELU it computes" if experts.kernel_activation(op) == "gelu" else None


def _cuda(dtype: str) -> Target:
    """Every choice of attention takes lengths where it can, because any mask rules out flash attention."""
    packed, grouped = contrib_ops.packed_attention, contrib_ops.group_query_attention
    return Target(
        opset=24,
        passes=(passes.drop_padding, *([] if dtype == "fp32" else [passes.pad_heads(8, 256)]), *_GROUPING),
        rules=(
            quantized.by_block,
            quantized.lookup_by_block,
            packed.never("has no bf16 kernel") if dtype == "bf16" else packed,
            grouped.never("has no fp32 kernel for CUDA")
            if dtype == "fp32"
            else grouped.unless(lambda op: "takes heads of up to 256" if op.head_size > 256 else None),
            *pattern_rules.RULES,
            standard_ops.attention_by_lengths,
            standard_ops.attention,
            contrib_ops.skip_layer_norm,
            contrib_ops.skip_rms_norm,
            standard_ops.rms_norm,
            contrib_ops.bias_gelu,
            contrib_ops.fast_gelu,
            contrib_ops.silu,
            standard_ops.gelu,
            standard_ops.rotary_embedding,
            experts.fused.unless(partial(_cuda_experts, dtype)),
            experts.gathered,
        ),
        why_unfused="the CUDA provider has no such kernel",
        formats={"int8": Format(8, 128), "int4": Format(4, 32, has_zero_points=True)},
    )


def _tensorrt(dtype: str) -> Target:
    """Padding stays in the graph, because TensorRT-RTX has no NonZero."""
    pad_heads = passes.pad_heads(tensorrt.SMALLEST_HEAD, tensorrt.LARGEST_HEAD)
    attention = tensorrt.attention
    return Target(
        opset=23,
        passes=_GROUPING if dtype == "fp32" else (pad_heads, *_GROUPING),
        rules=(
            quantized.dequantizing,
            quantized.lookup_dequantizing,
            *pattern_rules.RULES,
            attention.never("TensorRT has no fused kernel in fp32") if dtype == "fp32" else attention,
            tensorrt.wide_rms_norm,
            standard_ops.gelu,
            standard_ops.rotary_embedding,
        ),
        why_unfused="left to TensorRT's own fusion",
        required_rules=(tensorrt.wide_layer_norm,),
        gathers_experts=False,
        static_cache=True,
        formats={"int8": Format(8, None), "int4": Format(4, 64, smallest_block=64)},
    )


def _fits_flash_attention(op: ops.Attention) -> str | None:
    fits = op.head_size % 8 == 0 and op.head_size <= 256
    return None if fits else f"flash attention takes heads of up to 256 in steps of 8, not {op.head_size}"


def _inductor(dtype: str) -> Target:
    """One graph for both devices. Without flash attention, the functions' own bodies are compiled."""
    is_half, attentions = dtype != "fp32", (functions.packed_attention, functions.cached_attention)
    return Target(
        opset=24,
        passes=(
            passes.drop_padding,
            *([passes.pad_heads(8, 256)] if is_half else []),
            passes.fuse_qkv,
            passes.fuse_gate_up,
            *_GROUPING,
        ),
        rules=(
            *(each.unless(_fits_flash_attention) if is_half else each for each in attentions),
            *pattern_rules.RULES,
            standard_ops.attention,
            standard_ops.rms_norm,
            standard_ops.gelu,
            standard_ops.rotary_embedding,
            experts.grouped,
        ),
        why_unfused="left to Inductor's own fusion",
        compiles_kernels=True,
        step_tokens=2048 if is_half else Target.step_tokens,
    )


_GPU_DTYPES = ("fp16", "bf16", "fp32")
TARGETS = {
    "cpu": {"fp32": _CPU},
    "onnx": {"fp32": _ONNX},
    "cuda": {dtype: _cuda(dtype) for dtype in _GPU_DTYPES},
    "tensorrt": {dtype: _tensorrt(dtype) for dtype in _GPU_DTYPES},
    "tensorrt-rtx": {dtype: _tensorrt(dtype) for dtype in _GPU_DTYPES},
    "inductor": {dtype: _inductor(dtype) for dtype in _GPU_DTYPES},
}


def require_supported(name: str, dtype: str | None, quantize: str | None = None) -> None:
    """A named target or dtype is never swapped for another."""
    if name not in TARGETS:
        raise InputError(f"there is no target `{name}`", suggest(name, TARGETS))
    if dtype is not None and dtype not in TARGETS[name]:
        others = listing(other for other in TARGETS if dtype in TARGETS[other])
        remedy = f"use {listing(TARGETS[name])}" + (f", or one of the targets {others}" if others else "")
        raise InputError(f"the target `{name}` cannot compute in `{dtype}`", remedy)
    if quantize is not None and not TARGETS[name]["fp32"].formats:
        others = listing(other for other in TARGETS if TARGETS[other]["fp32"].formats)
        raise InputError(f"the target `{name}` has no kernels for quantised weights", f"use one of {others}")


def default_dtype(device: str, checkpoint_is_bf16: bool) -> str:
    """A bf16 model may hold values that fp16 cannot."""
    return "fp32" if device == CPU else "bf16" if checkpoint_is_bf16 else "fp16"
