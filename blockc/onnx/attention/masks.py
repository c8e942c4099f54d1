"""Pairings of whole rows: with a memory, or under a call's own mask."""

import math

from blockc.ir import ops
from blockc.onnx.attention.layouts import BatchLayout
from blockc.onnx.attention.pattern import OnRows
from blockc.onnx.builder import FLOAT, Value

# This far below a query's highest offset a key has no weight, and fp16 still holds the number.
_LOWEST_OFFSET = -3e4


class _Rows(OnRows[BatchLayout]):
    """A query that sees no key is shown some, since runtimes disagree on that case, and then gets zeros."""

    _sees: Value
    """It broadcasts to [batch, queries, 1]."""
    _visible: Value

    def from_rows(self, x: Value, width: int) -> Value:
        return self.rows.from_rows(self.emit("Where", self._sees, x, 0.0), width)

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        return self._visible


class CrossAttention(_Rows):
    def __init__(self, rows: BatchLayout, memory: BatchLayout) -> None:
        super().__init__(rows)
        emit, self._memory = self.emit, memory
        self._sees = emit("Greater", emit("Unsqueeze", memory.counts, [2]), 0)
        queries = emit("Shape", emit("Unsqueeze", rows.columns, [1]))
        lengths = emit("Expand", emit("Unsqueeze", memory.lengths, [2, 3]), queries)
        self._visible = emit("Less", memory.columns, lengths)

    def to_keys(self, x: Value, width: int) -> Value:
        return self._memory.to_rows(x, width)


class Masked(_Rows):
    def __init__(self, rows: BatchLayout, mask: Value, causal: bool, window: int | None) -> None:
        """`mask` is additive, in the caller's view."""
        super().__init__(rows)
        emit, shape = self.emit, self.emit("Shape", mask)
        length, everywhere = emit("Gather", shape, 1), emit("Gather", shape, [0, 1])
        places = rows.pack(emit("Expand", emit("Range", 0, length, 1), everywhere), None)
        places = rows.to_rows(emit("Unsqueeze", places, [1]), 1)
        firsts = emit("Unsqueeze", emit("Mul", emit("Range", 0, emit("Gather", shape, 0), 1), length), [1, 2])
        index = emit(
            "Add", emit("Mul", emit("Add", firsts, places), length), emit("Transpose", places, perm=[0, 2, 1])
        )
        offsets = emit("Gather", emit("Reshape", mask, [-1]), emit("Unsqueeze", index, [1]))
        real = emit("Less", emit("Unsqueeze", rows.columns, [1]), emit("Unsqueeze", rows.counts, [2, 3]))
        visible = emit(
            "And", emit("And", rows.attention_mask(causal, window), real), emit("Greater", offsets, -math.inf)
        )
        sees = emit(
            "Greater", emit.reduce("ReduceMax", emit("Cast", visible, to=FLOAT), 3, keepdims=True), 0.0
        )
        # Softmax ignores a shift. Without it, a row of -1e9 would round the scores away.
        highest = emit.reduce("ReduceMax", emit("Where", visible, offsets, -math.inf), 3, keepdims=True)
        self._offsets = emit(
            "Where", visible, emit("Max", emit("Sub", offsets, highest), _LOWEST_OFFSET), 0.0
        )
        self._visible, self._sees = emit("Or", visible, emit("Not", sees)), emit("Gather", sees, 0, axis=1)

    def attention_bias(self, op: ops.Attention) -> Value:
        alibi = self.rows.attention_bias(op)
        return (
            self._offsets
            if alibi is None
            else self.once(alibi, lambda: self.emit("Add", alibi, self._offsets))
        )
