"""The token layout of a decoding step, and the patterns by which it reads its caches."""

from collections.abc import Sequence

from blockc.bundle.signature import KEYS_PER_BLOCK
from blockc.ir import ops
from blockc.onnx.attention.base import OnRows
from blockc.onnx.attention.layouts import TokenLayout
from blockc.onnx.builder import INT32, GraphBuilder, Value
from blockc.onnx.rules import Lowering


class DecodeLayout(TokenLayout):
    """No token is padding, so tokens and rows are the same memory. The keys are the whole cache."""

    def __init__(
        self, emit: GraphBuilder, tokens: Value, past_lengths: Value, key_blocks: Value | None = None
    ) -> None:
        super().__init__(emit)
        self._key_blocks = key_blocks
        self.past_lengths = past_lengths
        self._shape = emit.Shape(tokens)
        self.count = emit.Gather(self._shape, 1)
        """The new tokens in each row."""
        self.queries = emit.Add(
            emit.Unsqueeze(past_lengths, [1, 2, 3]), emit.Unsqueeze(emit.arange(self.count), [1])
        )
        """[batch, 1, tokens, 1]: each new token's position."""
        self.positions = emit.Reshape(self.queries, [-1])
        self.last_positions = emit.Reshape(emit.Gather(self.queries, -1, axis=2), [-1])
        """[batch]. Unlike a sum with `count`, it needs no copy from the host."""
        rows = emit.Unsqueeze(emit.arange(emit.Gather(self._shape, 0)), [1])
        self.owners = emit.Reshape(emit.Expand(rows, self._shape), [-1])
        lengths = emit.Add(past_lengths, self.count)
        longest = emit.Cast(emit.ReduceMax(lengths, keepdims=0), to=INT32)
        self.last_keys_and_length = emit.Cast(emit.Sub(lengths, 1), to=INT32), longest

    def pack(self, x: Value, width: int | None) -> Value:
        return self.emit.Reshape(x, [-1])

    def to_rows(self, x: Value, width: int) -> Value:
        shape = self.once(("rows", width), lambda: self.emit.Concat(self._shape, [width], axis=0))
        return self.emit.Reshape(x, shape)

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit.Reshape(x, [-1, width])

    def append(self, to: Lowering, op: ops.Attention, new: Sequence[Value]) -> Sequence[Value]:
        """Writes keys and values, [batch, heads, tokens, head size], behind what the node's caches hold."""
        emit = self.emit
        pairs = zip(to.past, new, strict=True)
        if emit.opset >= 24:
            to.present = [emit.TensorScatter(past, x, self.past_lengths) for past, x in pairs]
        else:
            key = "places", op.kv_heads, op.head_size
            places = self.once(key, lambda: emit.Expand(self.queries, emit.Shape(new[0])))
            to.present = [emit.ScatterElements(past, places, x, axis=2) for past, x in pairs]
        return to.present

    def read(self, op: ops.Attention, caches: Sequence[Value]) -> Sequence[Value]:
        """The keys and values for a kernel. The first call also learns the caches' capacity."""
        emit = self.emit
        if (blocks := self._key_blocks) is not None:
            end = self.once("keys", lambda: emit.Mul(emit.Shape(blocks), KEYS_PER_BLOCK))
            caches = [emit.Slice(cache, [0], end, [2]) for cache in caches]
        self.distances = self.once(
            "distances", lambda: emit.Sub(self.queries, emit.arange(emit.size(caches[0], 2)))
        )
        return caches

    def _mask_without_window(self, causal: bool) -> Value:
        return self.emit.GreaterOrEqual(self.distances, 0)


class SlidingWindowCache(OnRows[DecodeLayout]):
    """The part of the cache that a window reaches, so that a step costs the same however long the row."""

    def __init__(self, rows: DecodeLayout, window: int, cache: Value) -> None:
        super().__init__(rows)
        emit = self.emit
        self._batch, self._capacity = emit.size(cache, 0), emit.size(cache, 2)
        count = emit.Min(emit.Add(rows.count, window - 1), self._capacity)
        first = emit.Max(emit.Sub(rows.past_lengths, window - 1), 0)
        self._keys = emit.Add(emit.Unsqueeze(first, [1, 2]), emit.arange(count))
        """[batch, 1, keys]: their positions."""
        self.distances = emit.Sub(rows.queries, emit.Unsqueeze(self._keys, [1]))
        self._mask = emit.And(emit.GreaterOrEqual(self.distances, 0), emit.Less(self.distances, window))

    def read(self, op: ops.Attention, caches: Sequence[Value]) -> Sequence[Value]:
        index = self.once(op.kv_heads, lambda: self._index(op.kv_heads))
        return [self.emit.Gather(self.emit.Reshape(cache, [-1, op.head_size]), index) for cache in caches]

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        return self._mask

    def _index(self, heads: int) -> Value:
        """Sizes enter through `Range` alone. On a GPU, any other operator would copy them from the host."""
        emit = self.emit
        starts = emit.Range(0, emit.Mul(emit.Mul(self._batch, heads), self._capacity), self._capacity)
        return emit.Add(emit.Reshape(starts, [-1, heads, 1]), self._keys)


class CrossAttentionCache(OnRows[DecodeLayout]):
    """A memory's keys and values, which `encode` has computed once and which come as inputs."""

    def __init__(self, rows: DecodeLayout, lengths: Value, cache: Value) -> None:
        super().__init__(rows)
        emit = self.emit
        lengths = emit.Unsqueeze(lengths, [1, 2])
        self._has_memory = emit.Greater(lengths, 0)
        by_query = emit.Expand(emit.Unsqueeze(emit.Max(lengths, 1), [3]), emit.Shape(rows.queries))
        self._mask = emit.Less(emit.arange(emit.size(cache, 2)), by_query)

    def from_rows(self, x: Value, width: int) -> Value:
        return self.rows.from_rows(self.emit.Where(self._has_memory, x, 0.0), width)

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        return self._mask
