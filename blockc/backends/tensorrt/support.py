"""What TensorRT lacks, or takes and then ignores.

The lists are from TensorRT-RTX 1.7's parser and TensorRT's table of operators. They say nothing of types.
"""

import onnx_ir as ir

from blockc.onnx.conventions import TRT_ATTENTION
from blockc.onnx.gaps import Gap, is_not_standard, remedy_for_lacking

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


def unsupported(is_rtx: bool, node: ir.Node) -> Gap | None:
    name = node.op_type
    if name == TRT_ATTENTION:
        return None
    if gap := is_not_standard(node):
        return None if is_rtx and name in ALSO_IN_RTX else gap
    if name in (NOT_IN_RTX if is_rtx else NOT_IN_TENSORRT):
        return Gap(f"`{name}` is not implemented", remedy_for_lacking(node))
    if name == "Attention":
        if _has_input(node, 4) or any(value.name for value in node.outputs[1:]):
            return Gap(
                "`Attention` takes no past and gives no further output",
                "Concat the past to the keys and values before the node, and keep only its first output",
            )
        if node.attributes.get_float("softcap"):
            return Gap(
                "`Attention` has no soft cap",
                'export the cap as separate operators: in transformers, use attn_implementation="eager"',
            )
        if node.attributes.get_int("is_causal") and _has_input(node, 3):
            return Gap(
                "`Attention` takes `is_causal` or a mask, not both",
                "put the causal triangle into the mask, and set is_causal to 0",
            )
    return None


def ignored(node: ir.Node) -> Gap | None:
    if node.op_type == TRT_ATTENTION:
        if node.attributes.get_float("scale", 1.0) != 1:
            return Gap(
                f"`{TRT_ATTENTION}` ignores its `scale`",
                "multiply the queries by the scale before the node, and set `scale` to 1",
            )
        if _has_input(node, 4) and node.attributes.get_string("query_form", "padded_bhnd") == "padded_bhnd":
            return Gap(
                f"`{TRT_ATTENTION}` ignores the lengths of padded queries",
                "remove that input, and discard the results at padded queries after the node",
            )
        if _has_input(node, 3) and _has_input(node, 5):
            return Gap(
                f"`{TRT_ATTENTION}` ignores the keys' lengths if it has a mask",
                "hide the padded keys in the mask, and remove the lengths",
            )
    if (node.domain, node.op_type) == ("", "Attention"):
        if _has_input(node, 6):
            return Gap(
                "`Attention` ignores `nonpad_kv_seqlen`, so padding is attended to",
                "hide the padded keys in `attn_mask`, and remove `nonpad_kv_seqlen`",
            )
        if any(node.attributes.get_int(f"{side}_window_size", -1) != -1 for side in ("left", "right")):
            return Gap(
                "`Attention` ignores its window",
                "put the window into `attn_mask`, and remove left_window_size and right_window_size",
            )
    return None


def _has_input(node: ir.Node, index: int) -> bool:
    return len(node.inputs) > index and node.inputs[index] is not None
