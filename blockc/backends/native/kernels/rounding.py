"""Stages that round a row for the arithmetic of the products that read it. Each row has its own scales.

Extremes are found among the numbers' bits. NaN is then the most extreme of all, and reaches the scale.
"""

from dataclasses import dataclass
from functools import reduce

from blockc.backends.native.codegen.instructions import nearest_integer
from blockc.backends.native.codegen.language import (
    F32,
    I8,
    I16,
    I32,
    Index,
    Mask,
    Value,
    Variable,
    across_lanes,
    loop,
    maximum,
    splat,
    target,
    unsigned_maximum,
    vectors,
)
from blockc.backends.native.kernels.arithmetic import ByBlock, ByToken
from blockc.backends.native.kernels.base import Buffer
from blockc.backends.native.kernels.rows import Stage

_MIN_SCALE = 1e-30
_MAGNITUDE = 0x7FFFFFFF


@dataclass(frozen=True)
class RoundToPairs(Stage):
    """To bf16, and filled up to an even width with a zero."""

    x: Buffer
    result: Buffer

    def run(self, row: Value) -> None:
        for column, mask in vectors(self.x.width):
            self.result.row(row).store(column, self.x.row(row).load(column, mask), mask)
        if self.x.width % 2:
            self.result.row(row).view(I16)[self.x.width] = 0


@dataclass(frozen=True)
class RoundByToken(Stage):
    x: Buffer
    arithmetic: ByToken
    smoothing: Buffer
    outliers: Buffer
    result: Buffer

    def run(self, row: Value) -> None:
        x, result = self.x.row(row), self.result.row(row)

        def smoothed(column: Index, mask: Mask) -> Value:
            return x.load(column, mask) * self.smoothing.row().load(column, mask)

        # As signed integers, the largest bits are the most positive number. As unsigned, the most negative.
        highest, lowest = Variable(splat(0).to(I32)), Variable(splat(-_MAGNITUDE - 1).to(I32))
        for column, mask in vectors(self.x.width):
            bits = smoothed(column, mask).view(I32)
            highest.value = maximum(highest.value, bits)
            lowest.value = unsigned_maximum(lowest.value, bits)
        most = across_lanes(maximum, highest.value).view(F32)
        least = across_lanes(unsigned_maximum, lowest.value).view(F32)
        # With 254 steps, rounding the zero point cannot push a code out of its byte.
        scale = maximum((most - least).first_lane() * (1 / 254), _MIN_SCALE)
        inverse = 1.0 / scale
        zero = nearest_integer(-least * inverse)
        for column, mask in vectors(self.x.width):
            codes = nearest_integer(smoothed(column, mask) * inverse) + zero
            result.store(self.arithmetic.header + column, codes.to(I8))
        result.view(F32)[0] = scale
        result.view(I32)[1 + self.arithmetic.outliers] = zero.first_lane()
        for at in loop(0, self.arithmetic.outliers):
            result.view(F32)[1 + at] = x[self.outliers.row()[at]]


@dataclass(frozen=True)
class RoundByBlock(Stage):
    x: Buffer
    arithmetic: ByBlock
    result: Buffer

    def run(self, row: Value) -> None:
        size, lanes = self.arithmetic.block, target().lanes
        for block in loop(0, self.x.width // size):
            values = [self.x.row(row).load(block * size + offset) for offset in range(0, size, lanes)]
            largest = across_lanes(maximum, reduce(maximum, (x.view(I32) & _MAGNITUDE for x in values)))
            scale = maximum(largest.view(F32).first_lane() * (1 / 127), _MIN_SCALE)
            inverse = 1.0 / scale
            codes = [nearest_integer(x * inverse) for x in values]
            result = self.result.row(row) + block * self.arithmetic.block_bytes
            for at, each in enumerate(codes):
                result.store(at * lanes, self._in_order(each.to(I8)))
            total = across_lanes(Value.__add__, reduce(Value.__add__, codes)).first_lane()
            (result + size).view(F32)[0] = scale
            (result + size).view(I32)[1] = total * -self.arithmetic.zero_point_unit

    def _in_order(self, codes: Value) -> Value:
        """A step over 4-bit weights takes the even inputs of eight, and then the odd ones."""
        if self.arithmetic.bits == 8:
            return codes
        starts = range(0, target().lanes, 8)
        return codes.shuffle([start + at for start in starts for at in (0, 2, 4, 6, 1, 3, 5, 7)])
