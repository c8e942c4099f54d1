"""The arrangement of a decoding step, and the caches that it reads and updates."""

from functools import cached_property

import onnx_ir as ir

from blockc.ir import ops
from blockc.lowering.arrangement import Arrangement
from blockc.lowering.emitter import INT32, Emitter, Value

_PARTS = ("key", "value")


class ResumedArrangement(Arrangement):
    """No token is padding, so slots and rows are the same memory. The keys are the whole cache."""

    def __init__(self, emit: Emitter, tokens: Value, past_lengths: Value) -> None:
        super().__init__(emit)
        self._past_lengths, self._shape = past_lengths, emit("Shape", tokens)
        self._count = emit("Gather", self._shape, 1)

    def pack(self, x: Value, width: int | None) -> Value:
        return self.emit("Reshape", x, [-1])

    def to_rows(self, x: Value, width: int) -> Value:
        shape = self.once(("rows", width), lambda: self.emit("Concat", self._shape, [width], axis=0))
        return self.emit("Reshape", x, shape)

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit("Reshape", x, [-1, width])

    def positions(self) -> Value:
        return self.emit("Reshape", self._queries, [-1])

    def open_caches(self, op: ops.Attention) -> list[Value]:
        """The layer's keys and values as new inputs of the graph, [batch, heads, capacity, head size]."""
        assert op.cache
        shape: list[int | str] = [ops.BATCH, op.kv_heads, op.cache.capacity or "capacity", op.head_size]
        caches = [
            ir.val(f"past_key_values.{op.cache.layer}.{part}", self.emit.dtype, shape) for part in _PARTS
        ]
        self.emit.graph.inputs.extend(caches)
        self._any_cache = caches[0]
        return caches

    def close_caches(self, pasts: list[Value], presents: list[Value]) -> None:
        for past, present in zip(pasts, presents, strict=True):
            present.name = str(past.name).replace("past_key_values", "present")
            present.type, present.shape = past.type, past.shape
            self.emit.caches.append((past, present))

    def append(self, op: ops.Attention, key: Value, value: Value) -> list[Value]:
        """The caches with these [batch, heads, tokens, head size] written behind what they hold."""
        emit, pasts = self.emit, self.open_caches(op)
        pairs = zip(pasts, (key, value), strict=True)
        if emit.opset >= 24:
            presents = [emit("TensorScatter", past, new, self._past_lengths) for past, new in pairs]
        else:
            places = self.once(
                ("places", op.kv_heads, op.head_size),
                lambda: emit("Expand", self._queries, emit("Shape", key)),
            )
            presents = [emit("ScatterElements", past, places, new, axis=2) for past, new in pairs]
        self.close_caches(pasts, presents)
        return presents

    @cached_property
    def last_keys_and_length(self) -> tuple[Value, Value]:
        emit = self.emit
        lengths = emit("Add", self._past_lengths, self._count)
        longest = emit("ReduceMax", lengths, keepdims=0)
        return emit("Cast", emit("Sub", lengths, 1), to=INT32), emit("Cast", longest, to=INT32)

    def _within(self, causal: bool) -> Value:
        return self.emit("GreaterOrEqual", self._distances, 0)

    @cached_property
    def _distances(self) -> Value:
        capacity = self.emit("Gather", self.emit("Shape", self._any_cache), 2)
        return self.emit("Sub", self._queries, self.emit("Range", 0, capacity, 1))

    @cached_property
    def _queries(self) -> Value:
        """[batch, 1, tokens, 1]: each new token's position."""
        emit = self.emit
        steps = emit("Unsqueeze", emit("Range", 0, self._count, 1), [1])
        return emit("Add", emit("Unsqueeze", self._past_lengths, [1, 2, 3]), steps)
