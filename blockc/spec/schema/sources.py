"""Where parameters come from: checkpoints, their layouts and families, and LoRA adapters."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from blockc.spec.model import HeadKind, LoraMode
from blockc.spec.schema.fields import Count, Names, Section, Seed, shorthand, spellings


class SourceSection(Section):
    name: Names
    """The name in the checkpoint, or alternatives of which the first present is taken."""
    transpose: bool = False
    """Whether the checkpoint stores the matrix as [in, out]."""
    by_head: bool = False
    """Whether stacked attention projections take turns, one key-value head after another."""
    plus: float = 0.0
    """Added to the stored values."""
    absent: float | None = None
    """The value of every element if the checkpoint has no such tensor. Default: that is an error."""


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
    """For each of blockc's parameters, its name in the checkpoint. `{i}` is the layer, `{e}` the expert."""
    heads: dict[HeadKind, dict[str, AnySource]] = {}
    """Further lines of `map`, which apply only to a spec with that `head.kind`."""
    ignore: Names = []
    """Checkpoint tensors to leave out; `*` matches anything."""
    model_type: Names | None = None
    """If a `config.json` lies beside the weights, the `model_type` that it must state."""


class ContainerSection(Section):
    """Where a family's model is, in a checkpoint of another `model_type`."""

    config: str | None = None
    inherits: Names = []
    prefix: str = ""
    head: HeadKind | None = None


class FamilySection(Section):
    """A family file. Its expressions are evaluated at import, and the result is held against the rest."""

    model_type: Names
    extends: str | None = None
    found_in: dict[str, ContainerSection] = {}
    classes: dict[HeadKind | Literal["none"], str] = {}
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
        LayoutSection | None, shorthand(lambda name: {"base": name}, str | LayoutSection | None)
    ] = None
    """`torch-encoder`, a family such as `llama`, a YAML file or an inline mapping."""
    modules: Names = []
    """Folders in `source` with checkpoints of their own, such as `2_Dense`. Their names get that prefix."""
    seed: Seed | None = None
    """The seed of random weights. Default: 0."""


class LoraAdapterSection(Section):
    source: Annotated[str, Field(min_length=1)] | None = None
    """A folder or Hugging Face id that peft saved. Default: a random adapter, for random weights."""
    revision: str | None = None
    """The commit, tag or branch of a Hugging Face model."""
    rank: Count | None = None
    """Of a random adapter. Default: 8."""
    targets: Names | None = None
    """The projections that a random adapter changes, by how their names end. Default: query and value."""


AnyLoraAdapter = Annotated[
    LoraAdapterSection, shorthand(lambda source: {"source": source}, str | LoraAdapterSection)
]


class LoraSection(Section):
    mode: Annotated[LoraMode, spellings(LoraMode)] = LoraMode.MERGED
    """`merged` adds one adapter to the weights. `switchable` keeps each apart, for a call to pick."""
    adapters: Annotated[dict[str, AnyLoraAdapter], Field(min_length=1, max_length=256)]
    """By the names that calls use."""


AnyLora = Annotated[
    LoraSection | None, shorthand(lambda source: {"adapters": {"adapter": source}}, str | LoraSection | None)
]
