"""Positional encodings. Angles are always float64: in any less, late positions lose their phase."""

import torch
from torch import Tensor

from blockc.spec.model import Pairs, RopeFrequencies


def _cosines_and_sines(
    waves: RopeFrequencies, like: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    positions = torch.arange(like.shape[-2]) if positions is None else positions[0]
    angles = torch.outer(positions.double(), torch.tensor(waves.frequencies, dtype=torch.float64))
    return (angles.cos() * waves.magnitude).to(like), (angles.sin() * waves.magnitude).to(like)


def _paired(waves: RopeFrequencies, first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], dim=-2 if waves.pairs is Pairs.HALVES else -1).flatten(-2)


def sinusoids(waves: RopeFrequencies, like: Tensor, positions: Tensor | None = None) -> Tensor:
    cos, sin = _cosines_and_sines(waves, like, positions)
    return _paired(waves, sin, cos)


def rotate(waves: RopeFrequencies, x: Tensor, positions: Tensor | None = None) -> Tensor:
    """On [..., sequence, head size]."""
    cos, sin = _cosines_and_sines(waves, x, positions)
    turned, rest = x[..., : waves.size], x[..., waves.size :]
    a, b = turned.chunk(2, dim=-1) if waves.pairs is Pairs.HALVES else (turned[..., ::2], turned[..., 1::2])
    return torch.cat([_paired(waves, a * cos - b * sin, b * cos + a * sin), rest], dim=-1)


def alibi(query: Tensor) -> Tensor:
    """[heads, sequence, sequence], as in arXiv 2108.12409."""
    _, heads, length, _ = query.shape
    whole = 2 ** (heads.bit_length() - 1)
    # Heads beyond a power of two take the slopes that lie between the others'.
    steps = torch.cat([torch.arange(1, whole + 1), torch.arange(heads - whole) + 0.5]).double()
    positions = torch.arange(length)
    return (-torch.exp2(-8 * steps / whole)[:, None, None] * (positions[:, None] - positions).abs()).to(query)
