"""Aligned memory on huge pages. With small ones, reading the weights would miss the TLB every 4 KB."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

_HUGE_PAGE = 2**21
_ALIGNMENT = 64


class Arena:
    """Hands out zeroed arrays, one behind the other. Memory is freed when no array of its block is left."""

    def __init__(self, block_bytes: int = 0, huge_pages: bool = True) -> None:
        self._huge_pages = huge_pages
        self._block_bytes = block_bytes
        self._free = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = _block(max(size, self._block_bytes), self._huge_pages)
        taken: np.ndarray = self._free[:size].view(dtype).reshape(shape)
        self._free = self._free[size + -size % _ALIGNMENT :]
        return taken

    def copy(self, array: np.ndarray) -> np.ndarray:
        own = self.take(array.shape, array.dtype)
        own[...] = array
        return own


def _block(size: int, huge_pages: bool) -> np.ndarray:
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 1
    try:
        mapped = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"{size:,} bytes: {error.strerror}") from None
    with suppress(OSError):  # a kernel may be built without them
        mapped.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    block = np.frombuffer(mapped, np.uint8)
    return block[-address_of(block) % alignment :][:size]


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data
