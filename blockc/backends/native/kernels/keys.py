"""Keys and values, laid out as the weights of attention's two products. A KV cache has the same layout."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from blockc.backends.native.codegen.instructions import transpose
from blockc.backends.native.codegen.language import (
    BF16,
    F32,
    I32,
    Pointer,
    Value,
    fma,
    lanes_below,
    loop,
    maximum,
    minimum,
    target,
    to_bf16,
    vectors,
    when,
    where,
)
from blockc.backends.native.kernels.arithmetic import Floats, interleave
from blockc.backends.native.kernels.base import Buffer, Kernel, Size, checked, require, round_up, scratch
from blockc.backends.native.kernels.layout import Layout
from blockc.kinds import Pairs

Count = TypeVar("Count", int, Value)

KEY_VECTORS = 2
"""The vectors of keys across a tile of scores."""


@dataclass(frozen=True)
class Rotary:
    cos: Buffer
    sin: Buffer
    positions: Size
    pairs: Pairs

    def apply(self, head: Pointer, position: Value) -> None:
        """In place."""
        count = self.cos.width
        cos, sin = (table.row(checked(position, self.positions.value)) for table in (self.cos, self.sin))
        lanes = target().lanes
        for at, mask in vectors(count):
            if self.pairs is Pairs.HALVES:
                x, y = head.load(at, mask), head.load(count + at, mask)
            else:
                doubled = None if mask is None else mask.shuffle([lane // 2 for lane in range(2 * lanes)])
                both = head.load(2 * at, doubled, 2 * lanes)
                x, y = (both.shuffle(range(first, 2 * lanes, 2)) for first in (0, 1))
            c, s = cos.load(at, mask), sin.load(at, mask)
            x, y = fma(x, c, -(y * s)), fma(y, c, x * s)
            if self.pairs is Pairs.HALVES:
                head.store(at, x, mask)
                head.store(count + at, y, mask)
            else:
                head.store(
                    2 * at, x.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)], y), doubled
                )


@dataclass(frozen=True)
class Heads:
    """One head's keys are [vectors of keys, steps, lanes], and its values [steps over keys, padded size]."""

    size: int
    arithmetic: Floats
    lanes: int
    rotary: Rotary | None

    @property
    def steps(self) -> int:
        return -(-self.size // self.arithmetic.group)

    @property
    def padded(self) -> int:
        return round_up(self.size, self.lanes)

    def key_words(self, keys: Count) -> Count:
        return keys * self.steps

    def value_words(self, keys: Count) -> Count:
        return keys // self.arithmetic.group * self.padded

    def capacity_for(self, keys: int) -> int:
        return round_up(keys, KEY_VECTORS * self.lanes)

    def pack_memory(self, x: np.ndarray, is_key: bool) -> np.ndarray:
        """An encoder's [rows, heads, length, size], on the host."""
        x = np.pad(x, [(0, 0), (0, 0), (0, self.capacity_for(x.shape[2]) - x.shape[2]), (0, 0)])
        if self.arithmetic.storage is BF16:
            bits = x.view(np.uint32)
            x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        group = self.arithmetic.group
        return (
            interleave(x, self.lanes, group) if is_key else interleave(x.swapaxes(2, 3), self.padded, group)
        )

    def copy_rotated(self, source: Pointer, position: Value, head: Pointer) -> None:
        """`head` has room for the padded size, and gets zeros there."""
        for column, mask in vectors(self.size):
            head.store(column, source.load(column, mask))
        if self.rotary:
            self.rotary.apply(head, position)

    def write(self, new: "NewKeys", start: Value, stop: Value, keys: Pointer, values: Pointer) -> None:
        """The tokens at these positions, which lie within the vector of keys that both pointers lead to."""
        base = start - start % self.lanes
        self._write_keys(new, base, start, stop, keys)
        self._write_values(new, base, start, stop, values)

    def _write_keys(self, new: "NewKeys", base: Value, start: Value, stop: Value, keys: Pointer) -> None:
        lanes, arithmetic = self.lanes, self.arithmetic
        stride = round_up(self.steps, lanes)
        words = scratch(lanes * stride, arithmetic.input_word)
        head = scratch(self.padded, F32)
        for position in loop(start, stop):
            row = (words + (position - base) * stride).view(arithmetic.input_type)
            if self.rotary:
                self.copy_rotated(new.key(position), position, head)
            for column, mask in vectors(self.size):
                row.store(column, head.load(column) if self.rotary else new.key(position).load(column, mask))
        is_new = lanes_below(stop - base) & ~lanes_below(start - base)
        for first in loop(0, self.steps, lanes):
            for step, x in enumerate(transpose([words.load(row * stride + first) for row in range(lanes)])):
                with when(first + step < self.steps):
                    place = keys + (first + step) * lanes
                    place.store(0, where(is_new, x, place.load()))

    def _write_values(self, new: "NewKeys", base: Value, start: Value, stop: Value, values: Pointer) -> None:
        group = self.arithmetic.group
        for position in loop(start - start % group, stop, group):
            place = values + self.value_words(position - base)
            for column, mask in vectors(self.size):
                x = new.value(maximum(position, start)).load(column, mask)
                if self.arithmetic.pairs:
                    y = new.value(minimum(position + 1, stop - 1)).load(column, mask)
                    low, high = (to_bf16(each).to(I32, signed=False) for each in (x, y))
                    # The first of a pair may be in the cache already, and the second may be yet to come.
                    low = where(position < start, place.load(column) & 0xFFFF, low)
                    x = low | where(position + 1 < stop, high << 16, 0)
                place.store(column, x)


@dataclass(frozen=True)
class NewKeys:
    """One head of one row of a call's projections."""

    keys: Buffer
    values: Buffer
    column: Value
    origin: Value
    """The token that would be at position 0."""

    def key(self, position: Value) -> Pointer:
        return self.keys.row(self.origin + position) + self.column

    def value(self, position: Value) -> Pointer:
        return self.values.row(self.origin + position) + self.column


@dataclass(frozen=True)
class Cache:
    keys: Buffer
    values: Buffer
    capacity: Size

    def of_head(self, heads: Heads, index: Value, position: Value) -> tuple[Pointer, Pointer]:
        """`index` counts the heads of all rows. `position` is the first of a vector of keys."""
        first = index * self.capacity.value + position
        return self.keys.row() + heads.key_words(first), self.values.row() + heads.value_words(first)


@dataclass(frozen=True)
class Append(Kernel):
    """Writes a call's keys and values behind those in the cache."""

    keys: Buffer
    values: Buffer
    heads: Heads
    layout: Layout
    cache: Cache

    @property
    def _count(self) -> int:
        return self.keys.width // self.heads.size

    def jobs(self) -> Value:
        return self.layout.rows.value * self._count

    def run(self, job: Value) -> None:
        layout, heads = self.layout, self.heads
        row = job // self._count
        past, length = layout.positions[layout.starts[row]], layout.lengths[row]
        require(length <= self.cache.capacity.value)
        new = NewKeys(self.keys, self.values, job % self._count * heads.size, layout.starts[row] - past)
        for base in loop(past - past % heads.lanes, length, heads.lanes):
            span = maximum(base, past), minimum(base + heads.lanes, length)
            heads.write(new, *span, *self.cache.of_head(heads, job, base))
