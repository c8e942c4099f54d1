"""What a spec file may say. These classes are also the source of the JSON Schema."""

import re
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter

from blockc.spec.model import (
    Activation,
    HeadKind,
    Nonlinearity,
    NormKind,
    Pairs,
    Placement,
    Pooling,
    PositionKind,
    ScalingKind,
    Score,
)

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


def _bias(value: object) -> object:
    return "qkv" if str(value).lower() == "qkv" else TypeAdapter(bool).validate_python(value)


def _labels(value: object) -> object:
    return TypeAdapter(Names if isinstance(value, list) else Count).validate_python(value)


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
_ACTIVATIONS = {"swish": "silu", "gelunew": "gelu_tanh", "gelupytorchtanh": "gelu_tanh"}
AnyActivation = Annotated[Activation, _spellings(Activation, **_ACTIVATIONS)]
Index = Annotated[int, Field(ge=0, le=MOST_TOKENS)]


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
    """`pre` is x + f(norm(x)), `post` norm(x + f(x)), and `sandwich` x + norm(f(norm(x))).
    `parallel` is x + attention(norm(x)) + ffn(norm(x)); `parallel_shared` has one norm for both."""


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
    bias: Annotated[
        bool | Literal["qkv"], PlainValidator(_bias, json_schema_input_type=bool | Literal["qkv"])
    ] = True
    """Whether the four projections have biases. `qkv` leaves out that of the output."""
    input_norm: bool = True
    """`false` leaves out the norm before attention."""
    qk_norm: bool = False
    """Whether each query and key head gets a norm like `block.norm`, before it is rotated."""
    softcap: Positive | None = None
    """The scaled scores become softcap * tanh(scores / softcap)."""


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


class ScalingSection(Section):
    kind: Annotated[ScalingKind, _spellings(ScalingKind)]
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
    pairs: Annotated[Pairs, _spellings(Pairs, halfsplit="halves")] | None = None
    """Default: `halves` for rotary positions, `interleaved` for sinusoidal ones."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The first int(head_size * fraction) channels of a head are rotated."""
    scaling: ScalingSection | None = None
    """How rotary frequencies were changed for a longer context."""


class PositionsSection(RotaryChanges):
    kind: Annotated[PositionKind, _spellings(PositionKind, rope="rotary")]
    """`learned` and `sinusoidal` are added to the embeddings. `rotary` and `alibi` act in attention."""
    size: Count | None = None
    """Rows of the learned table."""
    offset: Index = 0
    """The learned table's row for a sequence's first token."""


class OverrideSection(Section):
    layers: Annotated[
        list[str],
        Field(min_length=1),
        BeforeValidator(_listed, json_schema_input_type=int | str | list[int | str]),
    ]
    """Indices from 0 and slices, as in Python: `[0, -1]`, `"1::2"`."""
    norm: BlockNormSection = BlockNormSection()
    attention: AttentionChanges = AttentionChanges()
    positions: RotaryChanges = RotaryChanges()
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


class DenseSection(Section):
    activation: Annotated[Nonlinearity, _spellings(Nonlinearity, **_ACTIVATIONS)]
    """Follows the product."""
    bias: bool = True
    """Whether the product has a bias."""
    norm: OuterNorm = None
    """A norm after the activation: `true` for one like `block.norm`, or the keys that differ."""


class HeadSection(Section):
    kind: Annotated[HeadKind, _spellings(HeadKind)]
    """`pooling` adds the output `sentence_embedding`, and every other kind `logits`."""
    pool: Annotated[Pooling, _spellings(Pooling, cls="first")] = Pooling.MEAN
    """The mean of a row's real tokens, or the first or last of them."""
    dense: DenseSection | None = None
    """A square layer after any pooling."""
    normalize: bool = False
    """Whether the sentence embedding is scaled to length 1."""
    labels: Annotated[
        int | list[str] | None, PlainValidator(_labels, json_schema_input_type=Count | list[str])
    ] = None
    """A classifier's labels: their number, or their names."""
    bias: bool | None = None
    """Whether the logits have a bias. By default a classifier's do, and a language model's do not."""
    score: Annotated[Score, _spellings(Score)] = Score.IDENTITY
    """What `Engine.score` applies to the logits."""
    tied: bool = False
    """Whether the token table is also the output matrix."""
    softcap: Positive | None = None
    """The logits become softcap * tanh(logits / softcap)."""
    stop: Annotated[list[Index], BeforeValidator(_listed, json_schema_input_type=Index | list[Index])] = []
    """The token ids that end generation."""


class TextSection(Section):
    source: Annotated[str, Field(min_length=1)] | None = None
    """The folder or Hugging Face id that holds the tokenizer. Default: that of the weights."""
    revision: str | None = None
    """The commit, tag or branch of `text.source`."""
    truncate: Count | None = None
    """Longer texts are cut to this many tokens. Default: a text beyond `limits.sequence` is refused."""
    lowercase: bool = False
    """Whether text is lowercased before the tokenizer sees it."""
    prompts: dict[str, str] = {}
    """Named prefixes, such as `query`, for `Engine.embed` and `Engine.score`."""
    default_prompt: str | None = None
    """The name of the prompt that applies if the caller names none."""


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
    by_head: bool = False
    """Whether stacked attention projections take turns, one key-value head after another."""
    plus: float = 0.0
    """Added to the stored values."""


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
    model_type: Names | None = None
    """If a `config.json` lies beside the weights, the `model_type` that it must state."""


class FamilySection(Section):
    """A family file. Its expressions are evaluated at import, and the result is held against the rest."""

    model_type: Names
    extends: str | None = None
    config: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    require: dict[str, list[Any]] = {}
    harmless: Names = []
    let: dict[str, Any] = {}
    spec: dict[str, Any] = {}
    heads: dict[HeadKind, dict[str, Any] | None] = {}
    layout: LayoutSection | None = None
    examples: list[dict[str, Any]] = []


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
    """`torch-encoder`, a family such as `llama`, a YAML file or an inline mapping."""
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
    text: Annotated[
        TextSection | None, BeforeValidator(_switch, json_schema_input_type=bool | TextSection | None)
    ] = None
    """Puts the tokenizer and the chat template in the bundle: `true`, or the keys that differ."""
    limits: LimitsSection = LimitsSection()
    """The largest input."""
    weights: WeightsSection = WeightsSection()
    """Where the parameters come from."""


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **SpecSection.model_json_schema()}
