"""Rules that emit a local function: a kernel by name, with a body that any runtime can fall back on."""

from dataclasses import replace

from blockc.ir import ops
from blockc.onnx import standard_ops
from blockc.onnx.attention import pattern_rules
from blockc.onnx.attention.heads import by_row, rotated, split_heads
from blockc.onnx.attention.kv_cache import DecodeLayout, SlidingWindowCache
from blockc.onnx.attention.layouts import PackedLayout, UnpaddedLayout
from blockc.onnx.builder import Value
from blockc.onnx.outlining import call
from blockc.onnx.rules import Lowering, rule

_BODY_RULES = (pattern_rules.window, standard_ops.attention_by_lengths, standard_ops.attention)


def _is_plain(op: ops.Attention) -> bool:
    return op.sees_its_row and not (op.slopes or op.softcap)


def _settings(op: ops.Attention) -> dict[str, int | float]:
    return {"heads": op.heads, "kv_heads": op.kv_heads, "scale": float(op.scale), "window": op.window or 0}


@rule("PackedAttention", when=lambda op: _is_plain(op) and not op.cache)
def packed_attention(
    to: Lowering, op: ops.Attention, rows: UnpaddedLayout | PackedLayout, *projections: Value
) -> Value:
    """Query, key, value and result all stay [slots, width]."""
    emit, parts = to.emit, rotated(to, op, rows, projections)
    parts = emit.node("Split", parts[0], list(op.widths), axis=1, outputs=3) if len(parts) == 1 else parts
    starts, counts, owners, positions, columns = rows.layout

    def body() -> Value:
        own = PackedLayout(emit, starts, counts, owners, positions, positions, columns)
        mixed: Value = Lowering(emit, _BODY_RULES).lower(replace(op, rotate=None), own, *parts)
        return mixed

    return call(emit, "PackedAttention", [*parts, *rows.layout], body, causal=int(op.causal), **_settings(op))


@rule("CachedAttention", when=lambda op: _is_plain(op) and op.cache)
def cached_attention(to: Lowering, op: ops.Attention, rows: DecodeLayout, *projections: Value) -> Value:
    """On caches that already hold the new tokens. Query and result are [batch, tokens, width]."""
    emit, laid_out = to.emit, by_row(to, op, rows, projections)
    query, caches = laid_out[0], rows.append(op, *split_heads(emit, op, laid_out)[1:])

    def body() -> Value:
        own = DecodeLayout(emit, query, rows.past_lengths, caches[0])
        pattern = SlidingWindowCache(own, op.window) if op.window else own
        reached = pattern.reached(op, caches) if isinstance(pattern, SlidingWindowCache) else caches
        inputs = *split_heads(emit, op, [query]), *reached, pattern.attention_mask(op.causal, op.window)
        by_token = emit("Transpose", emit("Attention", *inputs, scale=op.scale), perm=[0, 2, 1, 3])
        return emit("Reshape", by_token, [0, 0, op.widths[0]])

    mixed = call(emit, "CachedAttention", [query, *caches, rows.past_lengths], body, **_settings(op))
    return rows.from_rows(mixed, op.widths[0])


def grouped_experts(to: Lowering, x: Value, counts: Value, matrices: Value) -> Value:
    """Each run of rows times its own transposed matrix. `counts` are the runs' lengths."""
    emit = to.emit
    assert matrices.shape
    experts = matrices.shape.numpy()[0]

    def body() -> Value:
        runs = emit.node("Split", x, counts, axis=0, outputs=experts)
        products = (emit("Gemm", run, emit("Gather", matrices, at), transB=1) for at, run in enumerate(runs))
        return emit("Concat", *products, axis=0)

    return call(emit, "GroupedExperts", [x, counts, matrices], body)
