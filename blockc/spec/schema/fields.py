"""The kinds of value that sections are made of."""

import re
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from blockc.kinds import Nonlinearity, NormKind
from blockc.spec.model import Activation, Placement

MAX_LAYERS = 1024
# Graphs count positions in fp32, which is exact up to here.
MAX_TOKENS = 2**24


def spellings(kind: type[StrEnum], **aliases: str) -> BeforeValidator:
    """Accept any case and word separator, and the names that other libraries use."""

    def squash(text: str) -> str:
        return re.sub(r"[\s_-]", "", text).lower()

    known = {squash(member): member.value for member in kind} | aliases
    return BeforeValidator(lambda text: known.get(squash(text), text) if isinstance(text, str) else text)


def shorthand(expand: Callable[[str], object], input_type: Any) -> BeforeValidator:
    """Accept a scalar, which `expand` turns into the full form. `input_type` is for the JSON Schema."""
    return BeforeValidator(lambda value: expand(value) if isinstance(value, str) else value, input_type)


def switch(section: Any) -> BeforeValidator:
    """Accept `true` for the section with its defaults, and `false` for no section."""
    return shorthand(lambda on: {} if TypeAdapter(bool).validate_python(on) else None, bool | section | None)


def one_or_more(item: Any) -> BeforeValidator:
    return shorthand(lambda text: [text], item | list[item])


Count = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
# Graphs hold these constants in fp32, so they must be normal numbers there.
Positive = Annotated[float, Field(ge=1e-37, le=1e37)]
Names = Annotated[list[str], Field(min_length=1), one_or_more(str)]
AnyNormKind = Annotated[NormKind, spellings(NormKind, layernorm="layer", ln="layer", rmsnorm="rms")]
AnyPlacement = Annotated[
    Placement, spellings(Placement, prenorm="pre", preln="pre", postnorm="post", postln="post")
]
ACTIVATIONS = {"swish": "silu", "gelunew": "gelu_tanh", "gelupytorchtanh": "gelu_tanh"}
AnyActivation = Annotated[Activation, spellings(Activation, **ACTIVATIONS)]
AnyNonlinearity = Annotated[Nonlinearity, spellings(Nonlinearity, **ACTIVATIONS)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Index = Annotated[int, Field(ge=0, le=MAX_TOKENS)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )
