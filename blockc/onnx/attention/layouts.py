"""Token layouts: the index arithmetic between the three views of a batch, done once for all layers.

The caller's view is [batch, sequence], with padding anywhere. Per-token operators work on a matrix of
*tokens*. Attention kernels need *rows*: [batch, length], with each row's real tokens on the left.

Padding is never multiplied by zero. A gather leaves it behind, so NaN in it harms nothing.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockc.frontend.weights import Weight
from blockc.onnx.attention.base import AttentionPattern
from blockc.onnx.builder import BOOL, FLOAT, INT32, INT64, GraphBuilder, Value


class TokenLayout(AttentionPattern):
    """As an attention pattern, it has a group for each row."""

    owners: Value
    """[tokens]: each token's row."""
    positions: Value
    """[tokens]: each token's position in its row."""
    last_keys_and_length: tuple[Value, Value]
    """In int32: each row's last position, and the length of the longest row."""

    @abstractmethod
    def pack(self, x: Value, width: int | None) -> Value:
        """From the caller's view to tokens. The width is None for ids."""

    @abstractmethod
    def _mask_without_window(self, causal: bool) -> Value: ...

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        emit = self.emit
        mask = self.once(("mask", causal), lambda: self._mask_without_window(causal))
        if not window:
            return mask
        return self.once(("mask", causal, window), lambda: emit.And(mask, emit.Less(self.spans(), window)))

    def by_position(self, table: Weight) -> Value:
        positions = self.once("positions", lambda: self.emit.Unsqueeze(self.positions, [0]))
        return self.once(table, lambda: self.emit.Gather(table, positions))


@dataclass(frozen=True)
class Attached:
    rows: TokenLayout
    extra: Any
    """A value, or a memory's layout."""


class PackedLayout(TokenLayout):
    """A batch whose rows may differ in length, from the tensors that `layout_inputs` describes.

    An empty row reads the batch's first token, and its results are discarded.
    """

    def __init__(self, emit: GraphBuilder, *tensors: Value) -> None:
        super().__init__(emit)
        starts, counts, self.owners, self.positions, self._sources, self.columns = tensors
        self.kernel_inputs = starts, counts, self.owners, self.positions, self.columns
        self.row_length = emit.Size(self.columns)
        self.flat_lengths = emit.Max(counts, 1)
        """[batch]: the counts, but at least 1, so that no kernel meets an empty row."""
        self.counts, self.lengths = emit.Unsqueeze(counts, [1]), emit.Unsqueeze(self.flat_lengths, [1])
        self.starts = emit.Where(emit.Greater(self.counts, 0), emit.Unsqueeze(starts, [1]), 0)
        last_keys = emit.Cast(emit.Sub(self.flat_lengths, 1), to=INT32)
        self.last_keys_and_length = last_keys, emit.Cast(self.row_length, to=INT32)
        self.slots = emit.Where(
            emit.Less(self.columns, self.counts), emit.Add(emit.Add(self.starts, 1), self.columns), 0
        )
        """[batch, length]: the tokens that `unpack` gives, counted from 1, and 0 for padding."""
        self._queries = emit.Unsqueeze(self.columns, [1])
        self.distances = emit.Sub(self._queries, self.columns)
        self._wide_lengths = emit.Unsqueeze(self.lengths, [2, 3])
        self.real_keys = emit.Less(self.columns, self._wide_lengths)
        """bool [batch, 1, 1, keys]. Emitted twice in different ranks, it fails TensorRT-RTX 1.7's build."""
        # A short row is filled up with its own last token, so that no other row can reach it.
        self._row_tokens = emit.Add(self.starts, emit.Min(self.columns, emit.Sub(self.lengths, 1)))
        self._places = self._coordinates(self.positions)

    def pack(self, x: Value, width: int | None) -> Value:
        return self.emit.GatherND(x, self._coordinates(self._sources))

    def unpack(self, x: Value, width: int) -> Value:
        """From tokens to [batch, length, width], with zeros at the padding."""
        return self._gather_or_zeros(x, self.slots, (width,))

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit.Gather(x, self._row_tokens)

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit.GatherND(x, self._places)

    def projections_to_rows(self, projections: Sequence[Value], widths: Sequence[int]) -> list[Value]:
        if len(projections) > 1 or len(set(widths)) > 1:
            return super().projections_to_rows(projections, widths)
        # One copy both splits the three and lays them out, so it costs no more than a Split.
        emit = self.emit
        first = self.once("query", lambda: emit.Mul(self._row_tokens, 3))
        others = self.once("key and value", lambda: [emit.Add(first, 1), emit.Add(first, 2)])
        interleaved = emit.Reshape(projections[0], [-1, widths[0]])
        return [emit.Gather(interleaved, index) for index in (first, *others)]

    def token_at(self, x: Value, positions: Value | None) -> Value:
        """[batch, width]: each row's token at its position in [batch, 1], or else its first."""
        index = self.starts if positions is None else self.emit.Add(self.starts, positions)
        return self.emit.Gather(x, self.emit.Reshape(index, [-1]))

    def neighbours(self, x: Value, width: int, count: int) -> Value:
        """[tokens, count, width]: the tokens around each, and zeros beyond its row's ends."""
        emit = self.emit
        wanted = emit.Add(emit.Unsqueeze(self.positions, [1]), [at - count // 2 for at in range(count)])
        starts, lengths = (emit.Gather(each, self.owners) for each in (self.starts, self.lengths))
        is_inside = emit.And(emit.GreaterOrEqual(wanted, 0), emit.Less(wanted, lengths))
        return self._gather_or_zeros(
            x, emit.Where(is_inside, emit.Add(emit.Add(starts, 1), wanted), 0), (width,)
        )

    def _mask_without_window(self, causal: bool) -> Value:
        emit = self.emit
        mask = emit.Or(self.real_keys, emit.GreaterOrEqual(self._queries, self._wide_lengths))
        return emit.And(mask, emit.LessOrEqual(self.columns, self._queries)) if causal else mask

    def _coordinates(self, columns: Value) -> Value:
        return self.emit.Concat(*(self.emit.Unsqueeze(x, [1]) for x in (self.owners, columns)), axis=1)

    def _gather_or_zeros(self, x: Value, index: Value, token_shape: tuple[int, ...]) -> Value:
        """Rows of x, where index 0 gives zeros and index n gives row n - 1."""
        assert x.dtype is not None
        zeros = self.emit.constant(np.zeros((1, *token_shape), x.dtype.numpy()))
        return self.emit.Gather(self.emit.Concat(zeros, x, axis=0), index)


class MaskLayout(PackedLayout):
    """The same layout, worked out in the graph from an attention mask.

    A token whose source lies past the mask's last column is a blank, which `pack` fills with zeros.
    """

    def __init__(self, emit: GraphBuilder, mask: Value) -> None:
        self._real = emit.Cast(mask, to=BOOL)
        self._width = emit.size(mask, 1)
        # Counted in fp32, because not every runtime has an integer CumSum.
        self._seen = emit.Cast(emit.CumSum(emit.Cast(self._real, to=FLOAT), 1), to=INT64)
        counts = emit.Gather(self._seen, -1, axis=1)
        starts, *others = self._arrange(emit, counts)
        super().__init__(emit, starts, counts, *others)
        self.slots = emit.Where(self._real, emit.Add(self.starts, self._seen), 0)

    def pack(self, x: Value, width: int | None) -> Value:
        emit = self.emit
        token_shape = () if width is None else (width,)
        flat = emit.Add(emit.Mul(self.owners, self._width), emit.Add(self._sources, 1))
        index = emit.Where(emit.Less(self._sources, self._width), flat, 0)
        return self._gather_or_zeros(emit.Reshape(x, [-1, *token_shape]), index, token_shape)

    def _arrange(self, emit: GraphBuilder, counts: Value) -> list[Value]:
        """The starts, owners, positions, sources and columns. An empty row gets one blank token."""
        lengths = emit.Max(counts, 1)
        starts = emit.CumSum(lengths, 0, exclusive=1)
        found = emit.NonZero(emit.Concat(self._real, emit.Unsqueeze(emit.Equal(counts, 0), [1]), axis=1))
        owners, sources = emit.Gather(found, 0), emit.Gather(found, 1)
        positions = emit.Sub(emit.arange(emit.Size(owners)), emit.Gather(starts, owners))
        return [starts, owners, positions, sources, emit.arange(emit.ReduceMax(lengths, keepdims=0))]


class PaddedMaskLayout(MaskLayout):
    """Padding stays, as blank tokens after each row's real ones, so no shape depends on the mask's values."""

    def _arrange(self, emit: GraphBuilder, counts: Value) -> list[Value]:
        self._shape = shape = emit.Shape(self._real)
        columns = emit.arange(self._width)
        rows = emit.arange(emit.Gather(shape, 0))
        # Padding keeps its own order, so no two writes collide.
        after = emit.Add(emit.Unsqueeze(counts, [1]), emit.Sub(columns, self._seen))
        destinations = emit.Where(self._real, emit.Sub(self._seen, 1), after)
        picked = emit.Where(self._real, columns, self._width)
        sources = emit.ScatterElements(picked, destinations, picked, axis=1)
        by_token = emit.Expand(emit.Unsqueeze(rows, [1]), shape), emit.Expand(columns, shape), sources
        return [emit.Mul(rows, self._width), *(emit.Reshape(x, [-1]) for x in by_token), columns]

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit.Reshape(x, self.emit.Concat(self._shape, [width], axis=0))

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit.Reshape(x, [-1, width])

    projections_to_rows = AttentionPattern.projections_to_rows
