"""Attention patterns that fold each row into blocks, so that time and memory are linear in its length.

Block sizes are worked out in the graph: a short batch is one block, and costs what plain attention would.
"""

from blockc.frontend.weights import Weight
from blockc.onnx.attention.base import AttentionPattern
from blockc.onnx.attention.layouts import PackedLayout
from blockc.onnx.builder import FLOAT, INT32, INT64, GraphBuilder, Operand, Value
from blockc.spec.model import Sparse

_MIN_BLOCK = 32


class Blocks(AttentionPattern):
    """Each group gathers its queries and keys by their positions. A key past its row's end is never seen."""

    def __init__(self, rows: PackedLayout, queries: Value, keys: Value, places: Value | None = None) -> None:
        """`queries` and `keys` are positions, [batch or 1, blocks, tokens].

        `places` says where each token is among its row's queries. Default: at its position.
        """
        super().__init__(emit := rows.emit)
        self.rows = rows
        self._lengths = emit.Unsqueeze(rows.lengths, [2])
        self._query_tokens, self._key_tokens = self._tokens(queries), self._tokens(keys)
        self._real_queries = emit.Unsqueeze(self._is_real(queries), [1, 3])
        self._real_keys = emit.Unsqueeze(self._is_real(keys), [1, 2])
        by_group = (emit.Flatten(emit.Expand(x, emit.Shape(self._lengths)), axis=2) for x in (queries, keys))
        self.distances = emit.Sub(*map(emit.Unsqueeze, by_group, ([1, 3], [1, 2])))
        per_row = emit.Mul(emit.size(queries, 1), emit.size(queries, 2))
        self._results = emit.Add(emit.Mul(rows.owners, per_row), rows.positions if places is None else places)

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit.Gather(x, self._query_tokens)

    def to_keys(self, x: Value, width: int) -> Value:
        return self.emit.Gather(x, self._key_tokens)

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit.Gather(self.emit.Reshape(x, [-1, width]), self._results)

    def by_position(self, table: Weight) -> Value:
        return self.rows.by_position(table)

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        return self.once(("mask", causal, window), lambda: self._mask(causal, window))

    def _in_window(self, window: int) -> Value:
        return self.emit.Less(self.spans(), window)

    def _mask(self, causal: bool, window: int | None) -> Value:
        emit = self.emit
        mask = emit.And(self._real_keys, self._in_window(window)) if window else self._real_keys
        mask = emit.And(mask, emit.GreaterOrEqual(self.distances, 0)) if causal else mask
        return emit.Or(mask, emit.Not(self._real_queries))

    def _is_real(self, positions: Value) -> Value:
        return self.emit.Flatten(self.emit.Less(positions, self._lengths), axis=2)

    def _tokens(self, positions: Value) -> Value:
        """Past its end a row repeats its last token, so that no other row can reach it."""
        emit = self.emit
        within = emit.Min(positions, emit.Sub(self._lengths, 1))
        return emit.Flatten(emit.Add(emit.Unsqueeze(self.rows.starts, [2]), within), axis=2)


def tiles(emit: GraphBuilder, length: Value, largest: int) -> tuple[Value, Value]:
    """Blocks of equal size that cover the length: their first positions as [1, blocks, 1], and that size."""
    count = _ceil_div(emit, length, largest)
    size = _ceil_div(emit, length, count)
    return emit.Unsqueeze(emit.Mul(emit.arange(count), size), [0, 2]), size


def _ceil_div(emit: GraphBuilder, number: Value, divisor: Operand) -> Value:
    return emit.Add(emit.Div(emit.Sub(number, 1), divisor), 1)


def _runs(emit: GraphBuilder, firsts: Value, size: Operand) -> Value:
    return emit.Add(firsts, emit.arange(size))


def chunks(rows: PackedLayout, largest: int) -> tuple[Blocks, Value]:
    """Blocks that see only themselves, and how many each row has, as [1]."""
    firsts, size = tiles(rows.emit, rows.row_length, largest)
    positions = _runs(rows.emit, firsts, size)
    return Blocks(rows, positions, positions), rows.emit.size(firsts, [1])


def _band(rows: PackedLayout, window: int, causal: bool) -> tuple[Value, Value]:
    emit = rows.emit
    reach = window - 1
    firsts, size = tiles(emit, rows.row_length, max(_MIN_BLOCK, reach // 2))
    keys = emit.Min(emit.Add(size, reach if causal else 2 * reach), rows.row_length)
    first_keys = emit.Max(emit.Min(emit.Sub(firsts, reach), emit.Sub(rows.row_length, keys)), 0)
    return _runs(emit, firsts, size), _runs(emit, first_keys, keys)


def banded(rows: PackedLayout, window: int, causal: bool) -> Blocks:
    return Blocks(rows, *_band(rows, window, causal))


class Overlapping(Blocks):
    """For a causal kernel with a window of its own: each block starts with the end of the one before."""

    def __init__(self, rows: PackedLayout, window: int) -> None:
        emit = rows.emit
        reach = window - 1
        new = emit.Max(emit.Sub(rows.row_length, reach), 1)
        firsts, step = tiles(emit, new, max(4 * _MIN_BLOCK, 2 * reach))
        size = emit.Min(emit.Add(step, reach), rows.row_length)
        positions = _runs(emit, firsts, size)
        block = emit.Div(emit.Max(emit.Sub(rows.positions, reach), 0), step)
        super().__init__(rows, positions, positions, emit.Add(rows.positions, emit.Mul(block, reach)))
        last_keys = emit.Expand(emit.Sub(size, 1), emit.size(self._query_tokens, [0]))
        self.last_keys_and_length = emit.Cast(last_keys, to=INT32), emit.Cast(size, to=INT32)


class GlobalQueries(Blocks):
    """A few queries of each row, which see the whole row."""

    def __init__(self, rows: PackedLayout, queries: Value, ranks: Value, count: int) -> None:
        """`ranks` gives each token's place among the `count` queries, and anything for other tokens."""
        emit = rows.emit
        places = emit.Max(emit.Min(ranks, count - 1), 0)
        super().__init__(rows, queries, emit.Unsqueeze(rows.columns, [0, 1]), places)
        self._real_keys = rows.real_keys

    def to_keys(self, x: Value, width: int) -> Value:
        return self.rows.to_rows(x, width)


class GlobalTokens:
    """Longformer's global tokens, from each token's mark."""

    def __init__(self, rows: PackedLayout, marks: Value, limit: int) -> None:
        emit = rows.emit
        self.is_global = emit.Greater(emit.Unsqueeze(marks, [1]), 0)
        """[tokens, 1]"""
        marked = rows.to_rows(emit.Cast(self.is_global, to=FLOAT), 1)
        seen = emit.Sub(emit.Cast(emit.CumSum(marked, 1), to=INT64), 1)
        # Each global token writes its position at its rank. All others write to a spare place at the end.
        places = emit.Flatten(emit.Where(emit.Greater(marked, 0.0), emit.Min(seen, limit), limit), axis=1)
        none = emit.Expand(rows.lengths, [1, limit + 1])
        listed = emit.ScatterElements(none, places, emit.Expand(rows.columns, emit.Shape(places)), axis=1)
        self.positions = emit.Gather(listed, emit.Unsqueeze(emit.arange(limit), [0]), axis=1)
        """[batch, 1, limit]. Places that no token takes hold a position past the row."""
        ranks = rows.from_rows(seen, 1)
        self.has_room = emit.Less(ranks, limit)
        self.queries = GlobalQueries(rows, self.positions, emit.Reshape(ranks, [-1]), limit)


class BandAndGlobalTokens(Blocks):
    """A window's keys, and then the global ones."""

    def __init__(self, rows: PackedLayout, window: int, tokens: GlobalTokens, limit: int) -> None:
        emit = rows.emit
        queries, band = _band(rows, window, causal=False)
        groups = emit.Concat(emit.size(rows.lengths, [0]), emit.size(band, [1]), [1], axis=0)
        keys = emit.Concat(emit.Expand(band, groups), emit.Expand(tokens.positions, groups), axis=2)
        super().__init__(rows, queries, keys)
        size = emit.size(band, 2)
        self._in_band = emit.Less(emit.arange(emit.Add(size, limit)), size)

    def _in_window(self, window: int) -> Value:
        """A global key inside the window counts once, in the band."""
        return self.emit.Not(self.emit.Xor(super()._in_window(window), self._in_band))


def block_sparse(rows: PackedLayout, sparse: Sparse, max_length: int) -> Blocks:
    """BigBird's window, global and random blocks."""
    emit = rows.emit
    size = sparse.size
    count = _ceil_div(emit, rows.row_length, size)
    own = emit.Unsqueeze(emit.arange(count), [0, 2])
    groups = emit.Concat(emit.size(rows.lengths, [0]), emit.Unsqueeze(count, [0]), [1], axis=0)
    near = emit.Add(own, list(range(-sparse.window_blocks, sparse.window_blocks + 1)))

    # A block that lies before the row, or is seen already, moves past the row's end.
    def unless_near(blocks: Operand) -> Value:
        is_near = emit.LessOrEqual(emit.Abs(emit.Sub(blocks, own)), sparse.window_blocks)
        return emit.Where(is_near, count, blocks)

    parts = [emit.Where(emit.Less(near, 0), count, near)]
    if sparse.global_blocks:
        parts.append(unless_near(list(range(sparse.global_blocks))))
    table = [sparse.draws(block) for block in range(-(-max_length // size))]
    choices = emit.Unsqueeze(_ceil_div(emit, rows.lengths, size), [2])
    picks: list[Value] = []
    for column in zip(*table, strict=True):
        pick = emit.Mod(emit.Gather(list(column), own), choices)
        is_seen = emit.Less(pick, sparse.global_blocks)
        for earlier in picks:
            is_seen = emit.Or(is_seen, emit.Equal(pick, earlier))
        picks.append(pick)
        parts.append(emit.Where(is_seen, count, unless_near(pick)))
    blocks = emit.Concat(*(emit.Expand(part, groups) for part in parts), axis=2)
    keys = emit.Reshape(_runs(emit, emit.Unsqueeze(emit.Mul(blocks, size), [3]), size), [0, 0, -1])
    return Blocks(rows, _runs(emit, emit.Mul(own, size), size), keys)
