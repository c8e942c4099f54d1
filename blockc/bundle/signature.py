"""What a graph takes and gives."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

SEQUENCE, MEMORY = "sequence", "memory"
"""The axes along which tokens lie. Outputs follow the first."""
MASK, PAIR_MASK, GLOBAL_MASK = "attention_mask", "attn_mask", "global_attention_mask"
ADAPTER_IDS, EXPERT_IDS = "adapter_ids", "expert_ids"


def sized(shape: tuple[int | str, ...], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(axis if isinstance(axis, int) else sizes[axis] for axis in shape)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class TensorSpec(Record):
    dtype: Literal["float32", "int64"]
    shape: tuple[int | str, ...]
    below: int | None = None
    """For ids: real tokens hold values from 0 to one less than this."""

    @property
    def per_token(self) -> bool:
        return SEQUENCE in self.shape

    @property
    def dims(self) -> list[int]:
        """With -1 for an axis that varies."""
        return [axis if isinstance(axis, int) else -1 for axis in self.shape]

    def sized(self, batch: int, sequence: int) -> tuple[int, ...]:
        return sized(self.shape, {"batch": batch, SEQUENCE: sequence})


class Signature(Record):
    inputs: dict[str, TensorSpec]
    """The main input comes first."""
    outputs: dict[str, TensorSpec]
    max_batch: Annotated[int, Field(ge=1)]
    max_sequence: Annotated[int, Field(ge=1)]
    masks: dict[str, str] = {SEQUENCE: MASK}
    """For each axis that can hold padding, the input that marks it. An image's tokens have none."""
    max_memory: int | None = None
    max_global_tokens: int | None = None
    first_token_is_global: bool = False
    """If the caller marks none."""
    decoder_start: tuple[int, ...] = ()
    adapters: tuple[str, ...] = ()
    """Their ids count from 1, and 0 is the base model."""

    @cached_property
    def mains(self) -> dict[str, str]:
        """For each masked axis, the input that holds its tokens."""
        return {
            axis: next(name for name, spec in self.inputs.items() if spec.shape[1:2] == (axis,))
            for axis in self.masks
        }

    def limit(self, axis: int | str) -> int:
        return self.max_memory if axis == MEMORY and self.max_memory else self.max_sequence

    def mask(self, inputs: Mapping[str, Any], axis: str = SEQUENCE) -> np.ndarray:
        """[batch, axis], 1 at the real tokens."""
        if axis in self.masks:
            mask: np.ndarray = inputs[self.masks[axis]]
            return mask
        return np.ones((inputs["pixel_values"].shape[0], self.max_sequence), np.int64)
