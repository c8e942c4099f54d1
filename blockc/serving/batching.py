"""Dynamic batching with no delay: a batch holds the requests that arrived while the previous batch ran."""

import asyncio
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from blockc.backends.cores import usable_cores
from blockc.backends.runner import Tensors
from blockc.bundle.signature import ADAPTER_IDS, SEQUENCE, sized
from blockc.errors import CheckError
from blockc.runtime import Engine
from blockc.runtime.text import Encoded, padded
from blockc.serving.metrics import Metrics

Rows = TypeVar("Rows")

# Padding costs no arithmetic, but takes memory in a call's inputs and outputs.
_MAX_PADDED_BYTES = 2**26
MAX_BATCH_ROWS = 128
# A call cannot be interrupted, so this bounds how long other requests wait. A longer row runs alone.
MAX_BATCH_TOKENS = 8192
# A larger batch is no faster for each token.
_TOKENS_PER_CORE = 128


@dataclass(slots=True)
class _Job(Generic[Rows]):
    rows: Rows
    count: int
    length: int
    outputs: tuple[str, ...]
    answer: asyncio.Future[Tensors]


def _deliver(jobs: list[_Job[Rows]], results: list[Tensors | Exception]) -> None:
    for job, result in zip(jobs, results, strict=True):
        if job.answer.cancelled():
            continue
        if isinstance(result, Exception):
            job.answer.set_exception(result)
        else:
            job.answer.set_result(result)


class _Batcher(ABC, Generic[Rows]):
    """Jobs are submitted and answered on the event loop, and batched and computed on other threads."""

    def __init__(self, engine: Engine, threads: Executor, metrics: Metrics, streams: int = 1) -> None:
        """`streams` batches may run at once, which is for a CPU."""
        self._engine = engine
        self._signature = engine.signature
        self._threads = threads
        self._idle_streams = streams
        self._metrics = metrics
        decoding = engine.bundle.manifest.decoding
        self._max_tokens = decoding.most_tokens if decoding else MAX_BATCH_TOKENS
        # One batch that took all waiting requests would leave the other stream nothing to do.
        self._tokens_to_join = _TOKENS_PER_CORE * (usable_cores() or 1) if streams > 1 else self._max_tokens
        self._lock = threading.Lock()
        self._waiting: list[_Job[Rows]] = []

    @abstractmethod
    def _collate(self, jobs: list[_Job[Rows]]) -> Tensors: ...

    def _has_memory_for(self, jobs: list[_Job[Rows]], further: _Job[Rows]) -> bool:
        return True

    def _rows_in_a_job(self, length: int) -> int:
        """A large request runs in parts, so that others get a turn."""
        return min(self._signature.max_batch, MAX_BATCH_ROWS, max(1, self._max_tokens // length))

    def _submit(
        self, rows: Rows, count: int, length: int, outputs: tuple[str, ...]
    ) -> asyncio.Future[Tensors]:
        answer = asyncio.get_running_loop().create_future()
        with self._lock:
            self._waiting.append(_Job(rows, count, length, outputs, answer))
            if self._idle_streams:
                self._idle_streams -= 1
                # Not at once, so that the requests which have arrived with this one can join it.
                answer.get_loop().call_soon(self._threads.submit, self._run_a_batch)
        return answer

    def _run_a_batch(self) -> None:
        """It queues its own next turn, so that the engine never waits for the event loop."""
        with self._lock:
            if not (jobs := self._next_batch()):
                self._idle_streams += 1
                return
        results: list[Tensors | Exception]
        try:
            results = self._compute(jobs)
        except Exception as error:  # nobody reads this thread's own result
            results = [error] * len(jobs)
        with suppress(RuntimeError):  # the server has stopped
            jobs[0].answer.get_loop().call_soon_threadsafe(_deliver, jobs, results)
        with suppress(RuntimeError):
            self._threads.submit(self._run_a_batch)

    def _next_batch(self) -> list[_Job[Rows]]:
        """The oldest job, and the later jobs that want the same outputs and fit beside it."""
        waiting = [job for job in self._waiting if not job.answer.cancelled()]
        self._waiting = []
        batch: list[_Job[Rows]] = []
        rows = tokens = 0
        for job in waiting:
            if not batch or (
                job.outputs == batch[0].outputs
                and rows + job.count <= MAX_BATCH_ROWS
                and tokens + job.count * job.length <= min(self._tokens_to_join, self._max_tokens)
                and self._has_memory_for(batch, job)
            ):
                batch.append(job)
                rows += job.count
                tokens += job.count * job.length
            else:
                self._waiting.append(job)
        return batch

    def _compute(self, jobs: list[_Job[Rows]]) -> list[Tensors | Exception]:
        try:
            inputs = self._collate(jobs)
            outputs = self._engine.run(outputs=jobs[0].outputs, **inputs)
            if not all(np.isfinite(x).all() for x in outputs.values()):
                raise CheckError("the input overflows this engine", "scale it down")
        except Exception as error:
            # Retry the jobs one by one, so that only the request at fault fails.
            return [error] if len(jobs) == 1 else [self._compute([job])[0] for job in jobs]
        mask = self._signature.mask(inputs)
        self._metrics.batch_rows.observe(len(mask))
        self._metrics.input_tokens.inc(int(mask.sum()))
        results: list[Tensors | Exception] = []
        start = 0
        for job in jobs:
            rows = slice(start, start + job.count)
            results.append(
                {name: x[rows, : job.length] if x.ndim == 3 else x[rows] for name, x in outputs.items()}
            )
            start += job.count
        return results


class TensorBatcher(_Batcher[Tensors]):
    async def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """The inputs must be checked already."""
        rows, length = self._signature.mask(inputs).shape
        size = self._rows_in_a_job(length)
        parts = []
        for start in range(0, rows, size):
            part = {name: x[start : start + size] for name, x in inputs.items()}
            parts.append(await self._submit(part, min(size, rows - start), length, tuple(outputs)))
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in outputs}

    def _has_memory_for(self, jobs: list[_Job[Tensors]], further: _Job[Tensors]) -> bool:
        signature, jobs = self._signature, [*jobs, further]
        sizes = {SEQUENCE: further.length}
        sizes |= {
            axis: max(job.rows[mask].shape[1] for job in jobs) for axis, mask in signature.masks.items()
        }
        specs = [*signature.inputs.values(), *(signature.outputs[name] for name in further.outputs)]
        row_bytes = 4 * sum(math.prod(sized(spec.shape[1:], sizes)) for spec in specs)
        return sum(job.count for job in jobs) * row_bytes <= _MAX_PADDED_BYTES

    def _collate(self, jobs: list[_Job[Tensors]]) -> Tensors:
        return {name: _concatenated([job.rows[name] for job in jobs]) for name in jobs[0].rows}


class TextBatcher(_Batcher[tuple[Sequence[Encoded], int]]):
    """Takes the tokenizer's lists, so that arrays are made once for a batch and not for each request."""

    async def run(self, encodings: Sequence[Encoded], adapter: int, output: str) -> np.ndarray:
        """`output` has one vector for each row."""
        parts = []
        start = 0
        while start < len(encodings):
            longest = max(1, *map(len, encodings[start : start + MAX_BATCH_ROWS]))
            part = encodings[start : start + self._rows_in_a_job(longest)]
            parts.append((await self._submit((part, adapter), len(part), longest, (output,)))[output])
            start += len(part)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _collate(self, jobs: list[_Job[tuple[Sequence[Encoded], int]]]) -> Tensors:
        inputs = padded(self._signature, [encoding for job in jobs for encoding in job.rows[0]])
        if self._signature.adapters:
            inputs[ADAPTER_IDS] = np.repeat([job.rows[1] for job in jobs], [job.count for job in jobs])
        return inputs


def _concatenated(parts: list[np.ndarray]) -> np.ndarray:
    """The other axes are padded with zeros. In a mask, zero marks padding."""
    if len(parts) == 1:
        return parts[0]
    sizes = map(max, zip(*(part.shape[1:] for part in parts), strict=True))
    whole = np.zeros((sum(map(len, parts)), *sizes), parts[0].dtype)
    start = 0
    for part in parts:
        whole[start : start + len(part), *map(slice, part.shape[1:])] = part
        start += len(part)
    return whole
