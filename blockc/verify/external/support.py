"""What each target lacks, or takes and then ignores.

The lists for ONNX Runtime are from the kernels in version 1.32, and those for TensorRT from TensorRT-RTX
1.7's parser and TensorRT's table of operators. They say nothing of types or sizes.
"""

import onnx
import onnx_ir as ir

from blockc.verify.external.precision import schemas

_NOT_ON_CPU = """
BiasAdd BiasDropout BiasSoftmax BiasSplitGelu DecoderAttention DecoderMaskedSelfAttention
GatedRelativePositionBias GemmFastGelu GemmFloat8 GemmaRotaryEmbedding GroupNorm LongformerAttention
MoEPacked PackedAttention PackedMultiHeadAttention PagedAttention QOrderedAttention QOrderedGelu
QOrderedLayerNormalization QOrderedMatMul RelativePositionBias RemovePadding RestorePadding SkipGroupNorm
"""
_NOT_ON_CUDA = """
Acos Acosh Asin Asinh Atan Atanh ConvInteger Cosh CumProd Det DynamicQuantizeLinear DynamicQuantizeMatMul
FusedGemm Hardmax MatMulInteger16 MatMulIntegerToFloat Multinomial QEmbedLayerNormalization QGemm QLinearAdd
QLinearConcat QLinearConv QLinearMatMul QLinearMul QLinearSigmoid QLinearSoftmax Sinh SplitToSequence Unique
"""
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

LACKING = {
    "cpu": frozenset(_NOT_ON_CPU.split()),
    "cuda": frozenset(_NOT_ON_CUDA.split()),
    "tensorrt": frozenset(_NOT_IN_TENSORRT.split()),
    "tensorrt-rtx": frozenset([*_NOT_IN_TENSORRT.split(), "NonZero"]),
    "onnx": frozenset[str](),
    "inductor": frozenset[str](),
}
ALSO_IN_RTX = frozenset(_ALSO_IN_RTX.split())


def lacks(target: str, node: ir.Node) -> str | None:
    name, is_standard = node.op_type, not node.domain and onnx.defs.has(node.op_type)
    if target in ("cpu", "cuda"):
        if (node.domain, name) not in schemas():
            return f"`{name}` is unknown to ONNX Runtime"
        if name in LACKING[target]:
            return f"`{name}` has no " + (
                "CPU kernel" if target == "cpu" else "CUDA kernel, so it runs on the CPU"
            )
        return None
    if not is_standard:
        is_taken = target == "tensorrt-rtx" and name in ALSO_IN_RTX
        return None if is_taken else f"`{name}` is not a standard operator"
    if name in LACKING[target]:
        return f"`{name}` is not implemented"
    if target.startswith("tensorrt") and name == "Attention":
        if _has_input(node, 4) or any(value.name for value in node.outputs[1:]):
            return "`Attention` takes no past and gives no further output"
        if node.attributes.get_float("softcap"):
            return "`Attention` has no soft cap"
        if node.attributes.get_int("is_causal") and _has_input(node, 3):
            return "`Attention` takes `is_causal` or a mask, not both"
    return None


def ignores(target: str, node: ir.Node) -> str | None:
    if target.startswith("tensorrt") and (node.domain, node.op_type) == ("", "Attention"):
        if _has_input(node, 6):
            return "`Attention` ignores `nonpad_kv_seqlen`, so padding is attended to"
        if any(node.attributes.get_int(f"{side}_window_size", -1) != -1 for side in ("left", "right")):
            return "`Attention` ignores its window"
    return None


def _has_input(node: ir.Node, index: int) -> bool:
    return len(node.inputs) > index and node.inputs[index] is not None
