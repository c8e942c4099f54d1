"""The attention operators: fp32 scores and softmax, with the weights rounded before they meet the values."""

from itertools import pairwise

import torch
from torch import Tensor

from blockc.executor.table import MICROSOFT, common_type, operator, require


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, visible: Tensor | None) -> Tensor:
    """On [batch, heads, length, head size]."""
    dtype, group = common_type(query, key, value), query.shape[1] // key.shape[1]
    key, value = (shared.float().repeat_interleave(group, dim=1) for shared in (key, value))
    scores = (query.float() @ key.mT).mul_(scale or query.shape[-1] ** -0.5)
    if visible is not None:
        require(visible.any(dim=-1).all(), "a query that sees no key, on which runtimes disagree")
        scores.masked_fill_(~visible, -torch.inf)
    return (scores.softmax(dim=-1).to(dtype).float() @ value).to(dtype)


def _attend_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    kv_heads: int,
    scale: float | None,
    visible: Tensor | None,
) -> Tensor:
    """On [batch, length, heads * head size]."""
    query, key, value = (
        torch.unflatten(x, -1, (count, -1)).transpose(1, 2)
        for x, count in ((query, heads), (key, kv_heads), (value, kv_heads))
    )
    return _attend(query, key, value, scale, visible).transpose(1, 2).flatten(2)


def _causal(length: int, window: int = -1) -> Tensor:
    visible = torch.ones(length, length, dtype=torch.bool).tril()
    return visible.triu(1 - window) if window > 0 else visible


def _within(lengths: Tensor, length: int) -> Tensor:
    return torch.arange(length) < lengths.reshape(-1, 1, 1, 1)


@operator("Attention")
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
    length = key.shape[-2]
    require(query.shape[-2] == length, "Attention with more or fewer keys than queries")
    require(mask is None or mask.dtype == torch.bool, "Attention with an additive mask")
    ways = bool(is_causal) + (mask is not None) + (lengths is not None)
    require(ways <= 1, "Attention with more than one of causality, a mask and lengths")
    visible = _causal(length) if is_causal else mask if lengths is None else _within(lengths, length)
    if query.ndim == 4:
        return _attend(query, key, value, scale, visible)
    return _attend_rows(query, key, value, q_num_heads, kv_num_heads, scale, visible)


@operator("GroupQueryAttention", MICROSOFT)
def group_query_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_key: None,
    past_value: None,
    last_keys: Tensor,
    total_length: Tensor,
    /,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    local_window_size: int = -1,
) -> Tensor:
    length = query.shape[1]
    require(common_type(last_keys, total_length) == torch.int32, "GroupQueryAttention with int64 lengths")
    require(total_length == length and last_keys.max() < length, "GroupQueryAttention on a cache")
    mixed = _attend_rows(
        query, key, value, num_heads, kv_num_heads, scale, _causal(length, local_window_size)
    )
    # The kernels leave padded queries unspecified. Junk there makes a graph that reads them fail.
    return mixed.masked_fill(~_within(last_keys + 1, length).reshape(-1, length, 1), 1000)


@operator("PackedMultiHeadAttention", MICROSOFT)
def packed_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: None,
    token_offsets: Tensor,
    boundaries: Tensor,
    /,
    *,
    num_heads: int,
    scale: float | None = None,
) -> Tensor:
    require(
        common_type(token_offsets, boundaries) == torch.int32, "PackedMultiHeadAttention with int64 offsets"
    )
    # Its flash kernel reads the boundaries and its fallback the offsets, so both must say the same.
    real = _within(boundaries.diff(), token_offsets.shape[1]).flatten()
    expected = torch.cat([real.nonzero(), (~real).nonzero()]).flatten()
    consistent = boundaries[0] == 0 and boundaries[-1] == len(query) == real.sum()
    require(
        consistent and expected.equal(token_offsets.flatten().long()),
        "offsets that contradict the boundaries",
    )
    rows = ((query[None, a:b], key[None, a:b], value[None, a:b]) for a, b in pairwise(boundaries.tolist()))
    return torch.cat([_attend_rows(*row, num_heads, num_heads, scale, None)[0] for row in rows])
