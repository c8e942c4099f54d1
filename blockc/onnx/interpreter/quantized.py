"""Operators on quantised weights. Activations stay in the graph's type, as on a GPU."""

import torch
from torch import Tensor

from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.interpreter.table import common_type, operator, require


@operator("DequantizeLinear")
def dequantize_linear(qweight: Tensor, scales: Tensor, /, *, axis: int, block_size: int = 0) -> Tensor:
    require(qweight.ndim == 2 and axis == bool(block_size), "DequantizeLinear along this axis")
    expanded = scales.float().repeat_interleave(block_size, dim=1) if block_size else scales.float()[:, None]
    return (qweight * expanded).to(scales.dtype)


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
