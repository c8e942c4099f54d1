"""The operators that ONNX Runtime 1.32 has no kernel for. The lists say nothing of types or sizes."""

from collections.abc import Container
from functools import cache

import onnx_ir as ir

from blockc.backends.onnxruntime.library import onnxruntime
from blockc.onnx.gaps import Gap, remedy_for_lacking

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


def unsupported(lacking: Container[str], kernel: str, node: ir.Node) -> Gap | None:
    name = node.op_type
    if (node.domain, name) not in schemas():
        remedy = (
            "export that step in standard operators, or load the library that implements it with "
            "SessionOptions.register_custom_ops_library"
        )
        return Gap(f"`{name}` is unknown to ONNX Runtime", remedy)
    if name not in lacking:
        return None
    return Gap(f"`{name}` has no {kernel}", remedy_for_lacking(node, _optimiser_remedy(name)))


def _optimiser_remedy(name: str) -> str | None:
    """For an operator that ONNX Runtime's optimiser wrote for the other device."""
    if name in NOT_ON_CPU:
        return (
            "start from the graph from before it was optimised for a GPU, and run ONNX Runtime's optimiser "
            "without --use_gpu, --enable_gemm_fast_gelu and --convert_to_packing_mode"
        )
    if name == "FusedGemm":
        return (
            "optimise the original export again with --opt_level 1 (ORT_ENABLE_BASIC), "
            "since higher levels write the CPU's own operators"
        )
    return None
