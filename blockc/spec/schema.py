"""What a spec file may say. These classes are also the source of the JSON Schema."""

import re
from enum import StrEnum
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from blockc.spec.model import Activation, HeadKind, NormKind, Placement, Pooling, PositionKind

MOST_LAYERS = 1024
# Graphs count positions in fp32, which is exact up to here.
MOST_TOKENS = 2**24


def _spellings(kind: type[StrEnum], **aliases: str) -> BeforeValidator:
    """Accept any case and word separator, and the names that other libraries use."""

    def squash(text: str) -> str:
        return re.sub(r"[\s_-]", "", text).lower()

    known = {squash(member): member.value for member in kind} | aliases
    return BeforeValidator(lambda text: known.get(squash(text), text) if isinstance(text, str) else text)


def _switch(value: object) -> object:
    if isinstance(value, str):
        return {} if TypeAdapter(bool).validate_python(value) else None
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Count = Annotated[int, Field(ge=1, le=MOST_TOKENS)]
# Graphs hold these constants in fp32, so they must be normal numbers there.
Positive = Annotated[float, Field(ge=1e-37, le=1e37)]
Names = Annotated[
    list[str], Field(min_length=1), BeforeValidator(_listed, json_schema_input_type=str | list[str])
]
AnyNormKind = Annotated[NormKind, _spellings(NormKind, layernorm="layer", ln="layer", rmsnorm="rms")]
AnyPlacement = Annotated[
    Placement, _spellings(Placement, prenorm="pre", preln="pre", postnorm="post", postln="post")
]
AnyActivation = Annotated[
    Activation, _spellings(Activation, swish="silu", gelunew="gelu_tanh", gelupytorchtanh="gelu_tanh")
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class NormSection(Section):
    kind: AnyNormKind = NormKind.LAYER
    """LayerNorm or RMSNorm."""
    eps: Positive = 1e-5
    """Added to the variance, inside the square root."""
    bias: bool | None = None
    """Whether a LayerNorm has a bias; it does by default. An RMSNorm has none."""


OuterNorm = Annotated[
    NormSection | None, BeforeValidator(_switch, json_schema_input_type=bool | NormSection | None)
]


class BlockNormSection(NormSection):
    placement: AnyPlacement = Placement.PRE
    """`pre` is x + f(norm(x)); `post` is norm(x + f(x))."""


class AttentionChanges(Section):
    heads: Count | None = None
    """Query heads."""
    kv_heads: Count | None = None
    """Key and value heads, a divisor of `heads`. Default: `heads`."""
    head_size: Count | None = None
    """Default: width / heads."""
    scale: Positive | None = None
    """Multiplies the scores. Default: 1 / sqrt(head_size)."""
    causal: bool = False
    """Whether a token sees only itself and earlier tokens."""
    window: Count | None = None
    """Token i sees the keys j with |i - j| < window."""
    bias: bool = True
    """Whether the four projections have biases."""


class AttentionSection(AttentionChanges):
    heads: Count
    """Query heads."""


class FeedForwardSection(Section):
    activation: AnyActivation = Activation.GELU
    """The names that hold `glu` are gated: act(gate(x)) * up(x)."""
    ratio: Annotated[float, Field(gt=0, le=MOST_TOKENS)] | None = None
    """The hidden size is int(width * ratio). Default: 4."""
    hidden: Count | None = None
    """The hidden size, in place of `ratio`."""
    bias: bool = True
    """Whether the projections have biases."""


class BlockSection(Section):
    norm: BlockNormSection = BlockNormSection()
    attention: AttentionSection
    ffn: FeedForwardSection = FeedForwardSection()


class OverrideSection(Section):
    layers: Annotated[
        list[str],
        Field(min_length=1),
        BeforeValidator(_listed, json_schema_input_type=int | str | list[int | str]),
    ]
    """Indices from 0 and slices, as in Python: `[0, -1]`, `"1::2"`."""
    norm: BlockNormSection = BlockNormSection()
    attention: AttentionChanges = AttentionChanges()
    ffn: FeedForwardSection = FeedForwardSection()


class EmbeddingsSection(Section):
    vocab: Count
    """Rows of the token table."""
    token_types: Count | None = None
    """Rows of the token type table, if there is one."""
    scale: Positive = 1.0
    """Multiplies the token vectors, before anything is added."""
    norm: OuterNorm = None
    """A norm on the summed embeddings: `true` for one like `block.norm`, or the keys that differ."""


class PositionsSection(Section):
    kind: Annotated[PositionKind, _spellings(PositionKind)]
    """`learned` adds a row of a table to each token."""
    size: Count
    """Rows of the table."""


class HeadSection(Section):
    kind: Annotated[HeadKind, _spellings(HeadKind)]
    """`pooling` adds the output `sentence_embedding`."""
    pool: Annotated[Pooling, _spellings(Pooling, cls="first")] = Pooling.MEAN
    """The mean of a row's real tokens, or the first or last of them."""
    normalize: bool = False
    """Whether the result is scaled to length 1."""


class LimitsSection(Section):
    batch: Count = 32
    """Most rows in one call of the graph. `Engine.run` splits a larger batch."""
    sequence: Count | None = None
    """The longest input accepted. Default: `positions.size`, or else 2048."""


class SourceSection(Section):
    name: Names
    """The name in the checkpoint, or alternatives of which the first present is taken."""
    transpose: bool = False
    """Whether the checkpoint stores the matrix as [in, out]."""


AnySource = Annotated[
    SourceSection,
    BeforeValidator(
        lambda value: value if isinstance(value, dict) else {"name": value},
        json_schema_input_type=str | list[str] | SourceSection,
    ),
]


class LayoutSection(Section):
    base: str | None = None
    """A layout to start from: a shipped one's name, or a YAML file."""
    prefix: Names = []
    """Text that may stand before the checkpoint's names, such as `encoder.`."""
    map: dict[str, AnySource] = {}
    """For each of blockc's parameters, its name in the checkpoint. `{i}` is the layer's index."""
    ignore: Names = []
    """Checkpoint tensors to leave out; `*` matches anything."""
    model_type: str | None = None
    """If a `config.json` lies beside the weights, the `model_type` that it must state."""


class WeightsSection(Section):
    source: Annotated[str, Field(min_length=1)] | None = None
    """A file or folder relative to the spec, or a Hugging Face id. Default: seeded random weights."""
    revision: str | None = None
    """The commit, tag or branch of a Hugging Face model."""
    key: str | None = None
    """Where the state dict is nested in a training checkpoint, such as `model` or `ema.weights`."""
    layout: Annotated[
        LayoutSection | None,
        BeforeValidator(
            lambda value: {"base": value} if isinstance(value, str) else value,
            json_schema_input_type=str | LayoutSection | None,
        ),
    ] = None
    """`torch-encoder`, `bert`, a YAML file or an inline mapping. Default: the shipped one that fits."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """The seed of random weights. Default: 0."""


class SpecSection(Section):
    """A Transformer for blockc to compile."""

    model_config = ConfigDict(title="blockc spec")

    name: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    """Names the default output folder. Default: the file's stem."""
    width: Count
    """The size of the residual stream."""
    layers: Annotated[int, Field(ge=1, le=MOST_LAYERS)]
    """The number of blocks."""
    embeddings: EmbeddingsSection | None = None
    """Makes the input `input_ids` in place of `hidden_states`."""
    positions: PositionsSection | None = None
    """The positional encoding. Default: none."""
    block: BlockSection
    """What every layer is made of."""
    overrides: list[OverrideSection] = []
    """How some layers differ from `block`. Later entries win."""
    final_norm: OuterNorm = None
    """A norm after the last layer: `true` for one like `block.norm`, or the keys that differ."""
    head: HeadSection | None = None
    """What is computed from the last hidden state."""
    limits: LimitsSection = LimitsSection()
    """The largest input."""
    weights: WeightsSection = WeightsSection()
    """Where the parameters come from."""


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **SpecSection.model_json_schema()}
