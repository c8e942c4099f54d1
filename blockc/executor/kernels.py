"""The entries that an engine is compiled from, where the check's own are slow or read a tensor's values."""

import torch
from torch import Tensor
from torch.nn import functional

from blockc.engines import FUNCTIONS
from blockc.engines.inductor.grouped import grouped_product
from blockc.executor.attention import split_heads
from blockc.executor.table import Table, operator

KERNELS: Table = {}
FLASH: Table = {}
"""Further ones, for half precision on a GPU from SM80 on."""


@operator("Gemm", table=KERNELS)
def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, /, *, transB: int = 0) -> Tensor:
    return functional.linear(x, weight if transB else weight.t(), bias)


@operator("MatMul", table=KERNELS)
def matmul(x: Tensor, y: Tensor, /) -> Tensor:
    return x @ y


@operator("RotaryEmbedding", table=KERNELS)
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, /, *, num_heads: int, rotary_embedding_dim: int, interleaved: int = 0
) -> Tensor:
    """As one pointwise expression, which fuses with the write to a cache."""
    heads, pairs = torch.unflatten(x, -1, (num_heads, -1)), rotary_embedding_dim // 2
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    turning = torch.unflatten(heads[..., : 2 * pairs].float(), -1, shape)
    signs = (2 * torch.arange(2, device=x.device) - 1).reshape([2] if interleaved else [2, 1])
    cos, sin = (each.float()[:, :, None].unsqueeze(axis) for each in (cos, sin))
    turned = (turning * cos + turning.flip(axis) * signs * sin).flatten(-2).to(x.dtype)
    whole = turned if 2 * pairs == heads.shape[-1] else torch.cat([turned, heads[..., 2 * pairs :]], -1)
    return whole.flatten(2)


@operator("TensorScatter", table=KERNELS)
def tensor_scatter(cache: Tensor, update: Tensor, starts: Tensor, /) -> Tensor:
    """In place."""
    batch, heads, count = (torch.arange(size, device=cache.device) for size in update.shape[:3])
    places = batch[:, None, None], heads[:, None], starts[:, None, None] + count
    return cache.index_put_(places, update)


@operator("Attention", table=KERNELS)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: None = None,
    past_value: None = None,
    lengths: Tensor | None = None,
    /,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
) -> Tensor:
    has_heads = query.ndim == 4
    if not has_heads:
        query, key, value = map(split_heads, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    if lengths is not None:
        mask = torch.arange(key.shape[2], device=key.device) < lengths[:, None, None, None]
    group = query.shape[1] // key.shape[1]
    if query.is_cuda and group > 1:  # the fused kernel that takes a mask has no grouped heads
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    mixed = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=group > 1
    )
    return mixed if has_heads else mixed.transpose(1, 2).flatten(2)


@operator("GroupedExperts", FUNCTIONS, KERNELS)
def grouped_experts(x: Tensor, counts: Tensor, matrices: Tensor, /) -> Tensor:
    product: Tensor = grouped_product(x, matrices, counts.cumsum(0, dtype=torch.int32))
    return product


@operator("PackedAttention", FUNCTIONS, FLASH)
def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    counts: Tensor,
    owners: Tensor,
    positions: Tensor,
    columns: Tensor,
    /,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    causal: int,
    window: int,
) -> Tensor:
    query, key, value = (
        torch.unflatten(x, 1, (count, -1))
        for x, count in ((query, heads), (key, kv_heads), (value, kv_heads))
    )
    rows = (torch.cat([starts, starts.new_full((1,), query.shape[0])]).int(), columns.shape[0])
    return _flash(query, key, value, rows, rows, None, scale, bool(causal), window).flatten(1)


@operator("CachedAttention", FUNCTIONS, FLASH)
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
    """Each key head of each row goes as a sequence of its own, so that the cache is read where it lies."""
    (batch, count, width), (capacity, size) = query.shape, keys.shape[2:]
    by_head = query.reshape(batch, count, kv_heads, heads // kv_heads, size).transpose(1, 2)
    numbers = torch.arange(batch * kv_heads + 1, dtype=torch.int32, device=query.device)
    used = (past_lengths + count).int()[:, None].expand(batch, kv_heads).flatten().contiguous()
    keys, values = keys.reshape(-1, 1, size), values.reshape(-1, 1, size)
    rows = (numbers * count, count), (numbers * capacity, capacity)
    mixed = _flash(by_head.flatten(0, 2), keys, values, *rows, used, scale, True, window)
    return mixed.reshape(by_head.shape).transpose(1, 2).reshape(batch, count, width)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: tuple[Tensor, int],
    keys: tuple[Tensor, int],
    used_keys: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    """On [tokens, heads, head size]. `queries` and `keys` are the rows' boundaries and their longest length.

    It is the operator behind `varlen_attn`, which a package calls without Python. It aligns a row's last
    query with its last key in use.
    """
    behind, ahead = (window - 1, 0 if causal else window - 1) if window else (None, None)
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=queries[0],
        cum_seq_k=keys[0],
        max_q=queries[1],
        max_k=keys[1],
        dropout_p=0.0,
        is_causal=causal,
        return_debug_mask=False,
        scale=scale,
        window_size_left=behind,
        window_size_right=ahead,
        seqused_k=used_keys,
    )[0]
    return mixed
