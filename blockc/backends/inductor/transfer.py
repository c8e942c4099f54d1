"""Moves a call's arrays to the device in one copy, and its results back, through pinned memory."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from blockc.backends.runner import Tensors

_ALIGNMENT = 64


class Upload:
    """It can be used again for arrays of the same shapes, and its tensors then keep their addresses."""

    def __init__(self, arrays: Tensors, device: torch.device) -> None:
        *starts, size = accumulate(
            (-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in arrays.values()), initial=0
        )
        self._host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self._device = torch.empty_like(self._host, device=device) if device.type == "cuda" else self._host
        self._arrays: dict[str, np.ndarray] = {}
        self.tensors: dict[str, Tensor] = {}
        for (name, x), start in zip(arrays.items(), starts, strict=True):
            own = slice(start, start + x.nbytes)
            dtype = getattr(torch, x.dtype.name)
            self._arrays[name] = self._host[own].view(dtype).view(x.shape).numpy()
            self.tensors[name] = self._device[own].view(dtype).view(x.shape)

    def send(self, arrays: Tensors) -> None:
        for name, x in arrays.items():
            self._arrays[name][...] = x
        self._device.copy_(self._host, non_blocking=True)


def download(tensors: Mapping[str, Tensor], stream: torch.cuda.Stream | None) -> dict[str, np.ndarray]:
    """It waits for the device."""
    if stream is not None:
        tensors = {
            name: torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(
                x, non_blocking=True
            )
            for name, x in tensors.items()
        }
        stream.synchronize()
    return {name: x.numpy() for name, x in tensors.items()}
