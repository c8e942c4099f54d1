"""Rows of tokens that a decoder has read, and the calls of its step graph that extend them.

No call holds padding. Each takes neighbouring rows, whose caches are one piece of memory: several
rows if they get one token each or start together, and otherwise one row, a chunk at a time.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from blockc.backends.runner import (
    CHOSEN,
    DRAWS,
    MEMORY_LENGTHS,
    PAST_LENGTHS,
    READ,
    TOKENS,
    BoundCache,
    GraphRunner,
    Step,
    Tensors,
)
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import ADAPTER_IDS, MEMORY, SEQUENCE, sized
from blockc.errors import InputError, reporting_lack_of_memory
from blockc.runtime.arguments import each, require_finite, token_ids, whole_number
from blockc.runtime.memory import Memory
from blockc.runtime.sampling import Draw

Results = dict[str, np.ndarray]


class Cache:
    """Made by `Engine.new_cache`. One thread at a time may use it."""

    def __init__(
        self,
        runner: GraphRunner,
        manifest: Manifest,
        capacity: int,
        adapters: np.ndarray,
        memory: Memory | None,
    ) -> None:
        """It has a row for each of the `adapters`, which are ids."""
        assert manifest.decoding
        self._runner, self._manifest, self._decoding = runner, manifest, manifest.decoding
        self._vocab = int(manifest.signature.outputs["logits"].shape[-1])
        self.capacity = capacity
        """The most tokens that a row can hold."""
        self._lengths, self._adapters = np.zeros(len(adapters), np.int64), adapters
        sizes = {"batch": len(adapters), "capacity": capacity}
        self._caches = [
            BoundCache(each.past, each.present, runner.zeros(each.past, sized(each.shape, sizes)))
            for each in self._decoding.caches
        ] + (memory.caches if memory else [])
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
    def choose(self, tokens: list[list[int]], draws: Sequence[Draw]) -> list[int]:
        """Like `extend`, but gives each row's next token, or -1 if its logits overflow."""
        if self._runner.samples:
            chosen: list[int] = self._read(tokens, CHOSEN, {DRAWS: np.array(draws, np.float64)}).tolist()
            return chosen
        rows = zip(draws, self._read(tokens, "logits", {}), tokens, strict=True)
        return [draw.choose(logits) if new else 0 for draw, logits, new in rows]

    def set_adapter(self, row: int, adapter: int) -> None:
        """By its id, for a row that is empty."""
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
        counts, most = [len(new) for new in ids], self._decoding.most_tokens
        if (overfull := self._lengths + counts > self.capacity).any():
            row = int(overfull.argmax())
            raise InputError(
                f"the cache is full: row {row} holds {self._lengths[row]} of {self.capacity} tokens, "
                f"and {counts[row]} more do not fit",
                "make a larger cache, or clear the row",
            )
        for rows in self._groups(counts):
            count = counts[rows.start]
            block = np.stack([new if len(new) else np.zeros(count, np.int64) for new in ids[rows]])
            for start in range(0, count, most):
                chunk = np.ascontiguousarray(block[:, start : start + most])
                results, reads = (
                    self._step(rows, chunk, everywhere, by_row or {}),
                    chunk.shape[1] if everywhere else 1,
                )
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
        found = (
            np.zeros(len(ids), np.int64)
            if output == CHOSEN
            else np.zeros((len(ids), self._vocab), np.float32)
        )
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
        return groups

    def _joins(self, group: slice, row: int, counts: list[int]) -> bool:
        size, count = row + 1 - group.start, counts[row]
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
        return self._bound[1](
            {TOKENS: tokens, READ: read} | {name: x[rows] for name, x in {**self._by_row, **by_row}.items()}
        )


class Stepped:
    """A step graph as a runner of whole, padded batches."""

    groups_rows = False

    def __init__(self, graph: GraphRunner, manifest: Manifest, in_pieces: bool = False) -> None:
        """With `in_pieces`, a row goes in as two parts and then three single tokens, to test the cache."""
        self.graph, self.device, self._manifest, self._in_pieces = graph, graph.device, manifest, in_pieces

    def run(self, inputs: Tensors) -> Results:
        return self.run_for(inputs, self._manifest.signature.outputs)

    def run_for(self, inputs: Tensors, wanted: Collection[str]) -> Results:
        manifest, signature, memory = self._manifest, self._manifest.signature, None
        places, rows = self._unpadded(inputs, SEQUENCE)
        shape, done = signature.mask(inputs).shape, [0] * len(rows)
        outputs = {
            name: np.zeros(spec.sized(*shape), np.float32)
            for name, spec in signature.outputs.items()
            if name in wanted
        }
        adapters = inputs.get(ADAPTER_IDS, np.zeros(len(rows), np.int64))
        if MEMORY in signature.masks:
            memory = Memory(self.graph, manifest, self._unpadded(inputs, MEMORY)[1], adapters)
            outputs |= memory.inner_values
        cache = Cache(self.graph, manifest, max(1, *map(len, rows)), adapters, memory)
        for piece in zip(*map(self._pieces, rows), strict=True):
            for row, results in cache.feed(piece, everywhere=True):
                start, done[row] = done[row], done[row] + len(results["logits"])
                for name, tokens in results.items():
                    if name in signature.outputs and name not in wanted:
                        continue
                    if name not in outputs:  # an inner value that the check reads
                        outputs[name] = np.zeros((*shape, tokens.shape[1]), np.float32)
                    outputs[name][row, places[row][start : done[row]]] = tokens
        return outputs

    def _unpadded(self, inputs: Tensors, axis: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
        signature = self._manifest.signature
        places = [np.flatnonzero(row) for row in signature.mask(inputs, axis)]
        return places, [ids[real] for ids, real in zip(inputs[signature.mains[axis]], places, strict=True)]

    def _pieces(self, ids: np.ndarray) -> list[np.ndarray]:
        cuts = [(len(ids) - 2) // 2, len(ids) - 3, len(ids) - 2, len(ids) - 1] if self._in_pieces else []
        return np.split(ids, [max(0, cut) for cut in cuts])
