"""Pairings that fold each row into blocks, so that time and memory grow with its length and no faster.

Block sizes are worked out in the graph: a short batch is one block, and costs what plain attention would.
"""

from functools import cached_property

from blockc.frontend.weights import Weight
from blockc.onnx.attention.layouts import BatchLayout
from blockc.onnx.attention.pattern import AttentionPattern
from blockc.onnx.builder import FLOAT, INT32, INT64, GraphBuilder, Operand, Value
from blockc.spec.model import Sparse

_SMALLEST_BLOCK = 32


class Blocks(AttentionPattern):
    """Each group gathers its queries and keys by their positions. One past its row's end is never seen."""

    def __init__(self, rows: BatchLayout, queries: Value, keys: Value) -> None:
        """Both are [batch or 1, blocks, tokens]."""
        super().__init__(rows.emit)
        self.rows, self._queries, self._keys = rows, queries, keys
        self._lengths = self.emit("Unsqueeze", rows.lengths, [2])

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit("Gather", x, self._slots(self._queries))

    def to_keys(self, x: Value, width: int) -> Value:
        return self.emit("Gather", x, self._slots(self._keys))

    def from_rows(self, x: Value, width: int) -> Value:
        return self.emit("Gather", self.emit("Reshape", x, [-1, width]), self._results)

    def by_position(self, table: Weight) -> Value:
        return self.rows.by_position(table)

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        return self.once(("visible", causal, window), lambda: self._visible(causal, window))

    @cached_property
    def distances(self) -> Value:
        queries, keys = (self._by_group(positions) for positions in (self._queries, self._keys))
        return self.emit("Sub", self.emit("Unsqueeze", queries, [1, 3]), self.emit("Unsqueeze", keys, [1, 2]))

    def _places(self) -> Value:
        """[slots]: where each slot is among its row's queries."""
        return self.rows.positions()

    def _near(self, window: int) -> Value:
        return self.emit("Less", self.spans, window)

    def _visible(self, causal: bool, window: int | None) -> Value:
        emit, real_keys = self.emit, self._real_keys()
        real_queries = emit("Unsqueeze", self._is_real(self._queries), [1, 3])
        visible = emit("And", real_keys, self._near(window)) if window else real_keys
        visible = emit("And", visible, emit("GreaterOrEqual", self.distances, 0)) if causal else visible
        return emit("Or", visible, emit("Not", real_queries))

    def _real_keys(self) -> Value:
        return self.emit("Unsqueeze", self._is_real(self._keys), [1, 2])

    def _is_real(self, positions: Value) -> Value:
        return self.emit("Flatten", self.emit("Less", positions, self._lengths), axis=2)

    def _by_group(self, positions: Value) -> Value:
        return self.emit("Flatten", self.emit("Expand", positions, self.emit("Shape", self._lengths)), axis=2)

    def _slots(self, positions: Value) -> Value:
        """Past its end a row repeats its last token, so that no other row can reach it."""

        def slots() -> Value:
            emit = self.emit
            within = emit("Min", positions, emit("Sub", self._lengths, 1))
            return emit("Flatten", emit("Add", emit("Unsqueeze", self.rows.starts, [2]), within), axis=2)

        return self.once(positions, slots)

    @cached_property
    def _results(self) -> Value:
        emit, shape = self.emit, self.emit("Shape", self._queries)
        per_row = emit("Mul", emit("Gather", shape, 1), emit("Gather", shape, 2))
        return emit("Add", emit("Mul", self.rows.owners(), per_row), self._places())


def tiles(emit: GraphBuilder, length: Value, largest: int) -> tuple[Value, Value]:
    """Blocks of equal size that cover the length: their first positions as [1, blocks, 1], and that size."""
    count = _divided_up(emit, length, largest)
    size = _divided_up(emit, length, count)
    return emit("Unsqueeze", emit("Mul", emit("Range", 0, count, 1), size), [0, 2]), size


def _divided_up(emit: GraphBuilder, number: Value, divisor: Operand) -> Value:
    return emit("Add", emit("Div", emit("Sub", number, 1), divisor), 1)


def _runs(emit: GraphBuilder, firsts: Value, size: Operand) -> Value:
    return emit("Add", firsts, emit("Range", 0, size, 1))


def chunks(rows: BatchLayout, largest: int) -> tuple[Blocks, Value]:
    """Blocks that see only themselves, and as [1] how many a row has."""
    emit = rows.emit
    firsts, size = tiles(emit, rows.row_length, largest)
    positions = _runs(emit, firsts, size)
    return Blocks(rows, positions, positions), emit("Gather", emit("Shape", firsts), [1])


def _band(rows: BatchLayout, window: int, causal: bool) -> tuple[Value, Value]:
    emit, reach, length = rows.emit, window - 1, rows.row_length
    firsts, size = tiles(emit, length, max(_SMALLEST_BLOCK, reach // 2))
    keys = emit("Min", emit("Add", size, reach if causal else 2 * reach), length)
    first_keys = emit("Max", emit("Min", emit("Sub", firsts, reach), emit("Sub", length, keys)), 0)
    return _runs(emit, firsts, size), _runs(emit, first_keys, keys)


def banded(rows: BatchLayout, window: int, causal: bool) -> Blocks:
    return Blocks(rows, *_band(rows, window, causal))


class Overlapping(Blocks):
    """For a causal kernel with a window of its own: each block starts with the last one's end."""

    def __init__(self, rows: BatchLayout, window: int) -> None:
        emit, self._reach = rows.emit, window - 1
        new = emit("Max", emit("Sub", rows.row_length, self._reach), 1)
        firsts, self._step = tiles(emit, new, max(4 * _SMALLEST_BLOCK, 2 * self._reach))
        self._size = emit("Min", emit("Add", self._step, self._reach), rows.row_length)
        positions = _runs(emit, firsts, self._size)
        super().__init__(rows, positions, positions)

    @cached_property
    def last_keys_and_length(self) -> tuple[Value, Value]:
        emit = self.emit
        groups = emit("Gather", emit("Shape", self._slots(self._queries)), [0])
        last_keys = emit("Expand", emit("Sub", self._size, 1), groups)
        return emit("Cast", last_keys, to=INT32), emit("Cast", self._size, to=INT32)

    def _places(self) -> Value:
        emit, positions = self.emit, self.rows.positions()
        block = emit("Div", emit("Max", emit("Sub", positions, self._reach), 0), self._step)
        return emit("Add", positions, emit("Mul", block, self._reach))


class GlobalQueries(Blocks):
    """A few queries of each row, which see all of it."""

    def __init__(self, rows: BatchLayout, queries: Value, ranks: Value, count: int) -> None:
        """`ranks` gives each slot's place among the `count` queries. It is junk for any other slot."""
        super().__init__(rows, queries, rows.emit("Unsqueeze", rows.columns, [0, 1]))
        self._ranks, self._count = ranks, count

    def to_keys(self, x: Value, width: int) -> Value:
        return self.rows.to_rows(x, width)

    def _real_keys(self) -> Value:
        return self.rows.real_keys

    def _places(self) -> Value:
        return self.emit("Max", self.emit("Min", self._ranks, self._count - 1), 0)


class GlobalTokens:
    """Longformer's global tokens."""

    def __init__(self, rows: BatchLayout, mask: Value, most: int) -> None:
        emit, marks = rows.emit, rows.emit("Unsqueeze", rows.pack(mask, None), [1])
        self.is_global = emit("Greater", marks, 0)
        """[slots, 1]"""
        marked = rows.to_rows(emit("Cast", self.is_global, to=FLOAT), 1)
        seen = emit("Sub", emit("Cast", emit("CumSum", marked, 1), to=INT64), 1)
        # Each writes its position at its rank. All other tokens write to a spare place at the end.
        places = emit(
            "Flatten", emit("Where", emit("Greater", marked, 0.0), emit("Min", seen, most), most), axis=1
        )
        none = emit("Expand", rows.lengths, [1, most + 1])
        listed = emit(
            "ScatterElements", none, places, emit("Expand", rows.columns, emit("Shape", places)), axis=1
        )
        self.positions = emit("Gather", listed, emit("Unsqueeze", emit("Range", 0, most, 1), [0]), axis=1)
        """[batch, 1, most]. Those that are left over lie past the row."""
        ranks = rows.from_rows(seen, 1)
        self.has_room = emit("Less", ranks, most)
        self.leaders = GlobalQueries(rows, self.positions, emit("Reshape", ranks, [-1]), most)


class BandAndGlobalTokens(Blocks):
    """A window's keys, and then the global ones."""

    def __init__(self, rows: BatchLayout, window: int, marks: GlobalTokens, most: int) -> None:
        emit, (queries, band) = rows.emit, _band(rows, window, causal=False)
        groups = emit(
            "Concat",
            emit("Gather", emit("Shape", rows.lengths), [0]),
            emit("Gather", emit("Shape", band), [1]),
            [1],
            axis=0,
        )
        keys = emit("Concat", emit("Expand", band, groups), emit("Expand", marks.positions, groups), axis=2)
        super().__init__(rows, queries, keys)
        size = emit("Gather", emit("Shape", band), 2)
        self._in_band = emit("Less", emit("Range", 0, emit("Add", size, most), 1), size)

    def _near(self, window: int) -> Value:
        """A global key inside the window counts once, in the band."""
        return self.emit("Not", self.emit("Xor", super()._near(window), self._in_band))


def drawn(rows: BatchLayout, sparse: Sparse, longest: int) -> Blocks:
    """BigBird's window, global and random blocks."""
    emit, size = rows.emit, sparse.size
    count = _divided_up(emit, rows.row_length, size)
    own = emit("Unsqueeze", emit("Range", 0, count, 1), [0, 2])
    groups = emit(
        "Concat", emit("Gather", emit("Shape", rows.lengths), [0]), emit("Unsqueeze", count, [0]), [1], axis=0
    )
    near = emit("Add", own, list(range(-sparse.window_blocks, sparse.window_blocks + 1)))

    # A block that lies before the row, or is seen already, moves past the row's end.
    def unless_near(blocks: Operand) -> Value:
        is_near = emit("LessOrEqual", emit("Abs", emit("Sub", blocks, own)), sparse.window_blocks)
        return emit("Where", is_near, count, blocks)

    parts = [emit("Where", emit("Less", near, 0), count, near)]
    if sparse.global_blocks:
        parts.append(unless_near(list(range(sparse.global_blocks))))
    table = [sparse.draws(block) for block in range(-(-longest // size))]
    picks: list[Value] = []
    for column in zip(*table, strict=True):
        choices = rows.once(
            ("blocks", size), lambda: emit("Unsqueeze", _divided_up(emit, rows.lengths, size), [2])
        )
        pick = emit("Mod", emit("Gather", list(column), own), choices)
        is_seen = emit("Less", pick, sparse.global_blocks)
        for earlier in picks:
            is_seen = emit("Or", is_seen, emit("Equal", pick, earlier))
        picks.append(pick)
        parts.append(emit("Where", is_seen, count, unless_near(pick)))
    blocks = emit("Concat", *(emit("Expand", part, groups) for part in parts), axis=2)
    keys = emit("Reshape", _runs(emit, emit("Unsqueeze", emit("Mul", blocks, size), [3]), size), [0, 0, -1])
    return Blocks(rows, _runs(emit, emit("Mul", own, size), size), keys)
