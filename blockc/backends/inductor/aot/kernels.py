"""Operators to compile, in place of those of the interpreter that are slow or read a tensor's values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from blockc.backends.inductor.grouped import grouped_product
from blockc.onnx.conventions import FUNCTIONS, MICROSOFT
from blockc.onnx.interpreter import operators
from blockc.onnx.interpreter.attention import split_heads
from blockc.onnx.interpreter.table import Table, operator

KERNELS: Table = {}
FLASH: Table = {}
"""Further operators, for half precision on a GPU from SM80 on."""


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`reshape` decides between a view and a copy by the example's sizes, which fixes what they may be."""
    is_dense = all(
        statically_known_true(size == 1) or statically_known_true(stride == math.prod(x.shape[at + 1 :]))
        for at, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True))
    )
    return (x if is_dense else x.clone(memory_format=torch.contiguous_format)).view(shape)


@operator("Reshape", table=KERNELS)
def reshape(x: Tensor, shape: Tensor, /) -> Tensor:
    return reshaped(x, [size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


@operator("Flatten", table=KERNELS)
def flatten(x: Tensor, /, *, axis: int) -> Tensor:
    return reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@operator("Gather", table=KERNELS)
def gather(x: Tensor, indices: Tensor, /, *, axis: int = 0) -> Tensor:
    """On a GPU, Inductor tunes a kernel by running it at the example's sizes, which may outgrow a table."""
    rows = x.shape[axis]
    return operators.gather(x, indices.clamp(max=rows - 1) if isinstance(rows, int) else indices, axis=axis)


@operator("Transpose", table=KERNELS)
def transpose(x: Tensor, /, *, perm: Sequence[int] = ()) -> Tensor:
    """PyTorch tests views of four or five axes for its channels-last format, and so fixes their sizes."""
    if tuple(perm) != (0, 3, 1, 2):
        return operators.transpose(x, perm=perm)
    with_six_axes = x[None, None].permute(0, 1, *(axis + 2 for axis in perm))
    return with_six_axes.clone(memory_format=torch.contiguous_format)[0, 0]


@operator("Gemm", table=KERNELS)
def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, /, *, transB: int = 0) -> Tensor:
    return functional.linear(x, weight if transB else weight.t(), bias)


@operator("MatMul", table=KERNELS)
def matmul(x: Tensor, y: Tensor, /) -> Tensor:
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])  # type: ignore[no-untyped-call]
    x, y = (reshaped(each.expand(*batch, -1, -1), [math.prod(batch), *each.shape[-2:]]) for each in (x, y))
    return x.bmm(y).view(*batch, x.shape[1], y.shape[2])


@operator("RotaryEmbedding", table=KERNELS)
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, /, *, num_heads: int, rotary_embedding_dim: int, interleaved: int = 0
) -> Tensor:
    """As one pointwise expression, which fuses with the write to a cache."""
    heads = torch.unflatten(x, -1, (num_heads, -1))
    pairs = rotary_embedding_dim // 2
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
    updated: Tensor = torch.ops.aten.index_put_(cache, list(places), update)
    return updated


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
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -torch.inf).to(query.dtype)
    # Not `scaled_dot_product_attention`, whose choice of a kernel depends on the example's sizes.
    fused = _attention_on_cpu if query.is_cpu else _efficient_attention
    mixed = fused(query, key, value, mask, bool(is_causal), scale or query.shape[-1] ** -0.5)
    return mixed if has_heads else flatten_heads(mixed)


def flatten_heads(x: Tensor) -> Tensor:
    """From [batch, heads, length, head size] to [batch, length, width]."""
    return reshaped(x.transpose(1, 2), [x.shape[0], x.shape[2], x.shape[1] * x.shape[3]])


def _attention_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor | None, causal: bool, scale: float
) -> Tensor:
    mixed: Tensor = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, is_causal=causal, attn_mask=offsets, scale=scale
    )[0]
    return mixed


def _efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """CUDA's kernel that takes a mask. It has no grouped heads, and reads heads and masks in steps of 8."""
    batch, heads, count, size = query.shape
    kv_heads, keys = key.shape[1:3]
    group = heads // kv_heads
    if group > 1 and not causal:
        # The queries of a group go as one longer row, so that no cache is copied for each of them.
        query = reshaped(query, [batch, kv_heads, group * count, size])
        if offsets is not None:
            own = kv_heads if offsets.shape[1] == heads else 1
            offsets = reshaped(
                offsets.expand(batch, own * group, count, keys), [batch, own, group * count, keys]
            )
        mixed = _efficient_attention(query, key, value, offsets, causal, scale)
        return reshaped(mixed, [batch, heads, count, size])
    if group > 1:
        key, value = (
            reshaped(x[:, :, None].expand(-1, -1, group, -1, -1), (*query.shape[:2], keys, size))
            for x in (key, value)
        )
    if size % 8:
        query, key, value = (functional.pad(x, (0, -size % 8)) for x in (query, key, value))
    if offsets is not None:
        aligned = functional.pad(offsets, (0, 8 - keys % 8)).clone(memory_format=torch.contiguous_format)
        offsets = aligned.narrow(-1, 0, keys).expand(*query.shape[:3], keys)
    attended: Tensor = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, offsets, compute_log_sumexp=False, is_causal=causal, scale=scale
    )[0]
    return attended[..., :size]


@operator("MatMulNBits", MICROSOFT, KERNELS)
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
    """For many tokens, a plain product on the dequantised matrix is the fastest."""
    codes = torch.stack([qweight & 15, qweight >> 4], -1).flatten(-2) if bits == 4 else qweight
    matrix = (codes.float() - 2 ** (bits - 1)) * scales.float()[..., None]
    return functional.linear(x, matrix.to(x.dtype).view(N, K))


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
    return flash_attention(query, key, value, rows, rows, None, scale, bool(causal), window).flatten(1)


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
    batch, count, _ = query.shape
    capacity, size = keys.shape[2:]
    group = heads // kv_heads
    by_head = reshaped(query, [batch, count, kv_heads, group * size]).transpose(1, 2)
    numbers = torch.arange(batch * kv_heads + 1, dtype=torch.int32, device=query.device)
    used = reshaped((past_lengths + count).int()[:, None].expand(batch, kv_heads), [-1])
    keys, values = keys.view(-1, 1, size), values.view(-1, 1, size)
    rows = (numbers * count, count), (numbers * capacity, capacity)
    mixed = flash_attention(
        reshaped(by_head, [-1, group, size]), keys, values, *rows, used, scale, True, window
    )
    return flatten_heads(mixed.view(by_head.shape))


def flash_attention(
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
