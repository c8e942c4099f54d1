"""Operators on quantised tensors."""

import torch
from torch import Tensor

from blockc.dtypes import FP8_MAX
from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.interpreter.table import Table, common_type, operator, require


@operator("QuantizeLinear")
def quantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor, /) -> Tensor:
    """To the nearest code, with ties to the even one. It saturates."""
    require(scale.ndim == 0 and not zero_point.float().any(), "QuantizeLinear with a zero point or an axis")
    require(zero_point.dtype in (torch.int8, torch.float8_e4m3fn), f"QuantizeLinear to {zero_point.dtype}")
    common_type(x, scale)
    if zero_point.dtype == torch.int8:
        return (x / scale).round().clamp(-128, 127).nan_to_num().to(torch.int8)
    return (x / scale).clamp(-FP8_MAX, FP8_MAX).to(zero_point.dtype)


UNROUNDED: Table = {("", "QuantizeLinear"): lambda x, scale, zero_point, /: x / scale}
"""With these, no product rounds its input, so that a graph's structure can be held to a tight budget."""


@operator("DequantizeLinear")
def dequantize_linear(qweight: Tensor, scales: Tensor, /, *, axis: int = 1, block_size: int = 0) -> Tensor:
    expanded = scales.float()
    if scales.ndim:
        require(qweight.ndim == 2 and axis == bool(block_size), "DequantizeLinear along this axis")
        expanded = expanded.repeat_interleave(block_size, dim=1) if block_size else expanded[:, None]
    return (qweight.float() * expanded).to(scales.dtype)


def block_matrix(qweight: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int) -> Tensor:
    """[outputs, inputs] in fp32, from the operands of `MatMulNBits`."""
    require(bits in (4, 8), f"MatMulNBits with {bits} bits")

    def unpacked(packed: Tensor) -> Tensor:
        return (torch.stack([packed % 16, packed // 16], dim=-1).flatten(-2) if bits == 4 else packed).float()

    zeros = 2 ** (bits - 1) if zero_points is None else unpacked(zero_points)[:, : qweight.shape[1], None]
    return unpacked(qweight).sub_(zeros).mul_(scales.float().reshape(*qweight.shape[:2], 1)).flatten(1)


@operator("MatMulNBits", MICROSOFT)
def matmul_n_bits(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    /,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    accuracy_level: int = 0,
) -> Tensor:
    require(not accuracy_level, "MatMulNBits that rounds its input")
    require(qweight.shape == (N, K / block_size, block_size * bits // 8), "MatMulNBits with a partial block")
    matrix = block_matrix(qweight, scales, zero_points, bits).to(common_type(x, scales))
    return (x.float() @ matrix.float().t()).to(x.dtype)
