"""The top level of a spec, and the sections that concern the whole model."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from blockc.spec.model import Initialisation
from blockc.spec.schema.block import BlockSection, OuterNorm
from blockc.spec.schema.fields import (
    MAX_LAYERS,
    Count,
    Section,
    spellings,
    switch,
)
from blockc.spec.schema.head import HeadSection
from blockc.spec.schema.sources import AnyLora, WeightsSection
from blockc.spec.schema.stack import (
    EmbeddingsSection,
    EncoderSection,
    OverrideSection,
    PatchesSection,
    PositionsSection,
)

Rate = Annotated[float, Field(ge=0, lt=1)]


class TemplateSection(Section):
    jinja: Annotated[str, Field(min_length=1)] | None = None
    """The template's text. Default: the tokenizer's chat template."""
    generation_prompt: bool = False
    """Whether it ends with the start of the assistant's answer."""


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
    template: Annotated[TemplateSection | None, switch(TemplateSection)] = None
    """Sends texts through a chat template, as sentence-transformers does: a prompt as the role `system`,
    a text as `user`, and a pair as `query` and `document`."""


class LimitsSection(Section):
    batch: Count = 32
    """Most rows in one call of the graph. `Engine.run` splits a larger batch."""
    sequence: Count | None = None
    """The longest input accepted. Default: `positions.size`, or else 2048."""
    memory: Count | None = None
    """The longest memory or encoder input. Default: the encoder's learned positions, or else `sequence`."""
    global_tokens: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The most global tokens in a row. Default: 64."""


class TrainingSection(Section):
    dropout: Rate = 0.0
    """On each branch's result, before it joins the residual stream."""
    ffn_dropout: Rate = 0.0
    """On the feed-forward's hidden values."""
    attention_dropout: Rate = 0.0
    """On the softmax weights."""
    stochastic_depth: Rate = 0.0
    """The chance that a row skips a branch of the last layer. It rises evenly with the depth."""
    init: Annotated[Initialisation, spellings(Initialisation, glorot="xavier", he="kaiming")] = (
        Initialisation.XAVIER
    )
    """How matrices start. Both kinds are uniform."""
    output_gain: Annotated[float, Field(ge=0, le=1e37)] = 1.0
    """Multiplies the first values of each branch's last projection."""


class ProofSection(Section):
    layers: Count
    """How many of the layers were compared."""
    tokens: Count
    """The longest row."""
    head: bool = False
    """Whether the head's logits were compared."""
    subject: str = "transformers"
    """What the spec was compared with."""
    digest: str
    """Of the keys that describe the model. If one of them changes, the proof no longer counts."""


class SpecSection(Section):
    """A Transformer for blockc to compile."""

    model_config = ConfigDict(title="blockc spec")

    name: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    """Names the default output folder. Default: the file's stem."""
    width: Count
    """The size of the residual stream."""
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)]
    """The number of blocks."""
    embeddings: EmbeddingsSection | None = None
    """Makes the input `input_ids` in place of `hidden_states`."""
    patches: PatchesSection | None = None
    """Makes the input `pixel_values` in place of `hidden_states`."""
    positions: PositionsSection | None = None
    """The positional encoding. Default: none."""
    block: BlockSection
    """What every layer is made of."""
    overrides: list[OverrideSection] = []
    """How some layers differ from `block`. Later entries win."""
    final_norm: OuterNorm = None
    """A norm after the last layer: `true` for one like `block.norm`, or the keys that differ."""
    encoder: EncoderSection | None = None
    """A stack of the same width, whose result is the memory for `block.cross_attention`."""
    head: HeadSection | None = None
    """What is computed from the last hidden state."""
    text: Annotated[TextSection | None, switch(TextSection)] = None
    """Puts the tokenizer and the chat template in the bundle: `true`, or the keys that differ."""
    limits: LimitsSection = LimitsSection()
    """The largest input."""
    weights: WeightsSection = WeightsSection()
    """Where the parameters come from."""
    lora: AnyLora = None
    """LoRA adapters (arXiv 2106.09685). A folder or Hugging Face id alone is merged."""
    training: TrainingSection = TrainingSection()
    """What `blockc.trainable` does. It leaves no trace in a compiled graph."""
    proof: ProofSection | None = None
    """Written by `blockc import`, once the spec has matched transformers or your own model."""


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **SpecSection.model_json_schema()}
