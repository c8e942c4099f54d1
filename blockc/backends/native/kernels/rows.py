"""Work on one row at a time. Neighbouring stages are one kernel, so a row stays in the nearest cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from blockc.backends.native.codegen.language import (
    F32,
    Index,
    Mask,
    Pointer,
    Value,
    Variable,
    ceil_div,
    fma,
    loop,
    maximum,
    minimum,
    scalar,
    splat,
    sqrt,
    sum_row,
    vectors,
    where,
)
from blockc.backends.native.kernels.base import Buffer, Kernel, Size, checked
from blockc.backends.native.kernels.expressions import Expression
from blockc.kinds import NormKind, Pooling

_ELEMENTS_PER_JOB = 3072
_POOLED_AT_ONCE = 32


class Stage(ABC):
    result: Buffer

    @abstractmethod
    def run(self, row: Value) -> None: ...


@dataclass(frozen=True)
class Rows(Kernel):
    stages: tuple[Stage, ...]
    rows: Size

    @property
    def _rows_per_job(self) -> int:
        return max(1, _ELEMENTS_PER_JOB // max(stage.result.width for stage in self.stages))

    def jobs(self) -> Value:
        return ceil_div(self.rows.value, self._rows_per_job)

    def run(self, job: Value) -> None:
        first = job * self._rows_per_job
        # A stage's rows are independent, so the CPU overlaps one row's reductions with the next row's reads.
        for stage in self.stages:
            for row in loop(first, minimum(first + self._rows_per_job, self.rows.value)):
                stage.run(row)


@dataclass(frozen=True)
class Map(Stage):
    expression: Expression
    result: Buffer

    def run(self, row: Value) -> None:
        read = self.expression.at_row(row, {})
        for column, mask in vectors(self.result.width):
            self.result.row(row).store(column, read(column, mask), mask)


@dataclass(frozen=True)
class Norm(Stage):
    """Of each head by itself, if the gain is narrower than the row."""

    x: Buffer
    kind: NormKind
    eps: float
    gain: Buffer
    bias: Buffer | None
    result: Buffer

    def run(self, row: Value) -> None:
        for start in loop(0, self.x.width, self.gain.width):
            self._normalize(self.x.row(row) + start, self.result.row(row) + start)

    def _normalize(self, x: Pointer, result: Pointer) -> None:
        width = self.gain.width
        mean = sum_row(width, x.load) / float(width) if self.kind is NormKind.LAYER else splat(0.0)

        def squared(column: Index, mask: Mask) -> Value:
            centered = x.load(column, mask) - mean
            return centered * centered

        scale = 1.0 / sqrt(sum_row(width, squared).first_lane() / float(width) + self.eps)
        for column, mask in vectors(width):
            normed = (x.load(column, mask) - mean) * scale
            gain = self.gain.row().load(column, mask)
            shifted = fma(normed, gain, self.bias.row().load(column, mask)) if self.bias else normed * gain
            result.store(column, shifted, mask)


@dataclass(frozen=True)
class L2Normalize(Stage):
    x: Buffer
    result: Buffer

    def run(self, row: Value) -> None:
        x = self.x.row(row)
        squares = sum_row(self.x.width, lambda column, mask: x.load(column, mask) * x.load(column, mask))
        length = maximum(sqrt(squares), 1e-12)
        for column, mask in vectors(self.x.width):
            self.result.row(row).store(column, x.load(column, mask) / length, mask)


@dataclass(frozen=True)
class Pool(Stage):
    """Its rows are those of the batch. Each has at least one token, if only a blank one."""

    x: Buffer
    kind: Pooling
    starts: Buffer
    ends: Buffer
    skips: Buffer | int
    result: Buffer

    def run(self, row: Value) -> None:
        start, end = self.starts[row], self.ends[row]
        skipped = self.skips if isinstance(self.skips, int) else maximum(self.skips[row], 0)
        start = end - 1 if self.kind is Pooling.LAST else start + minimum(end - 1 - start, skipped)
        if self.kind is Pooling.MAX:
            self._maximum(row, start, end)
        else:
            self._mean(row, start, end if self.kind is Pooling.MEAN else start + 1)

    def _mean(self, row: Value, start: Value, end: Value) -> None:
        for column, mask in vectors(self.x.width):
            total = Variable(splat(0.0))
            for first in loop(start, end, _POOLED_AT_ONCE):
                part = Variable(splat(0.0))
                for token in loop(first, minimum(first + _POOLED_AT_ONCE, end)):
                    part.value += self.x.row(token).load(column, mask)
                total.value += part.value
            self.result.row(row).store(column, total.value / (end - start).to(F32), mask)

    def _maximum(self, row: Value, start: Value, end: Value) -> None:
        """A token at a time, since SPLADE's rows are as wide as the vocabulary."""
        result = self.result.row(row)
        for token in loop(start, end):
            for column, mask in vectors(self.x.width):
                x = self.x.row(token).load(column, mask)
                result.store(column, where(token > start, maximum(result.load(column, mask), x), x), mask)


@dataclass(frozen=True)
class FindToken(Stage):
    """Its rows are those of the batch."""

    ids: Buffer
    wanted: int | None
    starts: Buffer
    ends: Buffer
    result: Buffer

    def run(self, row: Value) -> None:
        best, position = Variable(-1), Variable(0)
        for token in loop(self.starts[row], self.ends[row]):
            rank = self.ids[token]
            rank = rank if self.wanted is None else where(rank.equals(self.wanted), scalar(1), 0)
            position.value = where(rank > best.value, token - self.starts[row], position.value)
            best.value = maximum(best.value, rank)
        self.result[row] = position.value


@dataclass(frozen=True)
class Patchify(Stage):
    """Each token's patch of its image. A leading token gets the first patch, for want of its own."""

    pixels: Buffer
    shape: tuple[int, ...]
    """Channels, height and width."""
    size: int
    leading: int
    owners: Buffer
    positions: Buffer
    result: Buffer

    def run(self, row: Value) -> None:
        channels, height, width = self.shape
        across = width // self.size
        patch = checked(maximum(self.positions[row] - self.leading, 0), height // self.size * across)
        corner = self.pixels.row(self.owners[row]) + (patch // across * width + patch % across) * self.size
        for line in loop(0, channels * self.size):
            source = corner + (line // self.size * height + line % self.size) * width
            for column, mask in vectors(self.size):
                self.result.row(row).store(line * self.size + column, source.load(column, mask), mask)
