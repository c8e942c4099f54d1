"""An attention pattern says which keys each query meets, laid out for a kernel as [groups, tokens, width].

A group is a whole row, or one block of it. Every rule for attention works on any pattern.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from blockc.frontend.weights import Weight
from blockc.ir import ops
from blockc.ir.ops import Feature
from blockc.onnx.builder import GraphBuilder, Value

T = TypeVar("T")

NEED_NO_MASK = frozenset({Feature.GROUPED_HEADS, Feature.ROPE})
_BIASES = frozenset({Feature.ALIBI, Feature.RELATIVE})
MASKABLE = NEED_NO_MASK | {Feature.CAUSAL, Feature.CACHED, Feature.WINDOW, Feature.PREPARED} | _BIASES
"""What a rule supports if it uses `by_head`, and the pattern's attention mask and attention bias."""


class AttentionPattern(ABC):
    """Subclasses emit their index arithmetic up front. What no kernel reads is removed afterwards."""

    distances: Value
    """How far each key lies before each query. It broadcasts to [groups, 1, queries, keys]."""

    def __init__(self, emit: GraphBuilder) -> None:
        self.emit = emit
        self._shared: dict[object, Any] = {}

    @abstractmethod
    def to_rows(self, x: Value, width: int) -> Value:
        """From [tokens, width] to the queries' groups."""

    def to_keys(self, x: Value, width: int) -> Value:
        return self.to_rows(x, width)

    @abstractmethod
    def from_rows(self, x: Value, width: int) -> Value:
        """From the queries' groups to [tokens, width]."""

    @abstractmethod
    def attention_mask(self, causal: bool, window: int | None) -> Value:
        """bool [groups, 1, queries, keys]: the keys that each query sees. Every query sees at least one."""

    @abstractmethod
    def by_position(self, table: Weight) -> Value:
        """[1, tokens, width]: the table's row at each token's position."""

    def attention_bias(self, op: ops.Attention) -> Value | None:
        """What is added to the scores whatever the queries and keys hold, in fp32."""
        emit = self.emit
        if isinstance(bias := op.bias, ops.Alibi):
            return self.once(bias, lambda: emit.Mul(emit.upcast(self.spans()), bias.slopes))
        if not isinstance(bias, ops.Relative):
            return None

        def looked_up() -> Value:
            by_pair = emit.Gather(bias.table, emit.Gather(self.table_rows(bias), 0, axis=1))
            return emit.upcast(emit.Transpose(by_pair, perm=[0, 3, 1, 2]))

        return self.once(bias, looked_up)

    def table_rows(self, bias: ops.ByDistance) -> Value:
        """[groups or 1, 1, queries, keys]: the row of the bias's table for each pair."""
        emit = self.emit

        def rows() -> Value:
            offsets = emit.Sub(emit.constant(np.full((1, 1, 1, 1), bias.reach)), self.distances)
            return emit.Gather(list(bias.rows), emit.Max(emit.Min(offsets, 2 * bias.reach), 0))

        return self.once(bias.rows, rows)

    def spans(self) -> Value:
        return self.once("spans", lambda: self.emit.Abs(self.distances))

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Emits something at its first use, for all layers to share."""
        if key not in self._shared:
            self._shared[key] = make()
        made: T = self._shared[key]
        return made

    def projections_to_rows(self, projections: Sequence[Value], widths: Sequence[int]) -> list[Value]:
        """Query, key and value, given as three matrices or side by side in one."""
        query, *others = self.emit.split(projections[0], widths) if len(projections) == 1 else projections
        return [self.to_rows(query, widths[0]), *map(self.to_keys, others, widths[1:])]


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
