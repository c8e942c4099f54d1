"""The tensors that a model takes and gives, and those of each entry that computes it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

BATCH = "batch"
SEQUENCE, MEMORY = "sequence", "memory"
"""The axes along which tokens lie. A model's outputs follow the sequence."""
READS = "reads"
"""The axis of the tokens whose results the caller reads."""

MASK, PAIR_MASK, GLOBAL_MASK = "attention_mask", "attn_mask", "global_attention_mask"
ADAPTER_IDS, EXPERT_IDS = "adapter_ids", "expert_ids"
PROMPT_LENGTHS = "prompt_lengths"
"""[batch]: the tokens at the start of each row that pooling skips."""

FORWARD, ENCODE, DECODE = "forward", "encode", "decode"
"""The entries. A model that generates has `decode`, after `encode` if it has an encoder."""
TOKENS, PAST_LENGTHS, MEMORY_LENGTHS = "token_ids", "past_lengths", "memory_lengths"
"""Inputs of `decode`."""
KEY_BLOCKS, KEYS_PER_BLOCK = "key_blocks", 256
"""An input of `decode` on a very long static cache. Its length is the blocks of keys that attention reads."""
READ = "read_tokens"
"""[reads]: the tokens for which an entry computes what follows its last attention."""
FIRST_READS, LAST_READS = "first_reads", "last_reads"
"""[batch], for a head that pools one token: where among the reads each row's first or last token is."""

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


def token_axis(axis: int | str) -> str:
    """The axis of the packed tokens of all rows."""
    return f"{axis}_tokens"


def layout_inputs(axis: int | str) -> dict[str, str]:
    """The inputs that a packed entry takes in place of a mask, each with its one axis."""
    return {
        f"{axis}.starts": BATCH,  # the index of the row's first token
        f"{axis}.counts": BATCH,  # the row's real tokens
        f"{axis}.owners": token_axis(axis),  # the token's row
        f"{axis}.positions": token_axis(axis),  # the token's position in its row
        f"{axis}.sources": token_axis(axis),  # the token's column in the padded batch
        f"{axis}.columns": str(axis),  # 0, 1, 2 and so on, at least as long as the longest row
    }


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
        """The shape, with -1 for an axis that varies."""
        return [axis if isinstance(axis, int) else -1 for axis in self.shape]

    def sized(self, batch: int, sequence: int) -> tuple[int, ...]:
        return sized(self.shape, {BATCH: batch, SEQUENCE: sequence})


class Entry(Record):
    """One graph of a bundle. The caches that it reads or updates in place are listed in `Decoding`."""

    graph: FileName
    plan: FileName
    """Where a backend that builds plans keeps this entry's."""
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]

    @property
    def packed_axes(self) -> list[str]:
        """The axes whose tokens the entry takes packed."""
        return [axis for axis in (MEMORY, SEQUENCE) if self.inputs.keys() & layout_inputs(axis)]

    def with_sequence(self, length: int) -> Self:
        """For a masked graph of images, none of whose inputs says how long its outputs are."""
        outputs = {
            name: spec.model_copy(
                update={"shape": tuple(length if axis == SEQUENCE else axis for axis in spec.shape)}
            )
            for name, spec in self.outputs.items()
        }
        return self.model_copy(update={"outputs": outputs})

    def output_shapes(self, inputs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        sizes = {
            str(axis): size
            for name, spec in self.inputs.items()
            for axis, size in zip(spec.shape, inputs[name].shape, strict=True)
        }
        return {name: sized(spec.shape, sizes) for name, spec in self.outputs.items()}


class Signature(Record):
    """The model as `Engine.run` offers it: padded batches in, and padded batches out."""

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
    """Applies when the caller marks no token as global."""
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
