"""Allocates a decoder's KV caches. On a GPU it keeps a few for reuse.

An allocation makes a GPU wait, and a CUDA graph can be replayed only on the addresses that it recorded.
A cache is not cleared for its next user, because attention gives no weight to what lies past a row's end.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from blockc.backends.buckets import COARSE
from blockc.backends.runner import BoundCache, EntryRunner
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import BATCH, sized
from blockc.devices import CUDA
from blockc.errors import MachineError

T = TypeVar("T")

MAX_IDLE = 4
_MIN_CAPACITY = 256


class Buffers(NamedTuple):
    """The keys and values of all layers."""

    rows: int
    row_shapes: list[tuple[int, ...]]
    caches: list[BoundCache]


class CachePool:
    def __init__(self, runner: EntryRunner, manifest: Manifest) -> None:
        assert manifest.decoding
        self._runner = runner
        self._specs = manifest.decoding.caches
        self._limit = manifest.signature.max_sequence
        self._reuses = manifest.device == CUDA
        self._idle = deque[Buffers](maxlen=MAX_IDLE if self._reuses else 0)
        self._taking = threading.Lock()

    def take(self, rows: int, capacity: int) -> Buffers:
        """They may have more rows, and more room in a row, than were asked for."""
        if self._reuses:
            capacity = min(COARSE.length(max(capacity, _MIN_CAPACITY)), self._limit)
        row_shapes = [sized(x.shape, {BATCH: rows, "capacity": capacity})[1:] for x in self._specs]
        with self._taking:
            idle = [self._idle.popleft() for _ in range(len(self._idle))]
            alike = [x for x in idle if x.row_shapes == row_shapes]
            found = min((x for x in reversed(alike) if x.rows >= rows), key=lambda x: x.rows, default=None)
            # If none has enough rows, they are all dropped: the new buffers can take their place.
            spent = [found] if found else alike
            self._idle.extend(x for x in idle if not any(x is other for other in spent))
        del idle, alike, spent
        return found or self.making_room(self._allocate, rows, row_shapes)

    def give_back(self, buffers: Buffers) -> None:
        """It takes no lock, since the garbage collector may call it at any time."""
        self._idle.append(buffers)

    def making_room(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls the function, and if that fails, once more without the idle caches' memory."""
        try:
            return function(*arguments)
        except MachineError:
            if not self._idle:
                raise
        with self._taking:
            self._idle.clear()
        return function(*arguments)

    def _allocate(self, rows: int, row_shapes: list[tuple[int, ...]]) -> Buffers:
        shapes = {spec.past: (rows, *shape) for spec, shape in zip(self._specs, row_shapes, strict=True)}
        buffers = self._runner.new_caches(shapes)
        caches = [
            BoundCache(spec.past, spec.present, x) for spec, x in zip(self._specs, buffers, strict=True)
        ]
        return Buffers(rows, row_shapes, caches)
