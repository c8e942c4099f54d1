"""Decides which values of a graph get a buffer.

An elementwise operator emits nothing: it grows the expression of its operand. An expression is computed
when a second user, or a kernel, needs it. If it holds products it becomes their epilogue, and otherwise a
stage of a pass over rows.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from blockc.backends.native.codegen.language import F32, Type
from blockc.backends.native.kernels import expressions
from blockc.backends.native.kernels.arithmetic import ByToken, Floats
from blockc.backends.native.kernels.base import Buffer, Size
from blockc.backends.native.kernels.expressions import Expression, Read
from blockc.backends.native.kernels.product import Product
from blockc.backends.native.kernels.rows import Map, Stage
from blockc.backends.native.operands import Operands
from blockc.backends.native.schedule import ScheduleBuilder
from blockc.ir import ops


@dataclass(frozen=True)
class Axis:
    count: Size
    bound: Size
    """The call gives this one. It is larger only for an expert, whose tokens a kernel counts."""


@dataclass
class Matrix:
    """A value of the graph."""

    expression: Expression
    axis: Axis
    width: int
    type: Type = F32
    """What it will be stored as."""
    scope: str = ""
    """That of the product in the expression, whose time a profile should count there."""
    rounded: dict[Hashable, Buffer] = field(default_factory=dict)
    """Its forms for the products that read it."""


class Fuser:
    def __init__(self, schedule: ScheduleBuilder, operands: Operands) -> None:
        self.schedule = schedule
        self.operands = operands
        self.scope = ""

    def new(self, axis: Axis, width: int, kind: Type = F32) -> Buffer:
        return self.schedule.temporary(axis.bound, width, kind)

    def stage(self, axis: Axis, stage: Stage) -> Matrix:
        self.schedule.add_stage(self.scope, axis.count, stage)
        return stored(stage.result, axis)

    def buffer(self, x: Matrix) -> Buffer:
        if not (isinstance(x.expression, Read) and x.expression.buffer.stride):
            self.compute(x, self.new(x.axis, x.width, x.type))
        assert isinstance(x.expression, Read)
        return x.expression.buffer

    def compute(self, x: Matrix, result: Buffer) -> None:
        if any(x.expression.products()):
            self.schedule.add(x.scope, Product(x.expression, result, x.axis.count, self.schedule.threads))
        else:
            self.stage(x.axis, Map(x.expression, result))
        x.expression, x.scope = Read(result), ""

    def linear(self, op: ops.Linear, x: Matrix, exact: bool = False) -> Matrix:
        outputs, inputs = op.weight.shape
        arithmetic = self.operands.arithmetic(op.weight, exact)
        routine = self.schedule.size(arithmetic.routine(self.schedule.isa))
        panels = self.operands.panels(op.weight, arithmetic)
        result: Expression = expressions.Linear(
            self._input(x, op.weight, arithmetic), inputs, panels, routine
        )
        if op.bias:
            result = expressions.Add(result, Read(self.operands.vector(op.bias, outputs)))
        return Matrix(result, x.axis, outputs, scope=self.scope)

    def _input(self, x: Matrix, weight: Any, arithmetic: Any) -> Buffer:
        plain = self.buffer(x)
        if isinstance(arithmetic, Floats) and plain.type is arithmetic.input_type:
            return plain
        key: Hashable = arithmetic
        if isinstance(arithmetic, ByToken):
            key = weight.smoothing, weight.outliers
        if key not in x.rounded:
            rounding = self.operands.rounding(weight, arithmetic, plain, partial(self.new, x.axis))
            self.stage(x.axis, rounding)
            x.rounded[key] = rounding.result
        return x.rounded[key]


def stored(buffer: Buffer, axis: Axis) -> Matrix:
    return Matrix(Read(buffer), axis, buffer.width, buffer.type)


def elementwise(expression: Expression, *operands: Matrix) -> Matrix:
    """The expression is made of the operands' own."""
    scope = next((each.scope for each in operands if each.scope), "")
    return Matrix(expression, operands[0].axis, operands[0].width, scope=scope)
