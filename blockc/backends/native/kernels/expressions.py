"""Elementwise work as trees. A tree is evaluated in registers, after a product or in a pass over a row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from blockc.backends.native.codegen import mathematics
from blockc.backends.native.codegen.language import (
    F32,
    I32,
    Index,
    Mask,
    Value,
    lane_numbers,
    maximum,
    minimum,
    splat,
    target,
    where,
)
from blockc.backends.native.kernels.base import Buffer, Size, checked
from blockc.kinds import QUICK_GELU_SLOPE, Nonlinearity

Sums = Mapping["Linear", Callable[[Index], Value]]
"""For each product in a tree, how to read the present row's finished sums at a column."""
Reader = Callable[[Index, Mask], Value]
"""Gives the vector that starts at a column."""


class Expression(ABC):
    @abstractmethod
    def at_row(self, row: Value, sums: Sums) -> Reader:
        """Emits what is done once for the row."""

    def products(self) -> Iterator["Linear"]:
        for part in vars(self).values():
            if isinstance(part, Expression):
                yield from part.products()


@dataclass(frozen=True)
class Constant(Expression):
    value: float

    def at_row(self, row: Value, sums: Sums) -> Reader:
        return lambda column, mask: splat(float(self.value))


@dataclass(frozen=True)
class Read(Expression):
    """A buffer with a stride of 0, such as a bias, gives every row the same."""

    buffer: Buffer

    def at_row(self, row: Value, sums: Sums) -> Reader:
        return self.buffer.row(row).load


@dataclass(frozen=True)
class Lookup(Expression):
    """Another row of the source, which has `count` of them."""

    source: Expression
    indices: Buffer
    count: Size

    def at_row(self, row: Value, sums: Sums) -> Reader:
        return self.source.at_row(checked(self.indices[row], self.count.value), sums)


@dataclass(frozen=True)
class Dequantized(Expression):
    """A table in blocks, as the bundle stores it. Its width is a multiple of the lanes."""

    codes: Buffer
    scales: Buffer
    zero_points: Buffer
    bits: int
    block: int

    def at_row(self, row: Value, sums: Sums) -> Reader:
        lanes = target().lanes

        def read(column: Index, mask: Mask) -> Value:
            if self.bits == 8:
                codes = self.codes.row(row).load(column)
            else:
                pairs = self.codes.row(row).load(column // 2, lanes=lanes // 2)
                codes = pairs.shuffle([lane // 2 for lane in range(lanes)]) >> lane_numbers() % 2 * 4 & 15
            block = column // self.block
            return (codes - self.zero_points.row(row)[block]).to(F32) * self.scales.row(row)[block]

        return read


@dataclass(frozen=True)
class Linear(Expression):
    """The rows of x times a matrix. The kernel `Product` computes it, a panel at a time."""

    x: Buffer
    """As the matrix's arithmetic wants it."""
    depth: int
    panels: Buffer
    routine: Size
    """The address of that arithmetic's `multiply`."""

    def at_row(self, row: Value, sums: Sums) -> Reader:
        return lambda column, mask: sums[self](column)

    def products(self) -> Iterator["Linear"]:
        yield self


class _Unary(Expression):
    x: Expression

    @abstractmethod
    def apply(self, x: Value) -> Value: ...

    def at_row(self, row: Value, sums: Sums) -> Reader:
        read = self.x.at_row(row, sums)
        return lambda column, mask: self.apply(read(column, mask))


@dataclass(frozen=True)
class Activate(_Unary):
    x: Expression
    kind: Nonlinearity
    coarse: bool

    def apply(self, x: Value) -> Value:
        match self.kind:
            case Nonlinearity.RELU:
                return maximum(x, 0.0)
            case Nonlinearity.SIGMOID:
                return mathematics.sigmoid(x, self.coarse)
            case Nonlinearity.SILU:
                return x * mathematics.sigmoid(x, self.coarse)
            case Nonlinearity.QUICK_GELU:
                return x * mathematics.sigmoid(x * QUICK_GELU_SLOPE, self.coarse)
            case Nonlinearity.TANH:
                return mathematics.tanh(x)
            case Nonlinearity.GELU:
                return mathematics.gelu(x, self.coarse)
            case Nonlinearity.GELU_TANH:
                return mathematics.gelu_tanh(x, self.coarse)


@dataclass(frozen=True)
class SoftCap(_Unary):
    x: Expression
    cap: float

    def apply(self, x: Value) -> Value:
        return mathematics.tanh(x * (1 / self.cap)) * self.cap


@dataclass(frozen=True)
class Log1pRelu(_Unary):
    x: Expression

    def apply(self, x: Value) -> Value:
        return mathematics.log1p(maximum(x, 0.0))


@dataclass(frozen=True)
class AsFloat(_Unary):
    x: Expression

    def apply(self, x: Value) -> Value:
        return x.to(I32).to(F32)


@dataclass(frozen=True)
class Add(Expression):
    x: Expression
    y: Expression

    def at_row(self, row: Value, sums: Sums) -> Reader:
        x, y = self.x.at_row(row, sums), self.y.at_row(row, sums)
        return lambda column, mask: x(column, mask) + y(column, mask)


@dataclass(frozen=True)
class Multiply(Expression):
    x: Expression
    y: Expression

    def at_row(self, row: Value, sums: Sums) -> Reader:
        x, y = self.x.at_row(row, sums), self.y.at_row(row, sums)
        return lambda column, mask: x(column, mask) * y(column, mask)


@dataclass(frozen=True)
class AfterLeading(Expression):
    """The table's rows at the first `count` positions, and x at the later ones."""

    positions: Buffer
    table: Buffer
    count: int
    x: Expression

    def at_row(self, row: Value, sums: Sums) -> Reader:
        position, x = self.positions[row], self.x.at_row(row, sums)
        leading = self.table.row(minimum(position, self.count - 1))
        return lambda column, mask: where(position < self.count, leading.load(column, mask), x(column, mask))


@dataclass(frozen=True)
class IfPositive(Expression):
    """x in the rows whose number is positive, and y in the others."""

    numbers: Buffer
    x: Expression
    y: Expression

    def at_row(self, row: Value, sums: Sums) -> Reader:
        x, y = self.x.at_row(row, sums), self.y.at_row(row, sums)
        return lambda column, mask: where(self.numbers[row] > 0, x(column, mask), y(column, mask))
