"""Generates for many requests at once. Rows join and leave a running cache between its steps."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from blockc.errors import CheckError
from blockc.runtime import Cache, Engine, Token
from blockc.runtime.generation import Continuation, cache_for
from blockc.runtime.sampling import Draw
from blockc.serving.metrics import Metrics

# Rows of like capacity share a cache, so that a short answer never pays for the model's limit.
_SMALLEST_CAPACITY, _CAPACITY_STEP = 512, 4
_TOKENS_IN_A_CACHE = 2**15


@dataclass(eq=False)
class _Row:
    continuation: Continuation
    tokens: asyncio.Queue[Token | Exception]
    """Its request's."""
    is_over: bool = False


class _Lane:
    """A cache, and the rows that hold its places."""

    def __init__(self, capacity: int, places: int) -> None:
        self.capacity, self.places, self.rows = capacity, places, dict[int, _Row]()
        self.free = list(range(places))
        self.cache: Cache | None = None


class Decoder:
    """`_step` runs on the engine's thread, and all else on the event loop while no step does."""

    def __init__(self, engine: Engine, thread: Executor, metrics: Metrics) -> None:
        self._engine, self._manifest = engine, engine.bundle.manifest
        self._thread, self._metrics = thread, metrics
        self._waiting: list[_Row] = []
        self._lanes: dict[int, _Lane] = {}
        self._working: asyncio.Task[None] | None = None

    @contextmanager
    def generating(self, continuations: Sequence[Continuation]) -> Iterator[AsyncIterator[Token]]:
        """Work on them stops when the block is left."""
        queue = asyncio.Queue[Token | Exception]()
        rows = [_Row(each, queue) for each in continuations]
        self._waiting += rows
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())

        async def tokens() -> AsyncIterator[Token]:
            for _ in rows:
                while True:
                    if isinstance(token := await queue.get(), Exception):
                        raise token
                    yield token
                    if token.end:
                        break

        try:
            yield tokens()
        finally:
            for row in rows:
                row.is_over = True

    async def _work(self) -> None:
        while self._admit():
            for lane in list(self._lanes.values()):
                try:
                    made = await asyncio.get_running_loop().run_in_executor(self._thread, self._step, lane)
                except Exception as error:
                    made, lane.free = [(row, error) for row in lane.rows.values()], []
                    lane.rows.clear()
                for row, token in made:
                    row.tokens.put_nowait(token)

    def _admit(self) -> bool:
        """Free the places of rows that are over, and fill them. False if there is nothing to do."""
        for capacity, lane in list(self._lanes.items()):
            for place in [place for place, row in lane.rows.items() if row.is_over]:
                # An encoder's result belongs to the rows that its cache was made for.
                if not lane.rows.pop(place).continuation.start:
                    lane.free.append(place)
                if lane.cache:
                    lane.cache.clear(place)
            if not lane.rows:
                del self._lanes[capacity]
        waiting, self._waiting = [row for row in self._waiting if not row.is_over], []
        held = Counter((lane, row.tokens) for lane in self._lanes.values() for row in lane.rows.values())
        # Requests take turns, those that hold the fewest places first, and none fills a cache by itself.
        lanes, ranks = {row: self._lane_for(row.continuation) for row in waiting}, dict[_Row, int]()
        for row in waiting:
            ranks[row] = held[lanes[row], row.tokens]
            held[lanes[row], row.tokens] += 1
        for row in sorted(waiting, key=ranks.__getitem__):
            lane = lanes[row]
            if lane.free and ranks[row] < max(1, lane.places - 1):
                lane.free.remove(place := min(lane.free))  # the lowest, since a step takes neighbouring rows
                lane.rows[place] = row
                self._metrics.input_tokens.inc(len(row.continuation.prompt))
            else:
                self._waiting.append(row)
        self._metrics.generating.set(sum(len(lane.rows) for lane in self._lanes.values()))
        return bool(self._lanes)

    def _lane_for(self, continuation: Continuation) -> _Lane:
        signature, capacity = self._manifest.signature, _SMALLEST_CAPACITY
        while capacity < continuation.capacity:
            capacity *= _CAPACITY_STEP
        capacity = min(capacity, signature.max_sequence)
        if capacity not in self._lanes:
            held = capacity + (signature.max_memory or 0)
            self._lanes[capacity] = _Lane(
                capacity, max(1, min(signature.max_batch, _TOKENS_IN_A_CACHE // held))
            )
        return self._lanes[capacity]

    def _step(self, lane: _Lane) -> list[tuple[_Row, Token | Exception]]:
        assert self._manifest.decoding
        cache, most = lane.cache or self._open(lane), self._manifest.decoding.most_tokens
        places = range(len(cache.lengths))
        tokens, draws, complete = [list[int]() for _ in places], [Draw() for _ in places], []
        for place, row in lane.rows.items():
            own = row.continuation
            cache.set_adapter(place, own.adapter)
            tokens[place] = own.unread[:most]  # a long prompt goes a chunk a step, so others keep moving
            if len(own.unread) > most:
                own.unread = own.unread[most:]
            else:
                draws[place] = own.draw()
                complete.append(place)
        chosen, made = cache.choose(tokens, draws), list[tuple[_Row, Token | Exception]]()
        self._metrics.batch_rows.observe(len(lane.rows))
        self._metrics.generated_tokens.inc(len(complete))
        for place in complete:
            row = lane.rows[place]
            try:
                token = row.continuation.advance(chosen[place])
            except CheckError as error:
                del lane.rows[place]  # its place holds NaN, and is not given out again
                made.append((row, error))
            else:
                if token.end:
                    row.is_over = True
                made.append((row, token))
        return made

    def _open(self, lane: _Lane) -> Cache:
        rows, runner = [row.continuation for row in lane.rows.values()], self._engine.runner
        if rows[0].start:
            lane.cache, lane.free = cache_for(runner, self._manifest, rows), []
        else:
            adapters = np.zeros(lane.places, np.int64)
            lane.cache = Cache(runner, self._manifest, lane.capacity, adapters, None)
        return lane.cache
