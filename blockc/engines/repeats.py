"""Decides which input shapes get a CUDA graph."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_KEPT = 8
_REPEATS = 3
_WINDOW = 64


class Repeats(Generic[T]):
    """Keeps something for the few shapes that recur. A capture costs several calls, so rare ones get none."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, T] = {}
        self._recent: Counter[Hashable] = Counter()

    def get(self, shape: Hashable) -> T | None:
        """Count a call, and return what is kept for its shape."""
        if self._recent.total() >= _WINDOW:
            if len(self._kept) >= _MOST_KEPT:
                self._kept = {known: kept for known, kept in self._kept.items() if known in self._recent}
            self._recent.clear()
        self._recent[shape] += 1
        return self._kept.get(shape)

    def is_worth_keeping(self, shape: Hashable) -> bool:
        return self._recent[shape] >= _REPEATS and len(self._kept) < _MOST_KEPT

    def keep(self, shape: Hashable, value: T) -> None:
        self._kept[shape] = value

    def clear(self) -> None:
        self._kept.clear()
