"""Rows of tokens that a decoder has read, and the calls of `decode` that extend them.

No call holds padding. Each takes neighbouring rows, whose caches are one piece of memory: several
rows if they get one token each or start together, and otherwise one row, a chunk at a time. That is
all that `GroupQueryAttention` allows, and so one protocol serves every backend.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from blockc.backends.buckets import key_blocks
from blockc.backends.runner import CHOSEN, DRAWS, BoundCache, EntryRunner, Step, Tensors
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import (
    ADAPTER_IDS,
    KEY_BLOCKS,
    MEMORY_LENGTHS,
    PAST_LENGTHS,
    READ,
    TOKENS,
    sized,
)
from blockc.devices import CUDA
from blockc.errors import InputError, reporting_lack_of_memory
from blockc.runtime.arguments import each, require_finite, token_ids, whole_number
from blockc.runtime.cache_pool import CachePool
from blockc.runtime.sampling import Draw

Results = dict[str, np.ndarray]
Processor = Callable[[np.ndarray, Draw], Draw]
"""Changes a row's logits in place, and returns the draw to make from them."""


class SavedRow(NamedTuple):
    buffers: Sequence[Any]
    states: Results

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.buffers, *self.states.values()))


class Memory(NamedTuple):
    """An encoder's result, as each layer of its decoder reads it. It is computed once for all steps."""

    caches: list[BoundCache]
    lengths: np.ndarray
    inner_values: Results
    """Any further outputs that the check has asked `encode` for, as [rows, longest, width]."""


class Cache:
    """Made by `Engine.new_cache`. One thread at a time may use it."""

    def __init__(
        self,
        runner: EntryRunner,
        pool: CachePool,
        manifest: Manifest,
        capacity: int,
        adapters: np.ndarray,
        memory: Memory | None,
    ) -> None:
        """`adapters` holds each row's adapter id."""
        assert manifest.decoding
        self._runner = runner
        self._pool = pool
        self._manifest = manifest
        self._decoding = manifest.decoding
        self._vocab = int(manifest.signature.outputs["logits"].shape[-1])
        self.capacity = capacity
        """The most tokens that a row can hold."""
        self._lengths = np.zeros(len(adapters), np.int64)
        self._adapters = adapters
        buffers = pool.take(len(adapters), capacity)
        self._release = weakref.finalize(self, pool.give_back, buffers)
        self._caches = buffers.caches + (memory.caches if memory else [])
        sizes = {"batch": len(adapters)}
        self._states = self._decoding.states
        by_row: Results = {PAST_LENGTHS: self._lengths, ADAPTER_IDS: adapters}
        by_row |= {each.past: np.zeros(sized(each.shape, sizes), np.float32) for each in self._states}
        by_row |= {MEMORY_LENGTHS: memory.lengths} if memory else {}
        self._by_row = {name: x for name, x in by_row.items() if name in self._decoding.inputs}
        self._bound: tuple[slice, Step] | None = None

    @property
    def lengths(self) -> list[int]:
        """The tokens that each row holds."""
        return [int(length) for length in self._lengths]

    @reporting_lack_of_memory
    def extend(self, tokens: Sequence[ArrayLike]) -> np.ndarray:
        """Append a list of ids to each row, and return the [rows, vocab] logits of the next token.

        A row that gets an empty list stays as it is, and its logits are zeros.

        Raises:
            InputError: An id is out of range, or a row would outgrow the cache. No row has changed.
        """
        logits = self._read(each("tokens", tokens, "[[1, 5], [7]]"), "logits", {})
        require_finite(self._manifest.dtype, {"logits": logits})
        return logits

    @reporting_lack_of_memory
    def choose(
        self,
        tokens: list[list[int]],
        draws: Sequence[Draw],
        processors: Mapping[int, Processor] | None = None,
    ) -> list[int]:
        """Like `extend`, but gives each row's next token, or -1 if its logits overflow."""
        sampler = self._runner.sampler
        if sampler and not processors:
            return list(self._read(tokens, CHOSEN, {DRAWS: np.array(draws, np.float64)}).tolist())
        logits, draws = self._read(tokens, "logits", {}), list(draws)
        for row, process in (processors or {}).items():
            draws[row] = process(logits[row], draws[row])
        if sampler:
            return list(sampler.choose(logits, np.array(draws, np.float64)).tolist())
        return [draw.choose(row) if new else 0 for draw, row, new in zip(draws, logits, tokens, strict=True)]

    def row_bytes(self, row: int) -> int:
        """About what `save` would take."""
        by_token = sum(x.nbytes // x.shape[2] for x in self._buffers_of(row))
        states = sum(self._by_row[state.past][row].nbytes for state in self._states)
        return int(by_token * self._lengths[row] + states)

    @reporting_lack_of_memory
    def save(self, row: int) -> SavedRow:
        """A copy of what a row holds, on the engine's device."""
        length = int(self._lengths[row])
        shapes = {x.past: (1, int(x.shape[1]), length, int(x.shape[3])) for x in self._decoding.caches}
        buffers = self._runner.new_caches(shapes)
        self._runner.copy_caches(buffers, self._buffers_of(row))
        return SavedRow(buffers, {x.past: self._by_row[x.past][row].copy() for x in self._states})

    def restore(self, row: int, saved: SavedRow, length: int) -> None:
        """Give an empty row the first `length` tokens of a saved one; with linear attention, all of them."""
        self._runner.copy_caches(self._buffers_of(row), saved.buffers)
        self._lengths[row] = length
        for past, state in saved.states.items():
            self._by_row[past][row] = state

    def _buffers_of(self, row: int) -> list[Any]:
        return [cache.buffer[row : row + 1] for cache in self._caches if cache.present]

    def set_adapter(self, row: int, adapter: int) -> None:
        """Give an empty row the adapter with this id."""
        self._adapters[row] = adapter

    def clear(self, row: int) -> None:
        """Empty a row, so that it can take another sequence. It keeps its adapter and its source."""
        if whole_number("row", row, least=0) >= len(self._lengths):
            raise InputError(f"there is no row {row}", f"rows run from 0 to {len(self._lengths) - 1}")
        self._lengths[row] = 0
        for state in self._states:
            self._by_row[state.past][row] = 0

    def feed(
        self, ids: Sequence[np.ndarray], everywhere: bool, by_row: Tensors | None = None
    ) -> Iterator[tuple[int, Results]]:
        """For each chunk of each row, the results at its last token or at all of them. Trusts the ids."""
        counts = [len(new) for new in ids]
        max_chunk = self._decoding.most_tokens
        if (overfull := self._lengths + counts > self.capacity).any():
            row = int(overfull.argmax())
            raise InputError(
                f"the cache is full: row {row} holds {self._lengths[row]} of {self.capacity} tokens, "
                f"and {counts[row]} more do not fit",
                "make a larger cache, or clear the row",
            )
        for rows in self._groups(counts):
            count = max(counts[rows])
            block = np.stack([new if len(new) else np.zeros(count, np.int64) for new in ids[rows]])
            for start in range(0, count, max_chunk):
                chunk = np.ascontiguousarray(block[:, start : start + max_chunk])
                results = self._step(rows, chunk, everywhere, by_row or {})
                reads = chunk.shape[1] if everywhere else 1
                states = {state.past: results.pop(str(state.present)) for state in self._states}
                for at, row in enumerate(range(rows.start, rows.stop)):
                    if counts[row]:
                        self._lengths[row] += chunk.shape[1]
                        for past, present in states.items():
                            self._by_row[past][row] = present[at]
                        yield row, {name: x[at * reads : (at + 1) * reads] for name, x in results.items()}

    def _read(self, rows: list[Any], output: str, by_row: Tensors) -> np.ndarray:
        """That output at each row's last new token."""
        if len(rows) != len(self._lengths):
            cause = f"`tokens` has {len(rows)} rows, and the cache has {len(self._lengths)}"
            raise InputError(cause, "give an empty list for a row that gets nothing")
        if self._is_a_plain_step(rows):
            return self._advance(rows, by_row)[output].copy()
        ids = [token_ids(f"tokens[{row}]", new, self._vocab) for row, new in enumerate(rows)]
        is_chosen = output == CHOSEN
        found = np.zeros(len(ids), np.int64) if is_chosen else np.zeros((len(ids), self._vocab), np.float32)
        for row, results in self.feed(ids, False, by_row):
            found[row] = results[output][0]
        return found

    def _is_a_plain_step(self, rows: list[Any]) -> bool:
        """One valid token for each row, as nearly every call of a generation gives. It needs no NumPy."""
        return (
            len(rows) <= self._manifest.signature.max_batch
            and all(
                type(row) is list and len(row) == 1 and type(row[0]) is int and 0 <= row[0] < self._vocab
                for row in rows
            )
            and max(self._lengths.tolist()) < self.capacity
        )

    def _advance(self, rows: list[list[int]], by_row: Tensors) -> Results:
        results = self._step(slice(0, len(rows)), np.array(rows, np.int64), False, by_row)
        self._lengths += 1
        for state in self._states:
            self._by_row[state.past][...] = results[str(state.present)]
        return results

    def _groups(self, counts: list[int]) -> list[slice]:
        """A row that is empty and gets nothing may ride along, since that is cheaper than a second call."""
        groups: list[slice] = []
        for row, count in enumerate(counts):
            if not count:
                continue
            if groups and self._joins(groups[-1], row, counts):
                groups[-1] = slice(groups[-1].start, row + 1)
            else:
                groups.append(slice(row, row + 1))
        if self._manifest.device == CUDA and len(groups) == 1 and counts[groups[0].start] == 1:
            return [self._widened(groups[0])]
        return groups

    def _widened(self, rows: slice) -> slice:
        """Each slice of rows needs a CUDA graph of its own, so a step takes one of a few."""
        stop = min(1 << (rows.stop - 1).bit_length(), len(self._lengths))
        others = np.r_[self._lengths[: rows.start], self._lengths[rows.stop : stop]]
        return rows if others.any() or stop > self._manifest.signature.max_batch else slice(0, stop)

    def _joins(self, group: slice, row: int, counts: list[int]) -> bool:
        size = row + 1 - group.start
        count = counts[row]
        if count != counts[group.start] or size > self._manifest.signature.max_batch:
            return False
        if count == 1:
            return not self._lengths[group.stop : row].any()
        return size * count <= self._decoding.most_tokens and not self._lengths[group.start : row + 1].any()

    def _step(self, rows: slice, tokens: np.ndarray, everywhere: bool, by_row: Tensors) -> Results:
        if not self._bound or self._bound[0] != rows:
            caches = [cache._replace(buffer=cache.buffer[rows]) for cache in self._caches]
            self._bound = rows, self._runner.bind(caches)
        stride = 1 if everywhere else tokens.shape[1]
        read = np.arange(stride - 1, tokens.size, stride)
        inputs = {TOKENS: tokens, READ: read} | {
            name: x[rows] for name, x in {**self._by_row, **by_row}.items()
        }
        if KEY_BLOCKS in self._decoding.inputs:
            longest = int(self._lengths[rows].max()) + tokens.shape[1]
            inputs[KEY_BLOCKS] = np.zeros(key_blocks(longest), np.int64)
        results = self._pool.making_room(self._bound[1], inputs)
        if self._manifest.device == CUDA and _has_overflowed(results):
            # These buffers are never used again: attention multiplies stale values by 0, and 0 * NaN is NaN.
            self._release.detach()
        return results


def _has_overflowed(results: Results) -> bool:
    """NaN in a cache reaches all the logits of a token, so one column tells."""
    if CHOSEN in results:
        return bool(results[CHOSEN].min() < 0)
    return not np.isfinite(results["logits"][:, 0]).all()
