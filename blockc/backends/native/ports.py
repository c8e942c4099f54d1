"""The arrays that a call brings and takes away. No kernel checks a shape, so all are checked here."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from blockc.backends.native.kernels import keys
from blockc.backends.native.kernels.base import Buffer, Size
from blockc.backends.runner import Tensors
from blockc.bundle.signature import sized
from blockc.errors import InputError


class Port(NamedTuple):
    """An input or an output, whose address each call gives."""

    buffer: Buffer
    shape: tuple[int | str, ...]


class CachePort(NamedTuple):
    buffer: Buffer
    capacity: Size
    kv_heads: int
    heads: keys.Heads
    is_key: bool

    def shape(self, rows: int, length: int) -> tuple[int, ...]:
        """In bytes. Only the first two axes say where something lies."""
        heads = self.heads
        words = heads.key_words(heads.lanes) if self.is_key else heads.value_words(heads.lanes)
        return rows, self.kv_heads, heads.capacity_for(length), words * self.buffer.type.size // heads.lanes


def checked_inputs(ports: dict[str, Port], inputs: Tensors) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The inputs as the kernels read them, and the size of each axis."""
    arrays = {
        name: np.ascontiguousarray(inputs[name], port.buffer.type.numpy) for name, port in ports.items()
    }
    sizes: dict[str, int] = {}
    for name, port in ports.items():
        shape = arrays[name].shape
        axes = zip(port.shape, shape, strict=False)
        wanted = tuple(axis if isinstance(axis, int) else sizes.setdefault(axis, size) for axis, size in axes)
        if shape != wanted or len(shape) != len(port.shape):
            raise misuse(f"`{name}` has the shape {list(shape)}, which is not {list(port.shape)}")
    return arrays, sizes


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return np.empty(shape, dtype)


def allocate(ports: dict[str, Port], sizes: dict[str, int]) -> dict[str, np.ndarray]:
    return {name: empty(sized(port.shape, sizes), port.buffer.type.numpy) for name, port in ports.items()}


def misuse(cause: str) -> InputError:
    return InputError(cause, "call the engine through `Engine`")
