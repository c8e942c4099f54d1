"""Where an engine runs on a GPU, its reference runs there too, and can then afford far longer rows."""

from typing import NamedTuple

import torch

from blockc.devices import CPU, CUDA
from blockc.spec import Spec, parameter_count

# A stage is held in float64, and for a moment in fp32 too. As much again is left for its activations.
_BYTES_PER_PARAMETER = 2 * (8 + 4)


class ReferenceDevice(NamedTuple):
    name: str = CPU
    spare_bytes: int = 0
    """What a GPU has for activations."""


def reference_device(spec: Spec, engine_is_on_gpu: bool) -> ReferenceDevice:
    """The GPU, if PyTorch can use it and it has room for the largest stage."""
    if not (engine_is_on_gpu and torch.cuda.is_available()):
        return ReferenceDevice()
    parts = ["embeddings.", "head.", *(f"layers.{index}." for index in range(len(spec.layers)))]
    largest = max(parameter_count(spec, under=part) for part in parts)
    free, _ = torch.cuda.mem_get_info()
    needed = _BYTES_PER_PARAMETER * largest
    return ReferenceDevice(CUDA, free - needed // 2) if needed < free else ReferenceDevice()
