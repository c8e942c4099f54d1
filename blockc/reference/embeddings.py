"""From token ids, pixels or vectors to what the first layer reads."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockc.reference.parts import Context, Table, make_norm
from blockc.reference.positions import sinusoids
from blockc.spec.model import LearnedPositions, Patches, Resize, RopeFrequencies, Spec


class Embeddings(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        tokens, patches, width = spec.embeddings, spec.patches, spec.embedding_width
        self.spec = spec
        self.scale = tokens.scale if tokens else 1.0
        self.token = Table(tokens.vocab, width) if tokens else None
        self.token_type = Table(tokens.token_types, width) if tokens and tokens.token_types else None
        if patches:
            self.patch = nn.Conv2d(patches.channels, width, patches.size, patches.size, bias=patches.bias)
            self.class_token = Table(1, width) if patches.class_token else None
            self.registers = Table(patches.registers, width) if patches.registers else None
        if isinstance(spec.positions, LearnedPositions):
            self.position = Table(spec.positions.size, width)
        self.norm = make_norm(spec.embedding_norm, width)
        self.projection = nn.Linear(width, spec.width) if width != spec.width else nn.Identity()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.spec.patches:
            return self.norm(self.image_tokens(self.spec.patches, x, context))
        if self.token:
            x = self.token(x) * self.scale
        if self.token_type:
            types = context.token_type_ids
            x = x + (self.token_type.weight[0] if types is None else self.token_type(types))
        return self.projection(self.norm(self.with_positions(x, context)))

    def image_tokens(self, spec: Patches, pixels: Tensor, context: Context) -> Tensor:
        tables = (self.class_token, self.registers)
        learned = [table.weight.expand(len(pixels), -1, -1) for table in tables if table]
        x = torch.cat([*learned, self.patch(pixels).flatten(2).mT], dim=1)
        first = spec.leading_with_positions
        placed = self.with_positions(torch.cat([x[:, :first], x[:, spec.leading :]], dim=1), context)
        return torch.cat([placed[:, :first], x[:, first : spec.leading], placed[:, first:]], dim=1)

    def with_positions(self, x: Tensor, context: Context) -> Tensor:
        encoding = self.spec.positions
        if isinstance(encoding, RopeFrequencies):
            return x + sinusoids(encoding, x, context.position_ids)
        if not encoding:
            return x
        table = self.position.weight[encoding.offset :]
        if encoding.resize and self.spec.patches:
            table = resized(table, self.spec.patches, encoding.resize)
        return x + table[slice(x.shape[1]) if context.position_ids is None else context.position_ids]


def resized(table: Tensor, patches: Patches, how: Resize) -> Tensor:
    """The rows for a square grid of patches are interpolated like a picture."""
    first = patches.leading_with_positions
    side = math.isqrt(len(table) - first)
    picture = table[first:].T.reshape(1, -1, side, side)
    is_smooth = how is Resize.BICUBIC_ANTIALIASED
    picture = functional.interpolate(picture, patches.grid, mode="bicubic", antialias=is_smooth)
    return torch.cat([table[:first], picture[0].flatten(1).T])
