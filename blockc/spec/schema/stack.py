"""What a stack of layers has around its blocks."""

from typing import Annotated

from pydantic import Field

from blockc.kinds import Pairs
from blockc.spec.model import Positioned, PositionKind, Resize, ScalingKind
from blockc.spec.schema.block import (
    AttentionChanges,
    BlockNormSection,
    BlockSection,
    Convolution,
    CrossAttention,
    FeedForwardSection,
    OuterNorm,
)
from blockc.spec.schema.fields import MAX_LAYERS, Count, Index, Positive, Section, one_or_more, spellings


class ScalingSection(Section):
    kind: Annotated[ScalingKind, spellings(ScalingKind)]
    """`dynamic` and `longrope` are accepted within the original context only."""
    factor: Positive | None = None
    """How many times longer the context became."""
    original: Count | None = None
    """The context length before scaling."""
    slow: Positive | None = None
    """Pairs that turn fewer times over the original context are scaled fully. Default: 1."""
    fast: Positive | None = None
    """Pairs that turn more often are left alone. Default: 4 for `llama3`, 32 for `yarn`."""
    truncate: bool | None = None
    """Whether YaRN rounds those two bounds to whole pairs. It does by default."""
    short: list[Positive] | None = None
    """LongRoPE's divisor for each pair, within the original context."""
    magnitude: Positive | None = None
    """Multiplies the rotated channels. Default: what YaRN or LongRoPE derives from `factor`."""


class RotaryChanges(Section):
    base: Annotated[float, Field(gt=1, le=1e37)] = 10000.0
    """Pair i of n has the frequency base ** (-i / n)."""
    pairs: Annotated[Pairs, spellings(Pairs, halfsplit="halves")] | None = None
    """Default: `halves` for rotary positions, `interleaved` for sinusoidal ones."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The first int(head_size * fraction) channels of a head are rotated."""
    scaling: ScalingSection | None = None
    """How rotary frequencies were changed for a longer context."""


class PositionsSection(RotaryChanges):
    kind: Annotated[PositionKind, spellings(PositionKind, rope="rotary")]
    """`learned` and `sinusoidal` are added to the embeddings. `rotary` and `alibi` act in attention."""
    size: Count | None = None
    """Rows of the learned table."""
    offset: Index = 0
    """The learned table's row for a sequence's first token."""
    resize: Annotated[Resize, spellings(Resize)] | None = None
    """How a table for a square grid of patches is fitted to `patches.image`. Default: it must fit already."""


class OverrideSection(Section):
    layers: Annotated[list[str], Field(min_length=1), one_or_more(int | str)]
    """Indices from 0 and slices, as in Python: `[0, -1]`, `"1::2"`."""
    norm: BlockNormSection = BlockNormSection()
    attention: AttentionChanges = AttentionChanges()
    cross_attention: CrossAttention = None
    positions: RotaryChanges = RotaryChanges()
    ffn: FeedForwardSection = FeedForwardSection()
    layer_scale: bool | None = None
    convolution: Convolution = None


class EmbeddingsSection(Section):
    vocab: Count
    """Rows of the token table."""
    width: Count | None = None
    """Of the tables and their norm. A projection then leads to the stack's width. Default: that width."""
    token_types: Count | None = None
    """Rows of the token type table, if there is one."""
    scale: Positive = 1.0
    """Multiplies the token vectors, before anything is added."""
    norm: OuterNorm = None
    """A norm on the summed embeddings: `true` for one like `block.norm`, or the keys that differ."""
    start: Annotated[list[Index], one_or_more(Index)] = []
    """With an `encoder`: the ids that the decoder's input begins with."""


class PatchesSection(Section):
    size: Count
    """The side of a square patch, in pixels."""
    image: Annotated[list[Count], Field(min_length=1, max_length=2), one_or_more(Count)]
    """The image's side, or its height and width."""
    channels: Count = 3
    """Of the image."""
    class_token: bool = True
    """Whether a learned token goes before the patches."""
    registers: Annotated[int, Field(ge=0, le=4096)] = 0
    """Further learned tokens, between the class token and the patches (arXiv 2309.16588)."""
    positioned: Annotated[Positioned, spellings(Positioned)] = Positioned.CLASS
    """Which tokens get an added position: only the `patches`, the `class` token too, or `all`."""
    bias: bool = True
    """Whether the patches' projection has a bias."""
    norm: OuterNorm = None
    """A norm before the first layer: `true` for one like `block.norm`, or the keys that differ."""


class EncoderSection(Section):
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)]
    """The number of blocks."""
    embeddings: EmbeddingsSection | None = None
    """Makes the input `input_ids` in place of `hidden_states`."""
    tied: bool = False
    """Whether it shares the decoder's token table."""
    positions: PositionsSection | None = None
    """The positional encoding. Default: none."""
    block: BlockSection
    """What every layer is made of."""
    overrides: list[OverrideSection] = []
    """How some layers differ from `block`. Later entries win."""
    final_norm: OuterNorm = None
    """A norm after the last layer: `true` for one like `block.norm`, or the keys that differ."""
