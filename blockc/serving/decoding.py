"""Continuous batching: the rows of many requests join and leave a shared KV cache between decode steps."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from blockc.errors import CheckError, InputError
from blockc.runtime import Cache, Engine, Token
from blockc.runtime.generation import Continuation, cache_for, choose_tokens
from blockc.serving.metrics import Metrics
from blockc.serving.prefix_cache import PrefixCache, Sharing

# Rows of similar capacity share a cache, so that a short answer never pays for the model's full context.
_MIN_CAPACITY, _CAPACITY_FACTOR = 512, 4
_TOKENS_PER_CACHE = 2**15
_SECONDS_OF_STEPS = 0.02


@dataclass(eq=False)
class _Row:
    continuation: Continuation
    tokens: asyncio.Queue[Token | Exception]
    """Shared by all rows of a request, so the queue also identifies the request."""
    sharing: Sharing
    has_begun: bool = False
    is_over: bool = False


class _Lane:
    """A shared KV cache, and the row in each of its places."""

    def __init__(self, capacity: int, places: int) -> None:
        self.capacity = capacity
        self.places = places
        self.rows: dict[int, _Row] = {}
        self.free = list(range(places))
        self.cache: Cache | None = None


def _is_quiet(lane: _Lane) -> bool:
    """Whether all rows are between their first token, which a client waits for, and their last."""
    rows = lane.rows.values()
    return bool(rows) and all(len(row.continuation.answer) > 1 and not row.is_over for row in rows)


class DecodeScheduler:
    """`_steps` and `_keep` run on the engine's thread. The rest runs on the event loop, between them."""

    def __init__(self, engine: Engine, thread: Executor, metrics: Metrics, prefix_bytes: int) -> None:
        self._engine = engine
        self._manifest = engine.bundle.manifest
        self._thread = thread
        self._metrics = metrics
        self._prefixes = PrefixCache(self._manifest, prefix_bytes)
        self._waiting: list[_Row] = []
        self._lanes: dict[int, _Lane] = {}
        self._worker: asyncio.Task[None] | None = None

    @contextmanager
    def generating(
        self, continuations: Sequence[Continuation], sharing: Sharing
    ) -> Iterator[AsyncIterator[Token]]:
        """Yield a stream of the continuations' tokens. Leaving the block stops their generation."""
        queue = asyncio.Queue[Token | Exception]()
        rows = [_Row(each, queue, sharing) for each in continuations]
        self._waiting += rows
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())

        async def tokens() -> AsyncIterator[Token]:
            unfinished = len(rows)
            while unfinished:
                if isinstance(token := await queue.get(), Exception):
                    raise token
                yield token
                if token.end:
                    unfinished -= 1

        try:
            yield tokens()
        finally:
            for row in rows:
                row.is_over = True

    async def _work(self) -> None:
        on_the_thread = partial(asyncio.get_running_loop().run_in_executor, self._thread)
        while self._admit():
            for lane in list(self._lanes.values()):
                try:
                    for row, token in await on_the_thread(self._steps, lane):
                        row.tokens.put_nowait(token)
                    # Only now, so that the last token does not wait for the copy.
                    if ended := [at for at, x in lane.rows.items() if x.is_over and x.continuation.answer]:
                        await on_the_thread(self._keep, lane, ended)
                except Exception as error:
                    for row in lane.rows.values():
                        row.tokens.put_nowait(error)
                    lane.free.clear()
                    lane.rows.clear()

    def _admit(self) -> bool:
        """Free the places of finished rows and give them to waiting rows. Return whether any work is left."""
        for capacity, lane in list(self._lanes.items()):
            for place in [place for place, row in lane.rows.items() if row.is_over]:
                # An encoder-decoder's place is not reused, since it still holds this row's encoder output.
                if not lane.rows.pop(place).continuation.start:
                    lane.free.append(place)
                if lane.cache:
                    lane.cache.clear(place)
            if not lane.rows:
                del self._lanes[capacity]
        waiting = [row for row in self._waiting if not row.is_over]
        self._waiting = []
        held = Counter((lane, row.tokens) for lane in self._lanes.values() for row in lane.rows.values())
        # Requests take turns, those with the fewest places first, and no request fills a cache by itself.
        ranked = []
        for row in waiting:
            lane = self._lane_for(row.continuation)
            ranked.append((held[lane, row.tokens], lane, row))
            held[lane, row.tokens] += 1
        for rank, lane, row in sorted(ranked, key=lambda entry: entry[0]):
            if lane.free and rank < max(1, lane.places - 1):
                lane.free.remove(place := min(lane.free))  # the lowest, since a step takes neighbouring rows
                lane.rows[place] = row
                self._metrics.input_tokens.inc(len(row.continuation.prompt))
            else:
                self._waiting.append(row)
        self._metrics.generating.set(sum(len(lane.rows) for lane in self._lanes.values()))
        return bool(self._lanes)

    def _lane_for(self, continuation: Continuation) -> _Lane:
        signature = self._manifest.signature
        capacity = _MIN_CAPACITY
        while capacity < continuation.capacity:
            capacity *= _CAPACITY_FACTOR
        capacity = min(capacity, signature.max_sequence)
        if capacity not in self._lanes:
            fitting = _TOKENS_PER_CACHE // (capacity + (signature.max_memory or 0))
            self._lanes[capacity] = _Lane(capacity, max(1, min(signature.max_batch, fitting)))
        return self._lanes[capacity]

    def _steps(self, lane: _Lane) -> list[tuple[_Row, Token | Exception]]:
        """A return to the event loop costs a small model a fifth of a step, so quiet steps run in a row."""
        deadline = time.monotonic() + _SECONDS_OF_STEPS
        results = self._step(lane)
        while time.monotonic() < deadline and not self._waiting and _is_quiet(lane):
            results += self._step(lane)
        return results

    def _step(self, lane: _Lane) -> list[tuple[_Row, Token | Exception]]:
        assert self._manifest.decoding
        chunk = self._manifest.decoding.most_tokens
        cache = lane.cache or self._open(lane)
        tokens: list[list[int]] = [[] for _ in cache.lengths]
        complete = {}
        for place, row in lane.rows.items():
            own = row.continuation
            if not row.has_begun:
                row.has_begun = True
                cache.set_adapter(place, own.adapter)
                self._prefixes.restore(cache, place, own, row.sharing)
                self._metrics.cached_tokens.inc(own.cached)
            tokens[place] = own.unread[:chunk]  # chunked prefill, so that other rows keep moving
            if len(own.unread) > chunk:
                own.unread = own.unread[chunk:]
            else:
                complete[place] = own
        chosen = choose_tokens(cache, tokens, complete)
        self._metrics.batch_rows.observe(len(lane.rows))
        self._metrics.generated_tokens.inc(len(complete))
        results: list[tuple[_Row, Token | Exception]] = []
        for place in complete:
            row = lane.rows[place]
            try:
                token = row.continuation.advance(chosen[place])
            except CheckError as error:
                del lane.rows[place]  # the place in the cache holds NaN, so it is not reused
                results.append((row, error))
            except InputError as error:  # its schema has outgrown a limit
                row.is_over = True
                results.append((row, error))
            else:
                if token.end:
                    row.is_over = True
                results.append((row, token))
        return results

    def _keep(self, lane: _Lane, places: list[int]) -> None:
        assert lane.cache
        for place in places:
            row = lane.rows[place]
            self._prefixes.keep(lane.cache, place, row.continuation, row.sharing)
        self._metrics.prefix_bytes.set(self._prefixes.nbytes)

    def _open(self, lane: _Lane) -> Cache:
        rows = [row.continuation for row in lane.rows.values()]
        if rows[0].start:
            lane.cache = cache_for(self._engine.decoder, rows)
            lane.free = []
        else:
            lane.cache = self._engine.decoder.new_cache(lane.capacity, np.zeros(lane.places, np.int64))
        return lane.cache
