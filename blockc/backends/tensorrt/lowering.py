"""The passes and rules for the part of standard ONNX that both TensorRT packages implement."""

from dataclasses import replace
from functools import partial

from blockc.backends.tensorrt import support
from blockc.backends.tensorrt.profiles import MAX_STEP_KEYS
from blockc.dtypes import DType
from blockc.ir import Graph, ops, passes
from blockc.kinds import NormKind
from blockc.onnx import decompositions, quantized, standard_ops
from blockc.onnx.attention import patterns
from blockc.onnx.attention.base import NEED_NO_MASK
from blockc.onnx.attention.heads import by_head, merge_heads
from blockc.onnx.attention.kv_cache import DecodeLayout
from blockc.onnx.builder import INT32, INT64, Value
from blockc.onnx.config import GROUPING_PASSES, LoweringConfig
from blockc.onnx.conventions import TRT_ATTENTION
from blockc.onnx.outlining import call
from blockc.onnx.rules import DELEGATES, Lowering, rule

_MIN_HEAD, _MAX_HEAD = 16, 256


def _has_kernel(op: ops.Attention) -> str | None:
    if op.head_size % 8 or not _MIN_HEAD <= op.head_size <= _MAX_HEAD:
        return f"takes heads of {_MIN_HEAD} to {_MAX_HEAD} in steps of 8, not {op.head_size}"
    # TensorRT-RTX 1.7 drops an axis of size 1, and then finds no kernel.
    return "has no kernel for a single head" if op.heads == 1 else None


@rule(
    TRT_ATTENTION,
    _has_kernel,
    supports=NEED_NO_MASK | {ops.Feature.CAUSAL, ops.Feature.CACHED},
    when=lambda op: op.cached and not (op.pattern or op.bias or op.window),
)
def attention_by_lengths(to: Lowering, op: ops.Attention, rows: DecodeLayout, *qkv: Value) -> Value:
    """A step reads only the used part of each row's cache.

    The operator ignores a `scale`, so the query is scaled first. It ignores the lengths if it has a mask.
    """
    emit = to.emit
    query, *caches = by_head(to, op, rows, qkv)
    query = to.lower(ops.Scale(op.scale), query)
    lengths = rows.once("lengths", lambda: emit.Cast(emit.Add(rows.past_lengths, rows.count), to=INT32))

    def body() -> Value:
        count = emit.size(query, 2)
        first = emit.Unsqueeze(emit.Sub(emit.Cast(lengths, to=INT64), count), [1, 2, 3])
        positions = emit.Add(first, emit.Unsqueeze(emit.arange(count), [1]))
        mask = emit.GreaterOrEqual(positions, emit.arange(emit.size(caches[0], 2)))
        return emit.Attention(query, *caches, mask, scale=1.0)

    mixed = call(emit, TRT_ATTENTION, [query, *caches, None, None, lengths], body, causal_kind="lower_right")
    return merge_heads(emit, rows, mixed, op.widths[0])


@rule(supports=DELEGATES, when=lambda op: op.cached and op.window and not op.pattern and _is_wide(op))
def window_in_place(to: Lowering, op: ops.Attention, rows: DecodeLayout, *qkv: Value) -> Value:
    """A mask on the whole cache, or none if no row can outgrow the window."""
    changed = replace(op, pattern=ops.Prepared()) if _has_window(op) else replace(op, window=None)
    mixed: Value = to.lower(changed, rows, *qkv)
    return mixed


def _has_window(op: ops.Attention) -> bool:
    return op.window is not None and op.window < op.max_length


def _is_wide(op: ops.Attention) -> bool:
    """Gathering a window reads it, writes it and reads it again, which pays only if the cache is longer."""
    window = op.window or 0
    return 3 * window >= op.max_length or window > MAX_STEP_KEYS


# A strongly typed network promises no more than the types in the graph, so a norm's casts are written out.


@rule(when=lambda op: op.kind is NormKind.LAYER)
def layer_norm_in_fp32(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit.downcast(decompositions.norm.emit(to, op, to.emit.upcast(x)))


@rule("RMSNormalization", when=lambda op: op.kind is NormKind.RMS)
def rms_norm_in_fp32(to: Lowering, op: ops.Norm, x: Value) -> Value:
    return to.emit.downcast(standard_ops.rms_norm.emit(to, op, to.emit.upcast(x)))


def fuse_quantized_products(graph: Graph) -> Graph:
    """TensorRT merges the products of one input by itself, except quantised ones."""
    is_quantized = any(isinstance(x.op, ops.Linear) and quantized.format_of(x.op.weight) for x in graph.nodes)
    return passes.fuse_gate_up(passes.fuse_qkv(graph)) if is_quantized else graph


def config(dtype: DType, is_rtx: bool, has_key_lengths: bool) -> LoweringConfig:
    """The masked export keeps its padding, because TensorRT-RTX has no NonZero."""
    is_half = dtype is not DType.FP32
    # The Attention node is never marked decomposable, so a plan that builds has a fused kernel.
    attention = standard_ops.attention_by_head.unless(_has_kernel)
    by_lengths = attention_by_lengths if has_key_lengths else attention_by_lengths.never("needs TensorRT 11")
    padding = [passes.pad_heads(_MIN_HEAD, _MAX_HEAD)] if is_half else []
    return LoweringConfig(
        dtype,
        opset=23,
        passes=(*padding, fuse_quantized_products, *GROUPING_PASSES),
        rules=(
            quantized.by_signed_token,
            window_in_place,
            *patterns.RULES,
            *([by_lengths] if is_half else []),
            attention if is_half else attention.never("TensorRT has no fused kernel in fp32"),
            rms_norm_in_fp32,
            standard_ops.gelu,
            standard_ops.rope,
        ),
        why_unfused="left to TensorRT's own fusion",
        required_rules=(layer_norm_in_fp32,),
        quantizes_experts=False,
        static_cache=True,
        max_step_keys=MAX_STEP_KEYS,
        unsupported=partial(support.unsupported, is_rtx),
        ignored=support.ignored,
    )
