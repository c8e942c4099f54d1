"""Where a call's tensors lie in one block of memory, so that all its inputs cross in one copy."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from blockc.backends.runner import CHOSEN, DRAWS
from blockc.bundle.manifest import Decoding
from blockc.bundle.signature import Entry

ALIGNMENT = 256
"""In bytes: what TensorRT requires of every address, and the most that any runtime does."""


class Slot(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def within(self, block: np.ndarray) -> np.ndarray:
        return block[self.start : self.start + self.nbytes].view(self.dtype).reshape(self.shape)


class Staging:
    """The inputs come first, then the results that the host wants, and then what stays on the device."""

    def __init__(self, entry: Entry, inputs: Mapping[str, Any], wanted: Collection[str]) -> None:
        self.slots: dict[str, Slot] = {}
        self.size = 0
        self.uploaded = [name for name, x in inputs.items() if isinstance(x, np.ndarray)]
        for name in self.uploaded:
            self.add(name, inputs[name].shape, inputs[name].dtype)
        self.upload_bytes = self.size
        outputs = {name: (shape, "float32") for name, shape in entry.output_shapes(inputs).items()}
        outputs |= {CHOSEN: (inputs[DRAWS].shape[:1], "int64")} if DRAWS in inputs else {}
        self.downloaded = list(wanted)
        for name in wanted:
            self.add(name, *outputs.pop(name))
        self.host_bytes = self.size
        """The part of the block that has a twin in pinned memory."""
        for name, output in outputs.items():
            self.add(name, *output)
        for name in (name for name in inputs if name not in self.uploaded):
            self.add(name, inputs[name].shape, inputs[name].dtype)

    def add(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        slot = self.slots[name] = Slot(self.size, shape, np.dtype(dtype))
        self.size += -(-slot.nbytes // ALIGNMENT) * ALIGNMENT

    def views(self, host: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The uploaded and the downloaded tensors, in the host's block."""
        inputs = {name: self.slots[name].within(host) for name in self.uploaded}
        return inputs, {name: self.slots[name].within(host) for name in self.downloaded}


def step_outputs(entry: Entry, decoding: Decoding | None, inputs: Collection[str]) -> list[str]:
    """What a call of `decode` must bring back."""
    if decoding and DRAWS in inputs:
        return [CHOSEN, *(str(state.present) for state in decoding.states)]
    return list(entry.outputs)
