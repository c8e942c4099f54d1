"""The padding rule, inside the graph: index arithmetic done once and shared by all layers.

Three views of a batch appear here. The caller's is [batch, sequence] with padding anywhere.
*Slots* are the rows of the matrix that per-token operators work on. *Rows* are [batch, length]
with real tokens on the left, which is what attention kernels need.

Padding is never multiplied by zero: it is left behind by a Gather, so NaN in it harms nothing.
A row with no real token gets one blank slot, so that no kernel meets an empty row or batch.
"""

from functools import cached_property

import numpy as np

from blockc.lowering.emitter import BOOL, FLOAT, INT64, Emitter, Value


class Arrangement:
    """Every row keeps its length, so all shapes follow from the input's shape."""

    def __init__(self, emit: Emitter, mask: Value) -> None:
        self.emit = emit
        self._shape = emit("Shape", mask)
        self._size = emit("Size", mask)
        self._real = emit("Cast", mask, to=BOOL)
        # Counted in fp32, because not every runtime has an integer CumSum.
        ones = emit("Cast", self._real, to=FLOAT)
        self._seen = emit("Cast", emit("CumSum", ones, 1), to=INT64)
        self.counts = emit("Gather", self._seen, [-1], axis=1)
        """[batch, 1]: the real tokens of each row."""
        self.lengths = emit("Max", self.counts, 1)
        """[batch, 1]: the same, but at least 1."""
        self._visible: dict[tuple[bool, int | None], Value] = {}

    def pack(self, x: Value, blank: np.ndarray) -> Value:
        """`blank` is one token's worth of zeros, with a leading axis of 1."""
        flat = self.emit("Reshape", x, [-1, *blank.shape[1:]])
        return self._gather_or_blank(flat, self._sources, blank)

    def unpack(self, x: Value, width: int) -> Value:
        return self._gather_or_blank(x, self._slots, np.zeros((1, width), np.float32))

    def end_token(self, x: Value, last: bool) -> Value:
        """[batch, width]: each row's first or last real token, or its blank slot."""
        slot = self.emit("Add", self._starts, self.emit("Sub", self.lengths, 1)) if last else self._starts
        return self.emit("Gather", x, self.emit("Reshape", slot, [-1]))

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit("Reshape", x, self.emit("Concat", self._shape, [width], axis=0))

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit("Reshape", x, [-1, width])

    def positions(self) -> Value:
        return self.emit("Reshape", self.emit("Expand", self._columns, self._shape), [-1])

    def visible(self, causal: bool, window: int | None) -> Value:
        """bool [batch, 1, length, length]: the keys that each query sees. None sees nothing at all."""
        if (causal, window) not in self._visible:
            emit, keys = self.emit, self._row_columns
            queries = emit("Unsqueeze", keys, [1])
            lengths = emit("Unsqueeze", self.lengths, [2, 3])
            visible = emit("Or", emit("Less", keys, lengths), emit("GreaterOrEqual", queries, lengths))
            if causal:
                visible = emit("And", visible, emit("LessOrEqual", keys, queries))
            if window:
                visible = emit("And", visible, emit("Less", emit("Abs", emit("Sub", queries, keys)), window))
            self._visible[causal, window] = visible
        return self._visible[causal, window]

    @cached_property
    def flat_lengths(self) -> Value:
        """[batch]: `lengths` as attention kernels take them."""
        return self.emit("Reshape", self.lengths, [-1])

    @cached_property
    def row_length(self) -> Value:
        """Scalar: the second axis of what `to_rows` returns."""
        return self._sequence

    def _gather_or_blank(self, x: Value, index: Value, blank: np.ndarray) -> Value:
        """Rows of x, where index 0 is the blank and index n is row n - 1."""
        return self.emit("Gather", self.emit("Concat", self.emit.constant(blank), x, axis=0), index)

    @cached_property
    def _sequence(self) -> Value:
        return self.emit("Gather", self._shape, 1)

    @cached_property
    def _columns(self) -> Value:
        return self.emit("Range", 0, self._sequence, 1)

    @cached_property
    def _row_columns(self) -> Value:
        return self._columns

    @cached_property
    def _row_offsets(self) -> Value:
        """[batch, 1]: where each of the caller's rows begins once flattened."""
        return self.emit("Unsqueeze", self.emit("Range", 0, self._size, self._sequence), [1])

    @cached_property
    def _starts(self) -> Value:
        """[batch, 1]: each row's first slot."""
        return self._row_offsets

    @cached_property
    def _slots(self) -> Value:
        """[batch, sequence]: the slot of each of the caller's tokens counted from 1, and 0 for padding."""
        return self.emit("Where", self._real, self.emit("Add", self._starts, self._seen), 0)

    @cached_property
    def _aligned_sources(self) -> Value:
        """[batch, sequence]: the caller's tokens counted from 1 and moved left, followed by zeros."""
        emit = self.emit
        numbers = emit("Add", self._columns, 1)
        tokens = emit("Where", self._real, emit("Add", self._row_offsets, numbers), 0)
        # Padding goes after the real tokens in its own order, so no two writes collide.
        after = emit("Add", self.counts, emit("Sub", numbers, self._seen))
        destinations = emit("Sub", emit("Where", self._real, self._seen, after), 1)
        return emit("ScatterElements", tokens, destinations, tokens, axis=1)

    @cached_property
    def _sources(self) -> Value:
        """[slots]: the caller's token that each slot holds counted from 1, and 0 for a blank."""
        return self.emit("Reshape", self._aligned_sources, [-1])


class PackedArrangement(Arrangement):
    """Only real tokens have slots, and rows are as long as the longest real one."""

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit("Gather", x, self._row_slots)

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit("GatherND", x, self._coordinates)

    def positions(self) -> Value:
        return self.emit("Gather", self._coordinates, 1, axis=1)

    @cached_property
    def row_length(self) -> Value:
        return self.emit("ReduceMax", self.lengths, keepdims=0)

    @cached_property
    def _row_columns(self) -> Value:
        return self.emit("Range", 0, self.row_length, 1)

    @cached_property
    def _starts(self) -> Value:
        return self.emit("CumSum", self.lengths, 0, exclusive=1)

    @cached_property
    def _coordinates(self) -> Value:
        """[slots, 2]: the row and position of each slot."""
        return self.emit(
            "Transpose", self.emit("NonZero", self.emit("Less", self._row_columns, self.lengths))
        )

    @cached_property
    def _row_slots(self) -> Value:
        """[batch, length]. A short row repeats its own last token, so that no other row can reach it."""
        position = self.emit("Min", self._row_columns, self.emit("Sub", self.lengths, 1))
        return self.emit("Add", self._starts, position)

    @cached_property
    def _sources(self) -> Value:
        return self.emit("GatherND", self._aligned_sources, self._coordinates)
