"""Attention with a running softmax (FlashAttention, arXiv 2205.14135), in memory linear in the length.

A job takes some queries of one row that share a key head, and meets the keys a block at a time. Blocks that
no query sees are skipped. Scores are in units of log 2, which spares the exponential a product.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from blockc.backends.native.codegen.instructions import prefetch
from blockc.backends.native.codegen.language import (
    BF16,
    F32,
    I32,
    I64,
    Index,
    Pointer,
    Value,
    Variable,
    across_lanes,
    ceil_div,
    either,
    fma,
    lane_numbers,
    lanes_below,
    loop,
    maximum,
    minimum,
    return_if,
    scalar,
    splat,
    target,
    vectors,
    when,
    where,
)
from blockc.backends.native.codegen.mathematics import LOG2_E, exp2, tanh
from blockc.backends.native.kernels.base import Buffer, Kernel, Size, checked, scratch
from blockc.backends.native.kernels.keys import KEY_VECTORS, Cache, Heads, NewKeys
from blockc.backends.native.kernels.layout import Layout
from blockc.backends.native.kernels.tile import Tile, zeros

_KEY_BLOCK = 128
_TILES_PER_JOB = 32
_BELOW_ANY_SCORE = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class PairMask:
    """A call's own additive mask: [rows, columns, columns], by the tokens' columns in the padded batch."""

    values: Buffer
    columns: Size
    sources: Buffer


@dataclass(frozen=True)
class BiasByDistance:
    """For each head, what is added for the keys from `reach` before a query to `reach` after it.

    The last vector's worth at each end is constant, so that any farther keys can read it.
    """

    values: Buffer
    reach: int


@dataclass(frozen=True)
class Attention(Kernel):
    queries: Buffer
    source: Cache | tuple[Buffer, Buffer]
    """Without a cache, each job lays out the projected keys and values itself, a block at a time."""
    layout: Layout
    key_starts: Buffer
    key_counts: Buffer
    heads: Heads
    kv_heads: int
    scale: float
    causal: bool
    window: int | None
    softcap: float | None
    slopes: Buffer | None
    by_distance: BiasByDistance | None
    mask: PairMask | None
    result: Buffer

    @property
    def group(self) -> int:
        """The query heads for each key head. They count as further queries."""
        return self.queries.width // self.heads.size // self.kv_heads

    @property
    def tile_rows(self) -> int:
        return 8 if target().is_avx512 else 6

    @property
    def queries_per_job(self) -> int:
        return _TILES_PER_JOB * self.tile_rows

    def _parts(self) -> Value:
        return ceil_div(self.layout.longest.value * self.group, self.queries_per_job)

    def jobs(self) -> Value:
        return self.layout.rows.value * self.kv_heads * self._parts()

    def run(self, job: Value) -> None:
        _Job(self, job // self._parts(), job % self._parts()).run()


class _Job:
    def __init__(self, op: Attention, head: Value, part: Value) -> None:
        """`head` counts the key heads of all rows."""
        self.op = op
        self.heads = heads = op.heads
        self.arithmetic = heads.arithmetic
        self.head = head
        self.row = head // op.kv_heads
        self.start = op.layout.starts[self.row]
        self.first = part * op.queries_per_job
        most = op.queries_per_job
        self.count = minimum((op.layout.ends[self.row] - self.start) * op.group - self.first, most)
        return_if(self.count <= 0)
        self.keys = op.key_counts[self.row]
        if isinstance(op.source, Cache):
            checked(self.keys, op.source.capacity.value + 1)
        # For each query:
        self.queries = scratch(most * heads.padded, self.arithmetic.input_type)
        self.mixed = scratch(most * heads.padded, F32)
        self.totals = scratch(most * heads.lanes, F32)
        self.highest = scratch(most, F32)
        self.positions, self.from_keys, self.to_keys = (scratch(most, I64) for _ in range(3))
        self.slopes, self.query_heads = scratch(most, F32), scratch(most, I64)
        self.mask_rows, self.mask_shifts = scratch(most, I64), scratch(most, F32)
        # For one tile of queries and one block of keys:
        self.scores = scratch(op.tile_rows * _KEY_BLOCK, F32)
        self.weights = scratch(op.tile_rows * _KEY_BLOCK, BF16) if self.arithmetic.pairs else self.scores

    def run(self) -> None:
        op = self.op
        # A decoding step has only one token's queries, and would waste most of a full tile.
        few = op.group if isinstance(op.source, Cache) and op.group < op.tile_rows else None
        rows = where(self.count <= few, few, op.tile_rows) if few else scalar(op.tile_rows)
        for query in loop(0, ceil_div(self.count, rows) * rows):
            self._begin(query)
        first_key = self.from_keys[0]
        for block in loop(first_key - first_key % _KEY_BLOCK, self.to_keys[self.count - 1], _KEY_BLOCK):
            keys, values = self._block(block)
            for first in loop(0, self.count, rows):
                for is_few in either(rows < op.tile_rows) if few else [False]:
                    self._attend(first, op.group if is_few else op.tile_rows, block, keys, values)
        for query in loop(0, self.count):
            self._finish(query)

    def _place(self, query: Value) -> tuple[Value, Value]:
        """Its token and its head. The queries that fill up the last tile repeat the last real one."""
        group = self.op.group
        number = self.first + minimum(query, self.count - 1)
        return self.start + number // group, self.head % self.op.kv_heads * group + number % group

    def _begin(self, query: Value) -> None:
        op, heads = self.op, self.heads
        token, head = self._place(query)
        position = op.layout.positions[token]
        source = op.queries.row(token) + head * heads.size
        if heads.rotary:
            rotated = scratch(heads.padded, F32)
            heads.copy_rotated(source, position, rotated)
            source = rotated
        for column, mask in vectors(heads.size):
            self.queries.store(query * heads.padded + column, source.load(column, mask) * (op.scale * LOG2_E))
            self.mixed.store(query * heads.padded + column, splat(0.0))
        self.totals.store(query * heads.lanes, splat(0.0))
        self.highest[query] = _BELOW_ANY_SCORE
        reach = 1 if op.causal else op.window
        self.positions[query] = position
        self.from_keys[query] = maximum(position + 1 - op.window, 0) if op.window else 0
        self.to_keys[query] = minimum(position + reach, self.keys) if reach else self.keys
        if op.slopes:
            self.slopes[query] = op.slopes.row()[head] * LOG2_E
        if op.by_distance:
            self.query_heads[query] = head
        if op.mask:
            self._begin_mask(op.mask, query, token)

    def _begin_mask(self, mask: PairMask, query: Value, token: Value) -> None:
        """Softmax ignores a shift. Unshifted, a row of -1e9 would round the scores away."""
        columns = mask.columns.value
        self.mask_rows[query] = (self.row * columns + checked(mask.sources[token], columns)) * columns
        highest = Variable(splat(-math.inf))
        for key in loop(self.from_keys[query], self.to_keys[query], self.heads.lanes):
            highest.value = maximum(highest.value, self._mask_at(mask, query, key))
        shift = across_lanes(maximum, highest.value).first_lane()
        self.mask_shifts[query] = where(shift > -math.inf, shift, 0.0)

    def _mask_at(self, mask: PairMask, query: Value, key: Value) -> Value:
        is_seen = lanes_below(self.to_keys[query] - key)
        columns = mask.sources.row(self.start + key).load(0, is_seen)
        is_seen &= (columns >= 0) & (columns < mask.columns.value)
        return where(is_seen, (mask.values.row() + self.mask_rows[query]).gather(columns, is_seen), -math.inf)

    def _block(self, block: Value) -> tuple[Pointer, Pointer]:
        op, heads = self.op, self.heads
        if isinstance(op.source, Cache):
            return op.source.of_head(heads, self.head, block)
        word = self.arithmetic.weight_word
        keys = scratch(_KEY_BLOCK * heads.steps, word)
        values = scratch(_KEY_BLOCK // self.arithmetic.group * heads.padded, word)
        new = NewKeys(*op.source, self.head % op.kv_heads * heads.size, op.key_starts[self.row])
        stop = minimum(block + _KEY_BLOCK, self.to_keys[self.count - 1])
        for start in loop(block, stop, heads.lanes):
            places = keys + heads.key_words(start - block), values + heads.value_words(start - block)
            heads.write(new, start, minimum(start + heads.lanes, stop), *places)
        return keys, values

    def _attend(self, first: Value, rows: int, block: Value, keys: Pointer, values: Pointer) -> None:
        """One tile of queries, and the keys of this block that any of them sees."""
        heads = self.heads
        from_key = self.from_keys[first]
        start = maximum(block, from_key - from_key % (KEY_VECTORS * heads.lanes))
        stop = minimum(block + _KEY_BLOCK, self.to_keys[first + rows - 1])
        with when(start < stop):
            next_keys = keys + heads.key_words(_KEY_BLOCK)
            keys += heads.key_words(start - block)
            values += heads.value_words(start - block)
            # A step reads each key once, from memory. So each product fetches what the other reads next.
            is_step = rows < self.op.tile_rows
            highest = self._score(first, rows, start, stop, keys, values if is_step else None)
            decays = self._weigh(first, highest, stop - start)
            self._mix(first, decays, stop - start, values, next_keys if is_step else None)

    def _score(
        self, first: Value, rows: int, start: Value, stop: Value, keys: Pointer, ahead: Pointer | None
    ) -> list[Value]:
        """Fills `scores`, and returns each query's highest score so far."""
        heads, lanes = self.heads, self.heads.lanes
        span = KEY_VECTORS * lanes
        queries = (self.queries + first * heads.padded).view(self.arithmetic.input_word)
        highest = [Variable(splat(self.highest[first + row])) for row in range(rows)]
        for key in loop(start, stop, span):
            panel = heads.key_words(key - start)
            tile = Tile(rows, KEY_VECTORS, zeros)
            for step in loop(0, heads.steps):
                offsets = [panel + (column * heads.steps + step) * lanes for column in range(KEY_VECTORS)]
                weights = _load_and_fetch(keys, ahead, offsets)
                tile.add(self.arithmetic.dot, queries + step, heads.padded // self.arithmetic.group, weights)
            sees_all = (key >= self.from_keys[first + rows - 1]) & (key + span <= self.to_keys[first])
            for is_unmasked in either(sees_all):
                for row, column, product in tile:
                    score = self._biased(product, first + row, key + column * lanes)
                    if not is_unmasked:
                        score = where(self._sees(first + row, key + column * lanes), score, -math.inf)
                    self.scores.store(row * _KEY_BLOCK + key - start + column * lanes, score)
                    highest[row].value = maximum(highest[row].value, score)
        return [across_lanes(maximum, each.value) for each in highest]

    def _sees(self, query: Value, key: Value) -> Value:
        before_the_end = lane_numbers(key) < self.to_keys[query].to(I32)
        if not self.op.window:
            return before_the_end
        return before_the_end & (lane_numbers(key) >= self.from_keys[query].to(I32))

    def _biased(self, score: Value, query: Value, key: Value) -> Value:
        op = self.op
        if op.softcap:
            score = tanh(score * (1 / (op.softcap * LOG2_E))) * (op.softcap * LOG2_E)
        if op.slopes:
            score = fma(abs(lane_numbers(key - self.positions[query])).to(F32), self.slopes[query], score)
        if bias := op.by_distance:
            first = minimum(
                maximum(key - self.positions[query], -bias.reach), bias.reach + 1 - self.heads.lanes
            )
            score = fma(bias.values.row(self.query_heads[query]).load(first + bias.reach), LOG2_E, score)
        if op.mask:
            score = fma(self._mask_at(op.mask, query, key) - self.mask_shifts[query], LOG2_E, score)
        return score

    def _weigh(self, first: Value, highest: list[Value], keys: Value) -> list[Value]:
        """Fills `weights`, and returns the factor by which each query's earlier weights shrink."""
        lanes, coarse = self.heads.lanes, self.arithmetic.storage is BF16
        totals = [Variable(splat(0.0)) for _ in highest]
        for key in loop(0, keys, lanes):
            for row, total in enumerate(totals):
                weight = exp2(self.scores.load(row * _KEY_BLOCK + key) - highest[row], coarse)
                self.weights.store(row * _KEY_BLOCK + key, weight)
                total.value += weight
        decays = [exp2(self.highest[first + row] - new, coarse) for row, new in enumerate(highest)]
        for row, total in enumerate(totals):
            self.highest[first + row] = highest[row].first_lane()
            place = self.totals + (first + row) * lanes
            place.store(0, fma(place.load(), decays[row], total.value))
        return decays

    def _mix(
        self, first: Value, decays: list[Value], keys: Value, values: Pointer, ahead: Pointer | None
    ) -> None:
        heads, lanes, group = self.heads, self.heads.lanes, self.arithmetic.group
        weights = self.weights.view(self.arithmetic.input_word)
        for left, columns in _column_tiles(heads.padded // lanes, len(decays)):
            tile = Tile(len(decays), columns, zeros)
            for step in loop(0, ceil_div(keys, group)):
                offsets = [step * heads.padded + left + column * lanes for column in range(columns)]
                vectors = _load_and_fetch(values, ahead, offsets)
                tile.add(self.arithmetic.dot, weights + step, _KEY_BLOCK // group, vectors)
            for row, column, total in tile:
                place = self.mixed + (first + row) * heads.padded + left + column * lanes
                place.store(0, fma(place.load(), decays[row], total))

    def _finish(self, query: Value) -> None:
        """A query that sees no key gets zeros."""
        heads = self.heads
        token, head = self._place(query)
        total = across_lanes(Value.__add__, self.totals.load(query * heads.lanes)).first_lane()
        inverse = where(total.equals(0.0), 0.0, 1.0 / total)
        result = self.op.result.row(token) + head * heads.size
        for column, mask in vectors(heads.size):
            result.store(column, self.mixed.load(query * heads.padded + column) * inverse, mask)


def _load_and_fetch(now: Pointer, ahead: Pointer | None, offsets: list[Value]) -> list[Value]:
    if ahead:
        for offset in offsets:
            prefetch(ahead + offset)
    return [now.load(offset) for offset in offsets]


def _column_tiles(count: int, rows: int) -> Iterator[tuple[Index, int]]:
    """Each tile's first channel and its number of vectors. Narrow tiles would wait for their own sums."""
    isa = target()
    most = min(4, (isa.registers - 4) // rows)
    even = -(-count // -(-count // most))
    whole = count - count % even
    yield from ((left, even) for left in loop(0, whole * isa.lanes, even * isa.lanes))
    if whole < count:
        yield whole * isa.lanes, count - whole
