"""The format of an `inductor` plan: which packages to call, in order, and on what."""

from pydantic import BaseModel


class StoredWeight(BaseModel):
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """In the graph's data file."""


class Call(BaseModel):
    package: str
    step_package: str | None = None
    """The same, compiled for one token in each row."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Plan(BaseModel):
    inputs: dict[str, str]
    """The dtype of each input."""
    weights: dict[str, StoredWeight]
    calls: tuple[Call, ...]
    outputs: tuple[str, ...]
    waits_for_the_device: bool
    """If so, no CUDA graph can hold a call."""
