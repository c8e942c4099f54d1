"""Decides which input shapes get a CUDA graph."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")

_CALLS_PER_KEPT = 8


def cache_key(places: Iterable[tuple[int, Sequence[int]]]) -> str:
    """From each KV cache's address and shape. A graph suits any cache that lies where its own did."""
    return str(list(places))  # unlike a tuple, a string remembers its hash


class GraphCache(Generic[T]):
    """Keeps a graph for each shape that recurs. A capture costs several calls, so rare shapes get none."""

    def __init__(self, capacity: int = 8, repeats: int = 3) -> None:
        self._repeats = repeats
        self._calls = 0
        self._capacity = capacity
        self._kept: dict[Hashable, T] = {}
        self._recent: Counter[Hashable] = Counter()

    def get(self, shape: Hashable) -> T | None:
        """Count a call, and return what is kept for its shape."""
        if self._calls >= _CALLS_PER_KEPT * self._capacity:
            if len(self._kept) >= self._capacity:
                self._kept = {known: kept for known, kept in self._kept.items() if known in self._recent}
            self._recent.clear()
            self._calls = 0
        self._calls += 1
        self._recent[shape] += 1
        return self._kept.get(shape)

    def is_worth_keeping(self, shape: Hashable) -> bool:
        return self._recent[shape] >= self._repeats and len(self._kept) < self._capacity

    def keep(self, shape: Hashable, value: T) -> None:
        self._kept[shape] = value

    def any(self) -> T | None:
        return next(iter(self._kept.values()), None)

    def clear(self) -> None:
        self._kept.clear()
