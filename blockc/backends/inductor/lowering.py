"""Attention as local functions: a kernel by name, with a body in standard operators that any runtime runs."""

from dataclasses import replace

from blockc.dtypes import DType
from blockc.ir import ops, passes
from blockc.onnx import experts, quantized, standard_ops
from blockc.onnx.attention import patterns
from blockc.onnx.attention.base import NEED_NO_MASK
from blockc.onnx.attention.heads import by_row, rotated, separate, split_heads
from blockc.onnx.attention.kv_cache import DecodeLayout, SlidingWindowCache
from blockc.onnx.attention.layouts import PackedLayout
from blockc.onnx.builder import Value
from blockc.onnx.config import GROUPING_PASSES, LoweringConfig
from blockc.onnx.gaps import is_not_standard
from blockc.onnx.outlining import call
from blockc.onnx.rules import Lowering, rule

_FLASH_FEATURES = NEED_NO_MASK | {ops.Feature.CAUSAL, ops.Feature.WINDOW, ops.Feature.CACHED}
_BODY_RULES = (patterns.window, standard_ops.attention_by_lengths, standard_ops.attention)


def _settings(op: ops.Attention) -> dict[str, int | float]:
    return {"heads": op.heads, "kv_heads": op.kv_heads, "scale": float(op.scale), "window": op.window or 0}


@rule("PackedAttention", supports=_FLASH_FEATURES, when=lambda op: not (op.pattern or op.cached))
def packed_attention(to: Lowering, op: ops.Attention, rows: PackedLayout, *qkv: Value) -> Value:
    """Query, key, value and result all stay [tokens, width]."""
    emit = to.emit
    parts = separate(emit, op, rotated(to, op, rows, qkv))

    def body() -> Value:
        starts, counts, owners, positions, columns = rows.kernel_inputs
        own = PackedLayout(emit, starts, counts, owners, positions, positions, columns)
        mixed: Value = Lowering(emit, _BODY_RULES).lower(replace(op, rope=None), own, *parts)
        return mixed

    inputs = [*parts, *rows.kernel_inputs]
    return call(emit, "PackedAttention", inputs, body, causal=int(op.causal), **_settings(op))


@rule("CachedAttention", supports=_FLASH_FEATURES, when=lambda op: op.cached and not op.pattern)
def cached_attention(to: Lowering, op: ops.Attention, rows: DecodeLayout, *qkv: Value) -> Value:
    """The kernel gets caches that already hold the new tokens. Its query is [batch, tokens, width]."""
    emit = to.emit
    laid_out = by_row(to, op, rows, qkv)
    query = laid_out[0]
    caches = rows.append(to, op, split_heads(emit, op, laid_out)[1:])

    def body() -> Value:
        own = DecodeLayout(emit, query, rows.past_lengths)
        pattern = SlidingWindowCache(own, op.window, caches[0]) if op.window else own
        inputs = *split_heads(emit, op, [query]), *pattern.read(op, caches)
        mixed = emit.Attention(*inputs, pattern.attention_mask(op.causal, op.window), scale=op.scale)
        return emit.Reshape(emit.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, op.widths[0]])

    mixed = call(emit, "CachedAttention", [query, *caches, rows.past_lengths], body, **_settings(op))
    return rows.from_rows(mixed, op.widths[0])


def _fits_flash_attention(op: ops.Attention) -> str | None:
    fits = op.head_size % 8 == 0 and op.head_size <= 256
    return None if fits else f"flash attention takes heads of up to 256 in steps of 8, not {op.head_size}"


def config(dtype: DType) -> LoweringConfig:
    """One graph serves both devices. Without flash attention, the functions' own bodies are compiled."""
    is_half = dtype is not DType.FP32
    padding = (passes.drop_padding, passes.pad_heads(8, 256)) if is_half else (passes.drop_padding,)
    kernels = [
        x.unless(_fits_flash_attention) if is_half else x for x in (packed_attention, cached_attention)
    ]
    return LoweringConfig(
        dtype,
        opset=24,
        passes=(*padding, passes.fuse_qkv, passes.fuse_gate_up, *GROUPING_PASSES),
        rules=(
            quantized.by_block,
            quantized.embedding_by_block,
            *kernels,
            *standard_ops.RULES,
            experts.grouped,
        ),
        quantizes_experts=False,
        why_unfused="left to Inductor's own fusion",
        outlines_layers=True,
        unsupported=lambda node: None if node.op_type == "MatMulNBits" else is_not_standard(node),
        step_tokens=2048 if is_half else LoweringConfig.step_tokens,
    )
