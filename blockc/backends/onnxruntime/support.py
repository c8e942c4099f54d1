"""The operators that ONNX Runtime 1.32 has no kernel for. The lists say nothing of types or sizes."""

from collections.abc import Container
from functools import cache

import onnx_ir as ir

from blockc.backends.onnxruntime.library import onnxruntime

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
NOT_ON_CPU, NOT_ON_CUDA = frozenset(_NOT_ON_CPU.split()), frozenset(_NOT_ON_CUDA.split())


@cache
def schemas() -> dict[tuple[str, str], tuple[list[str], list[str]]]:
    """For each operator that ONNX Runtime knows, the type variables of its inputs and outputs."""
    known = sorted(
        onnxruntime.capi._pybind_state.get_all_operator_schema(), key=lambda each: each.since_version
    )
    return {
        (each.domain, each.name): ([x.typeStr for x in each.inputs], [x.typeStr for x in each.outputs])
        for each in known
    }


def unsupported(lacking: Container[str], kernel: str, node: ir.Node) -> str | None:
    if (node.domain, node.op_type) not in schemas():
        return f"`{node.op_type}` is unknown to ONNX Runtime"
    return f"`{node.op_type}` has no {kernel}" if node.op_type in lacking else None
