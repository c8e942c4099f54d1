"""A product of a few tokens with a quantised matrix, which is dequantised in registers.

PyTorch has no kernel that fits: its int4 product takes only bf16 and a layout of its own, and its int8
product has no scales by block.
"""

# Triton's types exist only while it compiles a kernel.
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

_TOKENS, _OUTPUTS, _INPUTS = 32, 32, 128
"""The sizes of a tile."""
_ENOUGH_PROGRAMS = 512


@triton_op("blockc::quantized_product", mutates_args=())
def quantized_product(x: Tensor, qweight: Tensor, scales: Tensor, bits: int) -> Tensor:
    """[parts, tokens, outputs] in fp32, whose sum is the product. The operands are those of `MatMulNBits`.

    A small matrix is split along its inputs too, or most of the GPU would be idle.
    """
    tokens, inputs = x.shape
    outputs, blocks = scales.shape
    columns, tiles = triton.cdiv(outputs, _OUTPUTS), triton.cdiv(inputs, _INPUTS)
    tiles_per_part = triton.cdiv(tiles, triton.cdiv(_ENOUGH_PROGRAMS, columns))
    parts = triton.cdiv(tiles, tiles_per_part)
    result = x.new_empty((parts, tokens, outputs), dtype=torch.float32)
    wrap_triton(dequantizing_product)[columns, parts, (tokens + _TOKENS - 1) // _TOKENS](
        x,
        qweight,
        scales,
        result,
        tokens,
        N=outputs,
        K=inputs,
        BITS=bits,
        BLOCK=inputs // blocks,
        SPAN=tiles_per_part * _INPUTS,
        TILE_M=_TOKENS,
        TILE_N=_OUTPUTS,
        TILE_K=_INPUTS,
    )
    return result


@triton.jit
def dequantizing_product(
    x,
    qweight,
    scales,
    result,
    tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
):
    """Each program takes a tile of the result, and `SPAN` of the inputs."""
    part = tl.program_id(1)
    m = (tl.program_id(2) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    n = (tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)
    is_output = n[:, None] < N
    total = tl.zeros([TILE_M, TILE_N], tl.float32)
    for offset in range(0, SPAN, TILE_K):
        start = part * SPAN + offset
        k = start + tl.arange(0, TILE_K)[None, :]
        activations = tl.load(x + m * K + k, (m < tokens) & (k < K), 0.0)
        byte = start // (8 // BITS) + tl.arange(0, TILE_K * BITS // 8)[None, :]
        codes = tl.load(qweight + n[:, None] * (K * BITS // 8) + byte, is_output & (byte < K * BITS // 8), 0)
        if BITS == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        block = start // BLOCK + tl.arange(0, TILE_K // BLOCK)[None, :]
        scale = tl.load(scales + n[:, None] * (K // BLOCK) + block, is_output & (block < K // BLOCK), 0.0)
        by_block = tl.reshape(codes.to(tl.float32) - 2 ** (BITS - 1), [TILE_N, TILE_K // BLOCK, BLOCK])
        weights = tl.reshape(by_block * scale.to(tl.float32)[:, :, None], [TILE_N, TILE_K])
        total += tl.dot(activations, tl.trans(weights.to(activations.dtype)), input_precision="ieee")
    tl.store(result + (part * tokens + m) * N + n[None, :], total, (m < tokens) & (n[None, :] < N))
