"""The floating-point types that an engine can compute in."""

from enum import StrEnum


class DType(StrEnum):
    FP32 = "fp32", "float32", 1, 4
    FP16 = "fp16", "float16", 10, 2
    BF16 = "bf16", "bfloat16", 16, 2

    torch_name: str
    onnx_type: int
    """Its number in ONNX's `TensorProto.DataType`."""
    itemsize: int

    def __new__(cls, name: str, torch_name: str = "", onnx_type: int = 0, itemsize: int = 0) -> "DType":
        member = str.__new__(cls, name)
        member._value_ = name
        member.torch_name, member.onnx_type, member.itemsize = torch_name, onnx_type, itemsize
        return member


FP8 = "fp8"
"""E4M3, which only quantised products use."""
FP8_MAX = 448
