"""CUDA's attention operators, on the CPU. Written from PyTorch's source, they test blockc's arguments."""

from collections import deque
from contextlib import contextmanager

import pytest
import torch

from blockc.backends.inductor.aot import kernels

splits_keys = deque(maxlen=1000)
"""For the latest calls of flash attention, whether PyTorch would split each row's keys across the GPU."""


def _plain(query, key, value, offsets, scale):
    return (query.float() @ key.float().mT * scale + offsets).softmax(-1) @ value.float()


def _flash(query, key, value, rows, key_rows, most, most_keys, dropout, causal, debug, **options):
    assert rows.dtype == key_rows.dtype == torch.int32
    assert (rows[-1], key_rows[-1]) == (len(query), len(key))
    assert rows.diff().max() <= most
    used, mixed = options.get("seqused_k", key_rows.diff()), torch.full_like(query, torch.nan)
    assert used.max() <= most_keys
    has_window = "window_size_left" in options or "window_size_right" in options
    splits_keys.append(most == 1 and query.shape[1] > key.shape[1] and not has_window)
    behind = options.get("window_size_left", most_keys)
    ahead = 0 if causal else options.get("window_size_right", most_keys)
    for start, end, first, count in zip(rows[:-1], rows[1:], key_rows[:-1], used, strict=True):
        distances = torch.arange(count - (end - start), count)[:, None] - torch.arange(count)
        offsets = torch.where((distances <= behind) & (-distances <= ahead), 0, -torch.inf)
        group = query.shape[1] // key.shape[1]
        keys, values = (
            x[first : first + count].repeat_interleave(group, 1).transpose(0, 1) for x in (key, value)
        )
        mixed[start:end] = _plain(
            query[start:end].transpose(0, 1), keys, values, offsets, options["scale"]
        ).transpose(0, 1)
    return mixed, *[torch.empty(0)] * 4


def _efficient(query, key, value, offsets, keep_sums, dropout=0.0, causal=False, *, scale):
    assert query.shape[-1] % 8 == 0
    assert query.shape[1] == key.shape[1]
    if offsets is None:
        offsets = torch.full((query.shape[2], key.shape[2]), -torch.inf if causal else 0.0).triu(1)
    else:
        assert offsets.shape == (*query.shape[:3], key.shape[2])
        assert not any(stride % 8 for stride in offsets.stride()[:3])
    return _plain(query, key, value, offsets, scale).to(query.dtype), *[torch.empty(0)] * 3


@contextmanager
def cuda_operators():
    with torch.library._scoped_library("aten", "IMPL") as library, pytest.MonkeyPatch.context() as patch:
        library.impl("_flash_attention_forward", _flash, "CPU")
        library.impl("_scaled_dot_product_efficient_attention", _efficient, "CPU")
        patch.setattr(kernels, "_attention_on_cpu", kernels._efficient_attention)
        yield
