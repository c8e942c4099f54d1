"""Rules for ONNX Runtime's own fused operators, the domain com.microsoft."""

from blockc.ir import ops
from blockc.onnx.attention.blocks import Overlapping
from blockc.onnx.attention.heads import rotated
from blockc.onnx.attention.kv_cache import DecodeLayout
from blockc.onnx.attention.layouts import BatchLayout, TokenLayout, UnpaddedLayout
from blockc.onnx.builder import Value
from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.quantized import format_of
from blockc.onnx.rules import Lowering, rule
from blockc.spec.model import Nonlinearity, NormKind, Pairs


@rule(
    "GroupQueryAttention",
    lambda op: f"needs a head size that is a multiple of 8, not {op.head_size}" if op.head_size % 8 else None,
    lambda op: "has no ALiBi" if op.slopes else None,
    when=lambda op: op.causal and op.sees_its_row,
)
def group_query_attention(
    to: Lowering, op: ops.Attention, rows: TokenLayout | Overlapping, *projections: Value
) -> Value:
    """It appends to the cache itself, and rotates too where the sizes are multiples of 16."""
    own = op.rotate if op.rotate and op.rotate.size % 16 == op.head_size % 16 == 0 else None
    inputs = projections if own else rotated(to, op, rows, projections)
    pasts = rows.open_caches(op) if isinstance(rows, DecodeLayout) else []
    mixed, *presents = to.emit.node(
        "GroupQueryAttention",
        *(
            rows.projections_to_rows(inputs, op.widths)
            if len(inputs) > 1
            else (rows.to_rows(inputs[0], sum(op.widths)), None, None)
        ),
        *(pasts or (None, None)),
        *rows.last_keys_and_length,
        *((own.cos, own.sin) if own else ()),
        domain=MICROSOFT,
        outputs=3,
        num_heads=op.heads,
        kv_num_heads=op.kv_heads,
        scale=op.scale,
        local_window_size=op.window or -1,
        softcap=op.softcap or 0.0,
        do_rotary=int(own is not None),
        rotary_interleaved=int(own is not None and own.pairs is Pairs.INTERLEAVED),
    )
    if isinstance(rows, DecodeLayout):
        rows.close_caches(pasts, presents)
    return rows.from_rows(mixed, op.widths[0])


@rule(
    "GroupQueryAttention",
    *group_query_attention.guards,
    when=lambda op: op.causal and op.sees_its_row and op.window and not op.cache,
    note="in blocks",
)
def group_query_attention_in_blocks(
    to: Lowering, op: ops.Attention, rows: BatchLayout, *projections: Value
) -> Value:
    """The CPU kernel's time grows with the square of the length, whatever the window.

    Its rotation restarts in each block, which changes no distance.
    """
    blocks = rows.once((Overlapping, op.window), lambda: Overlapping(rows, op.window or 0))
    mixed: Value = group_query_attention.emit(to, op, blocks, *projections)
    return mixed


@rule(
    "PackedMultiHeadAttention",
    lambda op: None if op.heads == op.kv_heads else "has no grouped heads",
    when=lambda op: op.sees_its_row and not (op.causal or op.window or op.slopes or op.softcap),
)
def packed_attention(to: Lowering, op: ops.Attention, rows: UnpaddedLayout, *projections: Value) -> Value:
    """Tokens stay packed. Separate query, key and value reach its flash kernel without a copy."""
    inputs = *rotated(to, op, rows, projections), None, *rows.offsets_and_boundaries
    return to.emit("PackedMultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=op.heads, scale=op.scale)


def _skip_norm(to: Lowering, kernel: str, norm: ops.Norm, x: Value, y: Value) -> tuple[Value, Value]:
    normed, mean, deviation, total = to.emit.node(
        kernel, x, y, norm.gain, norm.bias, domain=MICROSOFT, outputs=4, epsilon=norm.eps
    )
    for unused in (mean, deviation):  # outputs for training only
        unused.name, unused.type = "", None
    return total, normed


@rule("SkipLayerNormalization", when=lambda op: op.norm.kind is NormKind.LAYER)
def skip_layer_norm(to: Lowering, op: ops.AddNorm, x: Value, y: Value) -> tuple[Value, Value]:
    return _skip_norm(to, "SkipLayerNormalization", op.norm, x, y)


@rule("SkipSimplifiedLayerNormalization", when=lambda op: op.norm.kind is NormKind.RMS)
def skip_rms_norm(to: Lowering, op: ops.AddNorm, x: Value, y: Value) -> tuple[Value, Value]:
    return _skip_norm(to, "SkipSimplifiedLayerNormalization", op.norm, x, y)


def _bias_in_activation(to: Lowering, kernel: str, linear: ops.Linear, x: Value) -> Value:
    product = to.lower(ops.Linear(linear.weight, None), x)
    return to.emit(kernel, product, linear.bias, domain=MICROSOFT)


@rule(
    "BiasGelu",
    lambda op: None if op.linear.bias else "there is no bias to fuse",
    when=lambda op: op.activate.kind is Nonlinearity.GELU,
)
def bias_gelu(to: Lowering, op: ops.LinearActivate, x: Value) -> Value:
    return _bias_in_activation(to, "BiasGelu", op.linear, x)


@rule("FastGelu", when=lambda op: op.activate.kind is Nonlinearity.GELU_TANH)
def fast_gelu(to: Lowering, op: ops.LinearActivate, x: Value) -> Value:
    return _bias_in_activation(to, "FastGelu", op.linear, x)


_GEMM_ACTIVATIONS = {Nonlinearity.RELU: "Relu", Nonlinearity.SIGMOID: "Sigmoid"}


@rule("FusedGemm", when=lambda op: op.activate.kind in _GEMM_ACTIVATIONS and not format_of(op.linear.weight))
def fused_gemm(to: Lowering, op: ops.LinearActivate, x: Value) -> Value:
    activation = _GEMM_ACTIVATIONS[op.activate.kind]
    return to.emit(
        "FusedGemm", x, op.linear.weight, op.linear.bias, domain=MICROSOFT, transB=1, activation=activation
    )


@rule("QuickGelu", when=lambda op: op.kind is Nonlinearity.SILU)
def silu(to: Lowering, op: ops.Activate, x: Value) -> Value:
    """QuickGelu is x * sigmoid(alpha * x)."""
    return to.emit("QuickGelu", x, domain=MICROSOFT, alpha=1.0)
