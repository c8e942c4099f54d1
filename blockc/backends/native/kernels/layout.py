"""Says which tokens belong to which row. Every later kernel trusts what this one has checked."""

from dataclasses import dataclass

from blockc.backends.native.codegen.language import (
    Index,
    Value,
    Variable,
    loop,
    maximum,
    minimum,
    scalar,
    where,
)
from blockc.backends.native.kernels.base import Buffer, Kernel, Size, require

_MAX_POSITION = 2**31 - 1


@dataclass(frozen=True)
class Layout:
    rows: Size
    tokens: Size
    longest: Size
    """The most tokens that any row has in this call."""
    starts: Buffer
    ends: Buffer
    """A row's tokens lie between these two. An empty row has one blank token."""
    lengths: Buffer
    """A row's real tokens, with any in its cache."""
    owners: Buffer
    positions: Buffer

    def place_row(self, row: Value, start: Value, end: Value, past: Index, length: Value) -> None:
        require((start >= 0) & (start < end) & (end <= self.tokens.value))
        require(
            (scalar(past) >= 0) & (length >= past) & (length <= past + end - start) & (length < _MAX_POSITION)
        )
        self.starts[row] = start
        self.ends[row] = end
        self.lengths[row] = length
        for token in loop(start, end):
            self.owners[token] = row
            self.positions[token] = token - start + past


@dataclass(frozen=True)
class LayOutPacked(Kernel):
    """The call may be some rows of a larger batch, so its first start need not be 0."""

    starts: Buffer
    counts: Buffer
    result: Layout

    def jobs(self) -> int:
        return 1

    def run(self, job: Value) -> None:
        layout = self.result
        last = layout.rows.value - 1
        require(last >= 0)
        longest = Variable(0)
        for row in loop(0, last + 1):
            start, following = (self.starts[at] - self.starts[0] for at in (row, minimum(row + 1, last)))
            end = where(row < last, following, layout.tokens.value)
            layout.place_row(row, start, end, 0, self.counts[row])
            longest.value = maximum(longest.value, end - start)
        layout.longest.set(longest.value)


@dataclass(frozen=True)
class LayOutStep(Kernel):
    """Every row has as many new tokens."""

    past_lengths: Buffer
    result: Layout

    def jobs(self) -> int:
        return 1

    def run(self, job: Value) -> None:
        layout = self.result
        count = layout.longest.value
        for row in loop(0, layout.rows.value):
            past = self.past_lengths[row]
            layout.place_row(row, row * count, (row + 1) * count, past, past + count)
