"""Moves a call's arrays to the GPU in one copy, and its results back, through pinned memory."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockc.backends.cuda.staging import Slot, Staging
from blockc.backends.runner import Tensors


class Blocks(NamedTuple):
    """Bytes for a `Staging`: pinned ones on the host, and those on the device that its inputs go to."""

    host: Tensor
    device: Tensor

    @staticmethod
    def allocate(host_bytes: int, device_bytes: int, device: torch.device) -> "Blocks":
        host = torch.empty(host_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return Blocks(host, torch.empty(device_bytes, dtype=torch.uint8, device=device))


class Transfer:
    """It can be used again for arrays of the same shapes, and its tensors then keep their addresses."""

    def __init__(self, staging: Staging, blocks: Blocks) -> None:
        self._arrays, self.results = staging.views(blocks.host.numpy())
        self.inputs = {name: _within(blocks.device, staging.slots[name]) for name in self._arrays}
        self._outputs = {name: _within(blocks.host, staging.slots[name]) for name in self.results}
        self._uploaded = Blocks(*(block[: staging.upload_bytes] for block in blocks))

    def write(self, arrays: Tensors) -> None:
        for name, x in arrays.items():
            self._arrays[name][...] = x

    def upload(self) -> None:
        self._uploaded.device.copy_(self._uploaded.host, non_blocking=True)

    def download(self, values: Mapping[str, Tensor]) -> None:
        """`results` holds them once the stream has been waited for."""
        for name, x in self._outputs.items():
            x.copy_(values[name], non_blocking=True)

    def copy_of_results(self) -> dict[str, np.ndarray]:
        return {name: x.copy() for name, x in self.results.items()}


def _within(block: Tensor, slot: Slot) -> Tensor:
    own = block[slot.start : slot.start + slot.nbytes]
    return own.view(getattr(torch, slot.dtype.name)).view(slot.shape)
