"""What TensorRT lacks, or takes and then ignores.

The lists are from TensorRT-RTX 1.7's parser and TensorRT's table of operators. They say nothing of types.
"""

import onnx_ir as ir

from blockc.onnx.config import is_not_standard
from blockc.onnx.conventions import TRT_ATTENTION

_NOT_IN_TENSORRT = """
Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Col2Im Compress ConcatFromSequence ConvInteger
CumProd DFT Det DynamicQuantizeLinear MatMulInteger Multinomial Optional OptionalGetElement
OptionalHasElement QLinearConv QLinearMatMul SequenceAt SequenceConstruct SequenceEmpty SequenceErase
SequenceInsert SequenceLength SequenceMap SplitToSequence Unique
"""
_ALSO_IN_RTX = """
Gelu GroupQueryAttention MatMulNBits MultiHeadAttention QMoE RotaryEmbedding SimplifiedLayerNormalization
SkipSimplifiedLayerNormalization
"""
NOT_IN_TENSORRT, ALSO_IN_RTX = frozenset(_NOT_IN_TENSORRT.split()), frozenset(_ALSO_IN_RTX.split())
NOT_IN_RTX = NOT_IN_TENSORRT | {"NonZero"}


def unsupported(is_rtx: bool, node: ir.Node) -> str | None:
    name = node.op_type
    if name == TRT_ATTENTION:
        return None
    if reason := is_not_standard(node):
        return None if is_rtx and name in ALSO_IN_RTX else reason
    if name in (NOT_IN_RTX if is_rtx else NOT_IN_TENSORRT):
        return f"`{name}` is not implemented"
    if name == "Attention":
        if _has_input(node, 4) or any(value.name for value in node.outputs[1:]):
            return "`Attention` takes no past and gives no further output"
        if node.attributes.get_float("softcap"):
            return "`Attention` has no soft cap"
        if node.attributes.get_int("is_causal") and _has_input(node, 3):
            return "`Attention` takes `is_causal` or a mask, not both"
    return None


def ignored(node: ir.Node) -> str | None:
    if node.op_type == TRT_ATTENTION:
        if node.attributes.get_float("scale", 1.0) != 1:
            return f"`{TRT_ATTENTION}` ignores its `scale`"
        if _has_input(node, 4) and node.attributes.get_string("query_form", "padded_bhnd") == "padded_bhnd":
            return f"`{TRT_ATTENTION}` ignores the lengths of padded queries"
        if _has_input(node, 3) and _has_input(node, 5):
            return f"`{TRT_ATTENTION}` ignores the keys' lengths if it has a mask"
    if (node.domain, node.op_type) == ("", "Attention"):
        if _has_input(node, 6):
            return "`Attention` ignores `nonpad_kv_seqlen`, so padding is attended to"
        if any(node.attributes.get_int(f"{side}_window_size", -1) != -1 for side in ("left", "right")):
            return "`Attention` ignores its window"
    return None


def _has_input(node: ir.Node, index: int) -> bool:
    return len(node.inputs) > index and node.inputs[index] is not None
