"""Which keys each query meets, laid out for a kernel as [groups, tokens, width].

A group is a whole row, or one block of it. Every rule for attention works on any pairing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

from blockc.frontend.weights import Weight
from blockc.ir import ops
from blockc.onnx.builder import GraphBuilder, Value

T = TypeVar("T")


class AttentionPattern(ABC):
    def __init__(self, emit: GraphBuilder) -> None:
        self.emit = emit
        self._shared: dict[object, Any] = {}

    @abstractmethod
    def to_rows(self, x: Value, width: int) -> Value:
        """From slots to the queries' layout."""

    def to_keys(self, x: Value, width: int) -> Value:
        return self.to_rows(x, width)

    @abstractmethod
    def from_rows(self, x: Value, width: int) -> Value:
        """From the queries' layout to slots."""

    @abstractmethod
    def attention_mask(self, causal: bool, window: int | None) -> Value:
        """bool [groups, 1, queries, keys]: the keys that each query sees. Every query sees one."""

    @abstractmethod
    def by_position(self, table: Weight) -> Value:
        """[1, slots, width]: each slot's row of the table."""

    @property
    def distances(self) -> Value:
        """How far each key lies before each query. It broadcasts to [groups, 1, queries, keys]."""
        raise NotImplementedError

    def attention_bias(self, op: ops.Attention) -> Value | None:
        """What is added to the scores, in fp32."""
        if not (slopes := op.slopes):
            return None
        return self.once(slopes, lambda: self.emit("Mul", self.emit.upcast(self.spans), slopes))

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Something that all layers share."""
        if key not in self._shared:
            self._shared[key] = make()
        made: T = self._shared[key]
        return made

    def projections_to_rows(self, projections: Sequence[Value], widths: Sequence[int]) -> list[Value]:
        """Query, key and value, given as three matrices or side by side in one."""
        if len(projections) == 1:
            projections = self.emit.node("Split", projections[0], list(widths), axis=1, outputs=len(widths))
        query, *others = projections
        return [self.to_rows(query, widths[0]), *map(self.to_keys, others, widths[1:])]

    @cached_property
    def spans(self) -> Value:
        return self.emit("Abs", self.distances)


R = TypeVar("R", bound=AttentionPattern)


class OnRows(AttentionPattern, Generic[R]):
    """The queries of whole rows, with other keys or another mask than those rows have themselves."""

    def __init__(self, rows: R) -> None:
        super().__init__(rows.emit)
        self.rows = rows

    def to_rows(self, x: Value, width: int) -> Value:
        return self.rows.to_rows(x, width)

    def from_rows(self, x: Value, width: int) -> Value:
        return self.rows.from_rows(x, width)

    def by_position(self, table: Weight) -> Value:
        return self.rows.by_position(table)
