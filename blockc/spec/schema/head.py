"""What is computed from the last hidden state."""

from typing import Annotated

from pydantic import Field, PlainValidator, TypeAdapter

from blockc.spec.model import HeadKind, Pool, Score
from blockc.spec.schema.block import OuterNorm
from blockc.spec.schema.fields import (
    AnyNonlinearity,
    Count,
    Index,
    Names,
    Positive,
    Section,
    one_or_more,
    spellings,
)

_MAX_DENSE_LAYERS = 16


def _labels(value: object) -> object:
    return TypeAdapter(Names if isinstance(value, list) else Count).validate_python(value)


class DenseSection(Section):
    size: Count | None = None
    """Its outputs. Default: as many as its inputs."""
    activation: AnyNonlinearity | None = None
    """Follows the product. Default: none."""
    bias: bool = True
    """Whether the product has a bias."""
    residual: bool = False
    """Whether its input is added after the activation, through a second product if the sizes differ."""
    norm: OuterNorm = None
    """A norm on its result: `true` for one like `block.norm`, or the keys that differ."""


_Chain = Annotated[list[DenseSection], Field(max_length=_MAX_DENSE_LAYERS)]
_Dense = DenseSection | _Chain | None


def _one_or_a_chain(value: object) -> object:
    """A plain union would report each fault once for each of its members."""
    return TypeAdapter(_Chain if isinstance(value, list) else DenseSection | None).validate_python(value)


class HeadSection(Section):
    kind: Annotated[HeadKind, spellings(HeadKind)]
    """`pooling` and `splade` add the output `sentence_embedding`, and every other kind `logits`."""
    pool: Annotated[Pool, spellings(Pool, cls="first")] = Pool.MEAN
    """The `mean` or `max` of a row's real tokens, or the `first` or `last` of them.
    `patch_mean` leaves out an image's class token and registers.
    `end_token` and `highest_id` take the first token that has that id, as CLIP does."""
    end_token: Index | None = None
    """The id for `pool: end_token`. A row without it gives its first token."""
    include_prompt: bool = True
    """With `false`, pooling skips as many tokens of each row as the input `prompt_lengths` says."""
    input_norm: OuterNorm = None
    """A norm after any pooling: `true` for one like `block.norm`, or the keys that differ."""
    scale: Positive = 1.0
    """Multiplies what the head's first product reads."""
    dense: Annotated[_Dense, PlainValidator(_one_or_a_chain, json_schema_input_type=_Dense)] = None
    """A layer after any pooling, or a list of them."""
    normalize: bool = False
    """Whether the sentence embedding is scaled to length 1."""
    dimensions: Count | None = None
    """Keeps only the first channels of the sentence embedding, after any normalising."""
    labels: Annotated[
        int | list[str] | None, PlainValidator(_labels, json_schema_input_type=Count | list[str])
    ] = None
    """A classifier's labels: their number, or their names."""
    bias: bool | None = None
    """Whether the logits have a bias. By default a classifier's do, and a language model's do not."""
    score: Annotated[Score, spellings(Score)] = Score.IDENTITY
    """What `Engine.score` applies to the logits."""
    tied: bool = False
    """Whether the token table is also the output matrix."""
    softcap: Positive | None = None
    """The logits become softcap * tanh(logits / softcap)."""
    stop: Annotated[list[Index], one_or_more(Index)] = []
    """The token ids that end generation."""
    yes_token: Index | None = None
    """For `yes_no`: the id whose logit, after the row's last token, is the score."""
    no_token: Index | None = None
    """For `yes_no`: the id whose logit is subtracted from it."""
