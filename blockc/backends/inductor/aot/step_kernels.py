"""Operators for a step on a GPU, where each row has one query and time goes into reading memory.

A step must read each weight and each cached key once, where it lies, and with the whole GPU.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from blockc.backends.inductor.aot import kernels
from blockc.backends.inductor.aot.kernels import flash_attention, reshaped
from blockc.onnx.conventions import FUNCTIONS, MICROSOFT
from blockc.onnx.interpreter.table import Table, operator

STEP_KERNELS: Table = {}
STEP_FLASH: Table = {}
"""Further operators, for half precision from SM80 on."""

_SPLITS = 16
_LONGEST_UNSPLIT = 256


@operator("CachedAttention", FUNCTIONS, STEP_FLASH)
def cached_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    past_lengths: Tensor,
    /,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int,
) -> Tensor:
    """Flash attention splits a long cache across the GPU only if heads are grouped and there is no window.

    So a head that has its keys to itself is sent twice, and a window is given as the keys that it holds.
    """
    batch, _, capacity, size = keys.shape
    group = heads // kv_heads
    sent = max(group, 2)
    query = reshaped(reshaped(query, [-1, group, size]).expand(-1, sent, -1), [-1, sent, size])
    lengths = reshaped((past_lengths + 1).int()[:, None].expand(batch, kv_heads), [-1])
    used = lengths.clamp(max=window) if window else lengths
    numbers = torch.arange(batch * kv_heads + 1, dtype=torch.int32, device=query.device)
    starts = numbers * capacity + torch.nn.functional.pad(lengths - used, (0, 1))
    longest = torch.sym_min(capacity, window) if window else capacity  # type: ignore[no-untyped-call]
    keys, values = keys.view(-1, 1, size), values.view(-1, 1, size)
    mixed = flash_attention(query, keys, values, (numbers, 1), (starts, longest), used, scale, False, 0)
    return reshaped(mixed[:, :group], [batch, 1, heads * size])


@operator("Attention", table=STEP_KERNELS)
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, /, *, scale: float, is_causal: int = 0
) -> Tensor:
    """As sums of products, which Inductor spreads over all keys. PyTorch's kernel gives a head one block."""
    batch, heads, _, size = query.shape
    by_group = [batch, key.shape[1], heads // key.shape[1]]
    scores = (reshaped(query, [*by_group, 1, size]).float() * key[:, :, None].float()).sum(-1)
    scores = reshaped(scores, [batch, heads, 1, key.shape[2]]) * scale
    scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = reshaped(scores.softmax(-1), [*by_group, key.shape[2]])
    return reshaped(_weighted_sum(weights, value[:, :, None]), query.shape).to(query.dtype)


@operator("MatMul", table=STEP_KERNELS)
def matmul(x: Tensor, y: Tensor, /) -> Tensor:
    """For unfused attention. Inductor then reads the cache through any cast or gather, and copies nothing."""
    if not statically_known_true(x.shape[-2] == 1):
        return kernels.matmul(x, y)
    return _weighted_sum(x[..., 0, :], y)[..., None, :].to(x.dtype)


def _weighted_sum(weights: Tensor, rows: Tensor) -> Tensor:
    """[..., count] and [..., count, width] give [..., width], in fp32. A long sum is split into parts."""
    count = weights.shape[-1]
    if statically_known_true(count <= _LONGEST_UNSPLIT):
        return (weights.float()[..., None] * rows.float()).sum(-2)
    part = (count + _SPLITS - 1) // _SPLITS
    places = torch.arange(_SPLITS, device=rows.device)[:, None] * part + torch.arange(
        part, device=rows.device
    )
    within = places.clamp(max=count - 1)
    shares = weights.float()[..., within].where(places < count, 0)
    return (shares[..., None] * rows[..., within, :].float()).sum(-2).sum(-2)


@operator("MatMulNBits", MICROSOFT, STEP_KERNELS)
def matmul_n_bits(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    /,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    accuracy_level: int,
) -> Tensor:
    from blockc.backends.inductor.aot.quantized_product import quantized_product  # it imports Triton

    parts: Tensor = quantized_product(x.contiguous(), qweight, scales, bits)
    return parts.sum(0).to(x.dtype)
