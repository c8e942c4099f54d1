"""Positional encodings. Angles are always float64: with less precision, late positions lose their phase."""

import numpy as np
import torch
from torch import Tensor

from blockc.kinds import Pairs
from blockc.spec.buckets import bias_buckets, disentangled_rows
from blockc.spec.model import Attention, Disentangled, RopeFrequencies


def _cos_sin(rope: RopeFrequencies, like: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    positions = torch.arange(like.shape[-2]) if positions is None else positions[0]
    angles = torch.outer(positions.double(), torch.tensor(rope.frequencies, dtype=torch.float64))
    return (angles.cos() * rope.magnitude).to(like), (angles.sin() * rope.magnitude).to(like)


def _paired(rope: RopeFrequencies, first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], dim=-2 if rope.pairs is Pairs.HALVES else -1).flatten(-2)


def sinusoids(rope: RopeFrequencies, like: Tensor, positions: Tensor | None) -> Tensor:
    cos, sin = _cos_sin(rope, like, positions)
    return _paired(rope, sin, cos)


def rotate(rope: RopeFrequencies, x: Tensor, positions: Tensor | None) -> Tensor:
    """Apply RoPE to `x`, of shape [..., sequence, head size]."""
    cos, sin = _cos_sin(rope, x, positions)
    rotated, rest = x[..., : rope.size], x[..., rope.size :]
    a, b = rotated.chunk(2, dim=-1) if rope.pairs is Pairs.HALVES else (rotated[..., ::2], rotated[..., 1::2])
    return torch.cat([_paired(rope, a * cos - b * sin, b * cos + a * sin), rest], dim=-1)


def _behind(length: int) -> np.ndarray:
    """[queries, keys]: how far each key lies before each query."""
    return np.subtract.outer(np.arange(length), np.arange(length))


def relative_bias(spec: Attention, table: Tensor, length: int) -> Tensor:
    """[heads, sequence, sequence]"""
    assert spec.relative_bias
    buckets = torch.from_numpy(bias_buckets(spec.relative_bias, spec.causal, _behind(length)))
    return table[buckets.to(table.device)].permute(2, 0, 1)


def relative_rows(spec: Disentangled, scores: Tensor) -> Tensor:
    """For each score, the row of the table of relative positions."""
    rows = torch.from_numpy(disentangled_rows(spec, _behind(scores.shape[-1])))
    return rows.to(scores.device).expand_as(scores)


def alibi(query: Tensor) -> Tensor:
    """[heads, sequence, sequence], as in arXiv 2108.12409."""
    _, heads, length, _ = query.shape
    power = 2 ** (heads.bit_length() - 1)
    # Heads beyond a power of two take the slopes that lie between the others'.
    steps = torch.cat([torch.arange(1, power + 1), torch.arange(heads - power) + 0.5]).double()
    positions = torch.arange(length)
    return (-torch.exp2(-8 * steps / power)[:, None, None] * (positions[:, None] - positions).abs()).to(query)
