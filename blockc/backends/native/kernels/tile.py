"""The inner loop of every product: a few rows times a few vectors of columns, summed in registers."""

from collections.abc import Callable, Iterator, Sequence

from blockc.backends.native.codegen.instructions import CACHE_LINE, prefetch
from blockc.backends.native.codegen.language import (
    I8,
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    loop,
    minimum,
    scalar,
    splat,
    when,
    where,
)

Dot = Callable[[Value, Value, Value], Value]
"""Takes the total so far, a row's element in every lane, and a vector of weights."""

_STREAMING_DISTANCE = 4096


class Tile:
    def __init__(self, rows: int, columns: int, initial: Callable[[int, int], Value]) -> None:
        """`columns` counts vectors."""
        self._totals = [[Variable(initial(row, column)) for column in range(columns)] for row in range(rows)]

    def add(self, dot: Dot, x: Pointer, stride: Index, weights: Sequence[Value]) -> None:
        """One step of the sum. `x` points to the first row's element."""
        for row, totals in enumerate(self._totals):
            element = splat(x[stride * row])
            for total, weight in zip(totals, weights, strict=True):
                total.value = dot(total.value, element, weight)

    def __getitem__(self, place: tuple[int, int]) -> Value:
        return self._totals[place[0]][place[1]].value

    def __iter__(self) -> Iterator[tuple[int, int, Value]]:
        for row, totals in enumerate(self._totals):
            for column, total in enumerate(totals):
                yield row, column, total.value


def zeros(row: int, column: int) -> Value:
    return splat(0.0)


def row_tiles(rows: Value, most: int) -> Iterator[tuple[Value, int]]:
    """Each tile's first row and its number of rows. The caller's loop body is generated for each number."""
    even = ceil_div(rows, ceil_div(rows, most))
    for first in loop(0, rows, even):
        count = minimum(even, rows - first)
        for size in range(most, 0, -1):
            with when(count.equals(size)):
                yield first, size


class Prefetcher:
    """Fetches the weights that come next in memory, at an even pace over the tiles that use the present ones.

    A single tile has nothing to hide that time behind, and just stays a little ahead of its own reading.
    """

    def __init__(self, weights: Pointer, size: Value, tiles: Value) -> None:
        self._next = Variable(weights.address + where(tiles > 1, size, _STREAMING_DISTANCE))
        self._tiles = tiles

    def step(self, size: int) -> None:
        """Call it whenever a tile reads this many bytes."""
        for offset in range(0, size, CACHE_LINE):
            prefetch(Pointer.at(self._next.value, I8) + offset)
        self._next.value += ceil_div(scalar(size), self._tiles)
