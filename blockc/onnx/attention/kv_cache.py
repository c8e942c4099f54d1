"""The arrangement of a decoding step, and the caches that it reads and updates."""

from functools import cached_property

import onnx_ir as ir

from blockc.ir import ops
from blockc.onnx.attention.layouts import TokenLayout
from blockc.onnx.attention.pattern import OnRows
from blockc.onnx.builder import FLOAT, INT32, GraphBuilder, Value

_PARTS = ("key", "value")


class DecodeLayout(TokenLayout):
    """No token is padding, so slots and rows are the same memory. The keys are the whole cache."""

    def __init__(
        self, emit: GraphBuilder, tokens: Value, past_lengths: Value, cache: Value | None = None
    ) -> None:
        """`cache` is for one that opens none itself."""
        super().__init__(emit)
        self._any_cache = cache
        self.past_lengths, self._shape = past_lengths, emit("Shape", tokens)
        self.count = emit("Gather", self._shape, 1)

    def pack(self, x: Value, width: int | None) -> Value:
        return self.emit("Reshape", x, [-1])

    def to_rows(self, x: Value, width: int) -> Value:
        shape = self.once(("rows", width), lambda: self.emit("Concat", self._shape, [width], axis=0))
        return self.emit("Reshape", x, shape)

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit("Reshape", x, [-1, width])

    def positions(self) -> Value:
        return self.emit("Reshape", self.queries, [-1])

    def owners(self) -> Value:
        emit = self.emit
        rows = emit("Unsqueeze", emit("Range", 0, emit("Gather", self._shape, 0), 1), [1])
        return emit("Reshape", emit("Expand", rows, self._shape), [-1])

    def open_state(self, op: ops.LinearAttention) -> Value:
        """The sums over a row's earlier tokens, as a new input of the graph."""
        assert op.cache
        shape: list[int | str] = [ops.BATCH, op.kv_heads, op.head_size, op.head_size + 1]
        self.emit.graph.inputs.append(ir.val(f"past_state.{op.cache.layer}", FLOAT, shape))
        return self.emit.graph.inputs[-1]

    def close_state(self, past: Value, present: Value) -> None:
        present.name, present.type, present.shape = (
            str(past.name).replace("past", "present"),
            past.type,
            past.shape,
        )
        self.emit.states.append((past, present))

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
            presents = [emit("TensorScatter", past, new, self.past_lengths) for past, new in pairs]
        else:
            places = self.once(
                ("places", op.kv_heads, op.head_size),
                lambda: emit("Expand", self.queries, emit("Shape", key)),
            )
            presents = [emit("ScatterElements", past, places, new, axis=2) for past, new in pairs]
        self.close_caches(pasts, presents)
        return presents

    @cached_property
    def last_keys_and_length(self) -> tuple[Value, Value]:
        emit = self.emit
        lengths = emit("Add", self.past_lengths, self.count)
        longest = emit("ReduceMax", lengths, keepdims=0)
        return emit("Cast", emit("Sub", lengths, 1), to=INT32), emit("Cast", longest, to=INT32)

    def _within(self, causal: bool) -> Value:
        return self.emit("GreaterOrEqual", self.distances, 0)

    @cached_property
    def distances(self) -> Value:
        return self.emit("Sub", self.queries, self.emit("Range", 0, self.capacity, 1))

    @cached_property
    def capacity(self) -> Value:
        return self.emit("Gather", self.emit("Shape", self._any_cache), 2)

    @cached_property
    def queries(self) -> Value:
        """[batch, 1, tokens, 1]: each new token's position."""
        emit = self.emit
        steps = emit("Unsqueeze", emit("Range", 0, self.count, 1), [1])
        return emit("Add", emit("Unsqueeze", self.past_lengths, [1, 2, 3]), steps)


class SlidingWindowCache(OnRows[DecodeLayout]):
    """The part of the cache that a window reaches, so that a step costs the same however long the row."""

    def __init__(self, rows: DecodeLayout, window: int) -> None:
        super().__init__(rows)
        self._window = window

    def append(self, op: ops.Attention, key: Value, value: Value) -> list[Value]:
        return self.reached(op, self.rows.append(op, key, value))

    def reached(self, op: ops.Attention, caches: list[Value]) -> list[Value]:
        emit, index = self.emit, self.once(("index", op.kv_heads), lambda: self._index(op.kv_heads))
        return [emit("Gather", emit("Reshape", cache, [-1, op.head_size]), index) for cache in caches]

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        emit, distances = self.emit, self.distances
        return self.once(
            "visible",
            lambda: emit("And", emit("GreaterOrEqual", distances, 0), emit("Less", distances, self._window)),
        )

    @cached_property
    def distances(self) -> Value:
        return self.emit("Sub", self.rows.queries, self.emit("Unsqueeze", self._keys, [1]))

    @cached_property
    def _keys(self) -> Value:
        """[batch, 1, keys]: positions."""
        emit, rows = self.emit, self.rows
        count = emit("Min", emit("Add", rows.count, self._window - 1), rows.capacity)
        first = emit("Max", emit("Sub", emit("Add", rows.past_lengths, rows.count), count), 0)
        return emit("Add", emit("Unsqueeze", first, [1, 2]), emit("Range", 0, count, 1))

    def _index(self, heads: int) -> Value:
        emit, rows = self.emit, self.rows
        every = emit("Range", 0, emit("Mul", emit("Size", rows.past_lengths), heads), 1)
        return emit("Add", emit("Reshape", emit("Mul", every, rows.capacity), [-1, heads, 1]), self._keys)


class CrossAttentionCache(OnRows[DecodeLayout]):
    """A memory's keys and values, which were computed once and come as inputs."""

    def __init__(self, rows: DecodeLayout, lengths: Value) -> None:
        super().__init__(rows)
        self._lengths = self.emit("Unsqueeze", lengths, [1, 2])

    def open_memory(self, op: ops.Attention) -> list[Value]:
        assert op.cache
        shape: list[int | str] = [ops.BATCH, op.kv_heads, ops.MEMORY, op.head_size]
        self._parts = [ir.val(f"memory.{op.cache.layer}.{part}", self.emit.dtype, shape) for part in _PARTS]
        self.emit.graph.inputs.extend(self._parts)
        self.emit.memories.extend(self._parts)
        return self._parts

    def from_rows(self, x: Value, width: int) -> Value:
        has_any = self.once("any", lambda: self.emit("Greater", self._lengths, 0))
        return self.rows.from_rows(self.emit("Where", has_any, x, 0.0), width)

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        return self.once("visible", self._visible)

    def _visible(self) -> Value:
        emit = self.emit
        columns = emit("Range", 0, emit("Gather", emit("Shape", self._parts[0]), 2), 1)
        lengths = emit("Unsqueeze", emit("Max", self._lengths, 1), [3])
        return emit("Less", columns, emit("Expand", lengths, emit("Shape", self.rows.queries)))
