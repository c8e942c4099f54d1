"""Dynamic batching with no delay: a batch holds the requests that arrived while the previous batch ran."""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from blockc.backends.runner import Tensors
from blockc.bundle.signature import SEQUENCE, sized
from blockc.errors import CheckError
from blockc.runtime import Engine
from blockc.serving.metrics import Metrics

# Padding costs no arithmetic, but takes memory in a call's inputs and outputs.
_MAX_PADDED_BYTES = 2**26
_MAX_ROWS = 128
# A call cannot be interrupted, so this bounds how long other requests wait. A longer row runs alone.
_MAX_TOKENS = 8192


@dataclass(frozen=True)
class _Job:
    inputs: Tensors
    outputs: tuple[str, ...]
    rows: int
    length: int
    answer: asyncio.Future[Tensors]


class Batcher:
    """`_compute` runs on the engine's thread, and everything else on the event loop."""

    def __init__(self, engine: Engine, thread: Executor, metrics: Metrics) -> None:
        self._engine = engine
        self._signature = engine.signature
        self._thread = thread
        self._metrics = metrics
        decoding = engine.bundle.manifest.decoding
        self._max_tokens = decoding.most_tokens if decoding else _MAX_TOKENS
        self._waiting: deque[_Job] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """The inputs must be checked already. A large request runs in parts, so that others get a turn."""
        rows, length = self._signature.mask(inputs).shape
        size = min(self._signature.max_batch, _MAX_ROWS, max(1, self._max_tokens // length))
        parts = []
        for start in range(0, rows, size):
            part = {name: x[start : start + size] for name, x in inputs.items()}
            job = _Job(part, tuple(outputs), min(size, rows - start), length, asyncio.Future())
            self._waiting.append(job)
            if not self._worker or self._worker.done():
                self._worker = asyncio.create_task(self._work())
            parts.append(await job.answer)
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in outputs}

    async def _work(self) -> None:
        while jobs := self._next_batch():
            results = await asyncio.get_running_loop().run_in_executor(self._thread, self._compute, jobs)
            for job, result in zip(jobs, results, strict=True):
                if job.answer.cancelled():
                    continue
                if isinstance(result, Exception):
                    job.answer.set_exception(result)
                else:
                    job.answer.set_result(result)

    def _next_batch(self) -> list[_Job]:
        """The oldest job, and the later jobs that want the same outputs and fit beside it."""
        waiting = [job for job in self._waiting if not job.answer.cancelled()]
        self._waiting.clear()
        batch: list[_Job] = []
        padded_sizes: dict[str, int] = {}
        rows = tokens = 0
        for job in waiting:
            sizes = {axis: max(size, padded_sizes.get(axis, 0)) for axis, size in self._sizes(job).items()}
            if not batch or (
                job.outputs == batch[0].outputs
                and rows + job.rows <= _MAX_ROWS
                and tokens + job.rows * job.length <= self._max_tokens
                and (rows + job.rows) * self._bytes_per_row(job.outputs, sizes) <= _MAX_PADDED_BYTES
            ):
                batch.append(job)
                rows += job.rows
                tokens += job.rows * job.length
                padded_sizes = sizes
            else:
                self._waiting.append(job)
        return batch

    def _sizes(self, job: _Job) -> dict[str, int]:
        masks = self._signature.masks.items()
        return {SEQUENCE: job.length} | {axis: job.inputs[mask].shape[1] for axis, mask in masks}

    def _bytes_per_row(self, outputs: Sequence[str], sizes: dict[str, int]) -> int:
        specs = [*self._signature.inputs.values(), *(self._signature.outputs[name] for name in outputs)]
        return 4 * sum(math.prod(sized(spec.shape[1:], sizes)) for spec in specs)

    def _compute(self, jobs: list[_Job]) -> list[Tensors | Exception]:
        try:
            inputs = {name: _collate([job.inputs[name] for job in jobs]) for name in jobs[0].inputs}
            outputs = self._engine.run(outputs=jobs[0].outputs, **inputs)
        except Exception as error:
            # Retry the jobs one by one, so that only the request at fault fails.
            return [error] if len(jobs) == 1 else [self._compute([job])[0] for job in jobs]
        mask = self._signature.mask(inputs)
        self._metrics.batch_rows.observe(len(mask))
        self._metrics.input_tokens.inc(int(mask.sum()))
        results: list[Tensors | Exception] = []
        start = 0
        for job in jobs:
            rows = slice(start, start + job.rows)
            own = {name: x[rows, : job.length] if x.ndim == 3 else x[rows] for name, x in outputs.items()}
            if all(np.isfinite(x).all() for x in own.values()):
                results.append(own)
            else:
                results.append(CheckError("the input overflows this engine", "scale it down"))
            start += job.rows
        return results


def _collate(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate the rows, padding the other axes with zeros. In a mask, zero marks padding."""
    if len(parts) == 1:
        return parts[0]
    sizes = map(max, zip(*(part.shape[1:] for part in parts), strict=True))
    whole = np.zeros((sum(map(len, parts)), *sizes), parts[0].dtype)
    start = 0
    for part in parts:
        whole[start : start + len(part), *map(slice, part.shape[1:])] = part
        start += len(part)
    return whole
