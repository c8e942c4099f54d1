"""The padding rule, inside the graph: index arithmetic done once and shared by all layers.

Three views of a batch appear here. The caller's is [batch, sequence] with padding anywhere.
*Slots* are the rows of the matrix that per-token operators work on. *Rows* are [batch, length]
with real tokens on the left, which is what attention kernels need.

Padding is never multiplied by zero: it is left behind by a gather, so NaN in it harms nothing.
A row with no real token gets one blank slot, so that no kernel meets an empty row or batch.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from blockc.frontend.weights import Weight
from blockc.onnx.attention.pattern import AttentionPattern
from blockc.onnx.builder import BOOL, FLOAT, INT32, INT64, GraphBuilder, Value


class TokenLayout(AttentionPattern):
    """As a pairing, it has a group for each row."""

    @abstractmethod
    def pack(self, x: Value, width: int | None) -> Value:
        """From the caller's view to slots. The width is None for ids."""

    @abstractmethod
    def positions(self) -> Value:
        """[slots]: each slot's place in its row."""

    @abstractmethod
    def owners(self) -> Value:
        """[slots]: each slot's row."""

    @property
    @abstractmethod
    def last_keys_and_length(self) -> tuple[Value, Value]:
        """In int32: each row's last position, and the length of the longest."""

    @abstractmethod
    def _within(self, causal: bool) -> Value:
        """`visible`, with no window."""

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        emit, visible = self.emit, self.once(("visible", causal), lambda: self._within(causal))
        if not window:
            return visible
        return self.once(
            ("visible", causal, window), lambda: emit("And", visible, emit("Less", self.spans, window))
        )

    def by_position(self, table: Weight) -> Value:
        positions = self.once("positions", lambda: self.emit("Unsqueeze", self.positions(), [0]))
        return self.once(table, lambda: self.emit("Gather", table, positions))


@dataclass(frozen=True)
class Attached:
    rows: TokenLayout
    extra: Any
    """A value, or a memory's arrangement."""


class BatchLayout(TokenLayout):
    """A whole batch, whose rows may differ in length."""

    row_length: Value
    """Scalar: the second axis of what `to_rows` returns."""
    starts: Value
    """[batch, 1]: each row's first slot."""

    def __init__(self, emit: GraphBuilder, counts: Value) -> None:
        super().__init__(emit)
        self.counts = counts
        """[batch, 1]: the real tokens of each row."""
        self.lengths = emit("Max", self.counts, 1)
        """[batch, 1]: the same, but at least 1."""

    @abstractmethod
    def unpack(self, x: Value, width: int) -> Value:
        """From slots to [batch, length, width], with zeros at the padding."""

    def end_token(self, x: Value, last: bool) -> Value:
        """[batch, width]: each row's first or last real token, or its blank slot."""
        slot = self.emit("Add", self.starts, self.emit("Sub", self.lengths, 1)) if last else self.starts
        return self.emit("Gather", x, self.emit("Reshape", slot, [-1]))

    def _within(self, causal: bool) -> Value:
        emit = self.emit
        visible = emit("Or", self.real_keys, emit("GreaterOrEqual", self._queries, self._wide_lengths))
        return emit("And", visible, emit("LessOrEqual", self.columns, self._queries)) if causal else visible

    @cached_property
    def real_keys(self) -> Value:
        """bool [batch, 1, 1, keys]. Emitted twice in different ranks, it fails TensorRT-RTX 1.7's build."""
        return self.emit("Less", self.columns, self._wide_lengths)

    @cached_property
    def _wide_lengths(self) -> Value:
        return self.emit("Unsqueeze", self.lengths, [2, 3])

    @cached_property
    def distances(self) -> Value:
        return self.emit("Sub", self._queries, self.columns)

    @cached_property
    def _queries(self) -> Value:
        return self.emit("Unsqueeze", self.columns, [1])

    @cached_property
    def flat_lengths(self) -> Value:
        """[batch]: `lengths` as attention kernels take them."""
        return self.emit("Reshape", self.lengths, [-1])

    @cached_property
    def last_keys_and_length(self) -> tuple[Value, Value]:
        last_keys = self.emit("Sub", self.flat_lengths, 1)
        return self.emit("Cast", last_keys, to=INT32), self.emit("Cast", self.row_length, to=INT32)

    @cached_property
    def columns(self) -> Value:
        return self.emit("Range", 0, self.row_length, 1)

    @cached_property
    def _row_slots(self) -> Value:
        """A short row is filled up with its own last token, so that no other row can reach it."""
        return self.emit(
            "Add", self.starts, self.emit("Min", self.columns, self.emit("Sub", self.lengths, 1))
        )


class PackedLayout(BatchLayout):
    """Packed by the caller. An empty row has no slot: it reads the first, and its results go unread."""

    def __init__(
        self,
        emit: GraphBuilder,
        starts: Value,
        counts: Value,
        owners: Value,
        positions: Value,
        sources: Value,
        columns: Value,
    ) -> None:
        super().__init__(emit, emit("Unsqueeze", counts, [1]))
        self.layout = starts, counts, owners, positions, columns
        self._owners, self._positions, self._sources, self.columns = owners, positions, sources, columns
        self.starts = emit("Where", emit("Greater", self.counts, 0), emit("Unsqueeze", starts, [1]), 0)
        self.row_length = emit("Size", columns)

    def pack(self, x: Value, width: int | None) -> Value:
        return self._pick(x, self._sources)

    def unpack(self, x: Value, width: int) -> Value:
        is_real = self.emit("Unsqueeze", self.emit("Less", self.columns, self.counts), [2])
        return self.emit("Where", is_real, self.to_rows(x, width), 0.0)

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit("Gather", x, self._row_slots)

    def from_rows(self, x: Value, width: int) -> Value:
        return self._pick(x, self._positions)

    def positions(self) -> Value:
        return self.emit("Reshape", self._positions, [-1])  # a value of its own, which the IR may name

    def owners(self) -> Value:
        return self._owners

    def _pick(self, x: Value, columns: Value) -> Value:
        pairs = (self.emit("Unsqueeze", each, [1]) for each in (self._owners, columns))
        return self.emit("GatherND", x, self.emit("Concat", *pairs, axis=1))


class MaskLayout(BatchLayout):
    """Worked out in the graph, from the attention mask."""

    def __init__(self, emit: GraphBuilder, real: Value, seen: Value, slots_name: str) -> None:
        """`seen` counts, at each of the caller's positions, the row's real tokens so far."""
        super().__init__(emit, emit("Gather", seen, [-1], axis=1))
        self._real, self._seen, self._slots_name = real, seen, slots_name

    def unpack(self, x: Value, width: int) -> Value:
        return self._gather_or_blank(x, self.slots, (width,))

    @cached_property
    def slots(self) -> Value:
        """[batch, sequence]: the slot of each of the caller's tokens counted from 1, and 0 for padding."""
        slots = self.emit("Where", self._real, self.emit("Add", self.starts, self._seen), 0)
        slots.name = self._slots_name
        return slots

    def _gather_or_blank(self, x: Value, index: Value, token_shape: tuple[int, ...]) -> Value:
        """Rows of x, where index 0 is the blank and index n is row n - 1."""
        return self.emit(
            "Gather", self.emit("Concat", self.emit.zeros((1, *token_shape), like=x), x, axis=0), index
        )


class UnpaddedLayout(MaskLayout):
    """Only real tokens have slots, and rows are as long as the longest real one."""

    def __init__(self, emit: GraphBuilder, mask: Value, slots_name: str) -> None:
        real = emit("Cast", mask, to=BOOL)
        super().__init__(emit, real, emit("CumSum", emit("Cast", real, to=INT64), 1), slots_name)
        self.row_length = emit("ReduceMax", self.lengths, keepdims=0)
        self.starts = emit("CumSum", self.lengths, 0, exclusive=1)
        # An empty row takes its blank from a column of zeros that `pack` appends.
        self._sources = self._coordinates(emit("Concat", real, emit("Equal", self.counts, 0), axis=1))
        self._occupied = emit("Less", self.columns, self.lengths)

    def pack(self, x: Value, width: int | None) -> Value:
        # The CUDA provider cannot Pad integers.
        longer = (
            self.emit("Pad", x, [0, 0, 0, 0, 1, 0])
            if width
            else self.emit("Concat", x, self._zero_column, axis=1)
        )
        return self.emit("GatherND", longer, self._sources)

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit("Gather", x, self._row_slots)

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit("GatherND", x, self._places)

    def positions(self) -> Value:
        return self.emit("Gather", self._places, 1, axis=1)

    def owners(self) -> Value:
        return self.emit("Gather", self._places, 0, axis=1)

    def projections_to_rows(self, projections: Sequence[Value], widths: Sequence[int]) -> list[Value]:
        if len(projections) > 1 or len(set(widths)) > 1:
            return super().projections_to_rows(projections, widths)
        # One copy both parts the three and lays them out, so it costs no more than a Split.
        interleaved = self.emit("Reshape", projections[0], [-1, widths[0]])
        return [self.emit("Gather", interleaved, slots) for slots in self._interleaved_row_slots]

    @cached_property
    def layout(self) -> tuple[Value, ...]:
        """As `PackedLayout` has it."""
        starts = self.emit("Reshape", self.starts, [-1])
        return starts, self.flat_lengths, self.owners(), self.positions(), self.columns

    @cached_property
    def offsets_and_boundaries(self) -> tuple[Value, Value]:
        """In int32: each slot's and then each gap's place in flattened rows, and each row's start."""
        emit, occupied = self.emit, self._occupied
        both = emit("Reshape", emit("Concat", occupied, emit("Not", occupied), axis=0), [-1])
        offsets = emit(
            "Reshape", emit("Mod", emit("NonZero", both), emit("Size", occupied)), emit("Shape", occupied)
        )
        boundaries = emit("Concat", [0], emit("CumSum", self.flat_lengths, 0), axis=0)
        return emit("Cast", offsets, to=INT32), emit("Cast", boundaries, to=INT32)

    @cached_property
    def _places(self) -> Value:
        return self._coordinates(self._occupied)

    @cached_property
    def _zero_column(self) -> Value:
        return self.emit("Min", self.counts, 0)

    @cached_property
    def _interleaved_row_slots(self) -> list[Value]:
        first = self.emit("Mul", self._row_slots, 3)
        return [first, self.emit("Add", first, 1), self.emit("Add", first, 2)]

    def _coordinates(self, chosen: Value) -> Value:
        return self.emit("Transpose", self.emit("NonZero", chosen))


class PaddedLayout(MaskLayout):
    """Every row keeps its length, so no shape depends on the mask's values."""

    def __init__(self, emit: GraphBuilder, mask: Value, slots_name: str) -> None:
        real = emit("Cast", mask, to=BOOL)
        # Counted in fp32, because not every runtime has an integer CumSum.
        seen = emit("Cast", emit("CumSum", emit("Cast", real, to=FLOAT), 1), to=INT64)
        super().__init__(emit, real, seen, slots_name)
        self._shape = emit("Shape", mask)
        self.row_length = emit("Gather", self._shape, 1)
        self.starts = emit("Unsqueeze", emit("Range", 0, emit("Size", mask), self.row_length), [1])
        numbers = emit("Add", self.columns, 1)
        tokens = emit("Where", real, emit("Add", self.starts, numbers), 0)
        # Padding goes after the real tokens in its own order, so no two writes collide.
        after = emit("Add", self.counts, emit("Sub", numbers, seen))
        destinations = emit("Sub", emit("Where", real, seen, after), 1)
        self._sources = emit("Reshape", emit("ScatterElements", tokens, destinations, tokens, axis=1), [-1])

    def pack(self, x: Value, width: int | None) -> Value:
        token_shape = () if width is None else (width,)
        return self._gather_or_blank(self.emit("Reshape", x, [-1, *token_shape]), self._sources, token_shape)

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit("Reshape", x, self.emit("Concat", self._shape, [width], axis=0))

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit("Reshape", x, [-1, width])

    def positions(self) -> Value:
        return self.emit("Reshape", self.emit("Expand", self.columns, self._shape), [-1])

    def owners(self) -> Value:
        return self.emit(
            "Reshape", self.emit("Expand", self.emit("Div", self.starts, self.row_length), self._shape), [-1]
        )
