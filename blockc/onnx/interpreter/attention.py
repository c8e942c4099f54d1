"""The attention operators: fp32 scores and softmax, with the weights rounded before they meet the values."""

from itertools import pairwise

import torch
from torch import Tensor

from blockc.onnx.conventions import FUNCTIONS, MICROSOFT, TRT_ATTENTION
from blockc.onnx.interpreter.table import common_type, operator, require


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, mask: Tensor | None, softcap: float = 0
) -> Tensor:
    """On [batch, heads, length, head size]. The mask is boolean or additive."""
    dtype = common_type(query, key, value)
    group = query.shape[1] // key.shape[1]
    key, value = (shared.float().repeat_interleave(group, dim=1) for shared in (key, value))
    scores = (query.float() @ key.mT).mul_(scale or query.shape[-1] ** -0.5)
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    if mask is not None and mask.dtype != torch.bool:
        common_type(query, mask)
        scores.add_(mask)
        mask = mask.isfinite()
    if mask is not None:
        require(mask.any(dim=-1).all(), "a query that sees no key, on which runtimes disagree")
        scores.masked_fill_(~mask, -torch.inf)
    return (scores.softmax(dim=-1).to(dtype).float() @ value).to(dtype)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, -1, (heads, -1)).transpose(1, 2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is [batch, heads, length, head size]. `cos` and `sin` are [batch, length, pairs]."""
    common_type(x, cos, sin)
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    angles = torch.complex(cos.float(), sin.float())[:, None]
    product = torch.complex(x[..., first].float(), x[..., second].float()) * angles
    rotated = x.clone()
    rotated[..., first], rotated[..., second] = product.real, product.imag
    return rotated


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, /, *, num_heads: int, rotary_embedding_dim: int, interleaved: int = 0
) -> Tensor:
    require(cos.shape == (*x.shape[:2], rotary_embedding_dim // 2), "RotaryEmbedding with such angles")
    return _rotate(split_heads(x, num_heads), cos, sin, interleaved).transpose(1, 2).flatten(2)


@operator("TensorScatter")
def tensor_scatter(cache: Tensor, update: Tensor, starts: Tensor, /) -> Tensor:
    common_type(cache, update)
    count = update.shape[-2]
    cache = cache.clone()
    require(starts.max() + count <= cache.shape[-2], "a write past the end of a cache")
    for row, start in enumerate(starts.tolist()):
        cache[row, ..., start : start + count, :] = update[row]
    return cache


def _attend_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    kv_heads: int,
    scale: float | None,
    mask: Tensor | None,
) -> Tensor:
    """On [batch, length, heads * head size]."""
    query, key, value = split_heads(query, heads), split_heads(key, kv_heads), split_heads(value, kv_heads)
    return _attend(query, key, value, scale, mask).transpose(1, 2).flatten(2)


def _length_mask(lengths: Tensor, length: int) -> Tensor:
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
    require(query.shape[-2] == length or mask is not None, "Attention with more or fewer keys than queries")
    ways = bool(is_causal) + (mask is not None) + (lengths is not None)
    require(ways <= 1, "Attention with more than one of causality, a mask and lengths")
    if is_causal:
        mask = torch.ones(length, length, dtype=torch.bool).tril()
    elif lengths is not None:
        mask = _length_mask(lengths, length)
    if query.ndim == 4:
        return _attend(query, key, value, scale, mask)
    return _attend_rows(query, key, value, q_num_heads, kv_num_heads, scale, mask)


@operator(TRT_ATTENTION, FUNCTIONS)
def tensorrt_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    query_lengths: None,
    key_lengths: Tensor,
    /,
    *,
    causal_kind: str,
) -> Tensor:
    """As TensorRT computes it, whatever the function's body says. The scores are not scaled.

    What TensorRT would silently ignore is refused: a `scale`, the queries' lengths, and lengths with a mask.
    """
    require(causal_kind == "lower_right", f"{TRT_ATTENTION} with the causal kind {causal_kind}")
    require(key_lengths.dtype == torch.int32, f"{TRT_ATTENTION} with int64 lengths")
    require(key_lengths.max() <= key.shape[2], f"{TRT_ATTENTION} with lengths past the keys")
    last_keys = key_lengths.reshape(-1, 1, 1, 1) + torch.arange(-query.shape[2], 0)[:, None]
    return _attend(query, key, value, 1.0, torch.arange(key.shape[2]) <= last_keys)


@operator("GroupQueryAttention", MICROSOFT)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    /,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    local_window_size: int = -1,
    softcap: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """A cache is taken to share its buffer with the output, so it keeps its length."""
    batch, length, _ = query.shape
    counts = [num_heads, kv_num_heads, kv_num_heads]
    require(common_type(last_keys, total_length) == torch.int32, "GroupQueryAttention with int64 lengths")
    require(last_keys.max() < total_length, "GroupQueryAttention with a row beyond the total length")
    if key is None or value is None:
        query, key, value = split_heads(query, sum(counts)).split_with_sizes(counts, dim=1)
    else:
        query, key, value = map(split_heads, (query, key, value), counts)
    is_prefill = bool(total_length == length)
    require(is_prefill or past_key is not None, "GroupQueryAttention that continues without a cache")
    require(is_prefill or 1 in (batch, length), "GroupQueryAttention with several rows and tokens on a cache")
    starts = torch.zeros(batch, dtype=torch.int64) if is_prefill else last_keys.long() + 1 - length
    positions = starts[:, None] + torch.arange(length)
    if do_rotary and cos is not None and sin is not None:
        query, key = (_rotate(x, cos[positions], sin[positions], rotary_interleaved) for x in (query, key))
    if past_key is not None and past_value is not None:
        key, value = tensor_scatter(past_key, key, starts), tensor_scatter(past_value, value, starts)
    behind = positions[:, None, :, None] - torch.arange(key.shape[2])
    mask = (behind >= 0) & (behind < local_window_size if local_window_size > 0 else True)
    mixed = _attend(query, key, value, scale, mask, softcap).transpose(1, 2).flatten(2)
    # The kernels leave padded queries unspecified. Junk there makes a graph that reads them fail.
    return mixed.masked_fill((positions > last_keys[:, None])[..., None], 1000), key, value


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
    index_type = common_type(token_offsets, boundaries)
    require(index_type == torch.int32, "PackedMultiHeadAttention with int64 offsets")
    # The flash kernel reads the boundaries and the fallback kernel the offsets, so the two must agree.
    real = _length_mask(boundaries.diff(), token_offsets.shape[1]).flatten()
    expected = torch.cat([real.nonzero(), (~real).nonzero()]).flatten()
    consistent = boundaries[0] == 0 and boundaries[-1] == len(query) == real.sum()
    agree = consistent and expected.equal(token_offsets.flatten().long())
    require(agree, "offsets that contradict the boundaries")
    rows = ((query[None, a:b], key[None, a:b], value[None, a:b]) for a, b in pairwise(boundaries.tolist()))
    return torch.cat([_attend_rows(*row, num_heads, num_heads, scale, None)[0] for row in rows])
