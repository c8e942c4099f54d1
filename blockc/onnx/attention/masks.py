"""Attention patterns of whole rows: on a memory, or under a call's own mask."""

import math

from blockc.ir import ops
from blockc.onnx.attention.base import OnRows
from blockc.onnx.attention.layouts import PackedLayout
from blockc.onnx.builder import FLOAT, Value

# This far below a query's highest bias a key has no weight, and fp16 still holds the number.
_MIN_BIAS = -3e4


class _MayBeBlind(OnRows[PackedLayout]):
    """A query that sees no key is shown some, since runtimes disagree on that case, and then gets zeros."""

    _sees_a_key: Value
    """It broadcasts to [batch, queries, 1]."""
    _mask: Value

    def from_rows(self, x: Value, width: int) -> Value:
        return self.rows.from_rows(self.emit.Where(self._sees_a_key, x, 0.0), width)

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        return self._mask


class CrossAttention(_MayBeBlind):
    def __init__(self, rows: PackedLayout, memory: PackedLayout) -> None:
        super().__init__(rows)
        emit = self.emit
        self._memory = memory
        self._sees_a_key = emit.Greater(emit.Unsqueeze(memory.counts, [2]), 0)
        queries = emit.Shape(emit.Unsqueeze(rows.columns, [1]))
        self._mask = emit.Less(memory.columns, emit.Expand(emit.Unsqueeze(memory.lengths, [2, 3]), queries))

    def to_keys(self, x: Value, width: int) -> Value:
        return self._memory.to_rows(x, width)


class Masked(_MayBeBlind):
    def __init__(self, rows: PackedLayout, mask: Value, causal: bool, window: int | None) -> None:
        """`mask` is additive, and in the caller's view."""
        super().__init__(rows)
        emit = self.emit
        self.distances = rows.distances
        length = emit.size(mask, 1)
        sources = rows.pack(emit.Expand(emit.arange(length), emit.size(mask, [0, 1])), None)
        sources = rows.to_rows(emit.Unsqueeze(sources, [1]), 1)
        firsts = emit.Unsqueeze(emit.Mul(emit.arange(emit.size(mask, 0)), length), [1, 2])
        index = emit.Add(emit.Mul(emit.Add(firsts, sources), length), emit.Transpose(sources, perm=[0, 2, 1]))
        bias = emit.Gather(emit.Reshape(mask, [-1]), emit.Unsqueeze(index, [1]))
        real = emit.Less(emit.Unsqueeze(rows.columns, [1]), emit.Unsqueeze(rows.counts, [2, 3]))
        visible = emit.And(emit.And(rows.attention_mask(causal, window), real), emit.Greater(bias, -math.inf))
        sees = emit.Greater(emit.reduce("ReduceMax", emit.Cast(visible, to=FLOAT), 3, keepdims=True), 0.0)
        # Softmax ignores a shift. Without it, a row of -1e9 would round the scores away.
        highest = emit.reduce("ReduceMax", emit.Where(visible, bias, -math.inf), 3, keepdims=True)
        self._bias = emit.Where(visible, emit.Max(emit.Sub(bias, highest), _MIN_BIAS), 0.0)
        self._mask = emit.Or(visible, emit.Not(sees))
        self._sees_a_key = emit.Gather(sees, 0, axis=1)

    def attention_bias(self, op: ops.Attention) -> Value:
        own = self.rows.attention_bias(op)
        return self._bias if own is None else self.once(own, lambda: self.emit.Add(own, self._bias))
