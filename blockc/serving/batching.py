"""Runs the rows of many requests as one batch. None waits: a batch is what came during the last."""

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

# Padding costs no arithmetic, but the arrays around a call hold it.
_MAX_PADDED_BYTES = 2**26
_MAX_ROWS = 128
# A call cannot be interrupted, so this bounds how long others wait, unless one row is longer.
_MAX_TOKENS = 8192


@dataclass(frozen=True)
class _Job:
    inputs: Tensors
    outputs: tuple[str, ...]
    shape: tuple[int, int]
    """Its rows and its length."""
    answer: asyncio.Future[Tensors]


class Batcher:
    """All but the engine's call happens on the event loop."""

    def __init__(self, engine: Engine, thread: Executor, metrics: Metrics) -> None:
        self._engine, self._signature, self._thread, self._metrics = engine, engine.signature, thread, metrics
        decoding = engine.bundle.manifest.decoding
        self._most_tokens = decoding.most_tokens if decoding else _MAX_TOKENS
        self._waiting: deque[_Job] = deque()
        self._working: asyncio.Task[None] | None = None

    async def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """On checked inputs. A large request goes a part at a time, so that others get their turns."""
        rows, length = self._signature.mask(inputs).shape
        parts, size = [], min(self._signature.max_batch, _MAX_ROWS, max(1, self._most_tokens // length))
        for start in range(0, rows, size):
            part = {name: x[start : start + size] for name, x in inputs.items()}
            job = _Job(part, tuple(outputs), (min(size, rows - start), length), asyncio.Future())
            self._waiting.append(job)
            if not self._working or self._working.done():
                self._working = asyncio.create_task(self._work())
            parts.append(await job.answer)
        return (
            parts[0]
            if len(parts) == 1
            else {name: np.concatenate([x[name] for x in parts]) for name in outputs}
        )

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
        """The oldest job, and those behind it that ask for the same and fit."""
        waiting, batch = [job for job in self._waiting if not job.answer.cancelled()], list[_Job]()
        self._waiting.clear()
        rows, tokens, sizes = 0, 0, dict[str, int]()
        for job in waiting:
            wider = {axis: max(size, sizes.get(axis, 0)) for axis, size in self._sizes(job).items()}
            more = rows + job.shape[0]
            if not batch or (
                job.outputs == batch[0].outputs
                and more <= _MAX_ROWS
                and tokens + math.prod(job.shape) <= self._most_tokens
                and more * self._bytes_per_row(job.outputs, wider) <= _MAX_PADDED_BYTES
            ):
                batch.append(job)
                rows, tokens, sizes = more, tokens + math.prod(job.shape), wider
            else:
                self._waiting.append(job)
        return batch

    def _sizes(self, job: _Job) -> dict[str, int]:
        masks = self._signature.masks.items()
        return dict([(SEQUENCE, job.shape[1]), *((axis, job.inputs[mask].shape[1]) for axis, mask in masks)])

    def _bytes_per_row(self, outputs: Sequence[str], sizes: dict[str, int]) -> int:
        specs = [*self._signature.inputs.values(), *(self._signature.outputs[name] for name in outputs)]
        return 4 * sum(math.prod(sized(spec.shape[1:], sizes)) for spec in specs)

    def _compute(self, jobs: list[_Job]) -> list[Tensors | Exception]:
        try:
            inputs = {name: _joined([job.inputs[name] for job in jobs]) for name in jobs[0].inputs}
            found = self._engine.run(outputs=jobs[0].outputs, **inputs)
        except Exception as error:
            # Whatever went wrong, it fails only the request that causes it.
            return [error] if len(jobs) == 1 else [self._compute([job])[0] for job in jobs]
        mask, results, start = self._signature.mask(inputs), list[Tensors | Exception](), 0
        self._metrics.batch_rows.observe(len(mask))
        self._metrics.input_tokens.inc(int(mask.sum()))
        for rows, length in (job.shape for job in jobs):
            own = {
                name: x[start : start + rows, :length] if x.ndim == 3 else x[start : start + rows]
                for name, x in found.items()
            }
            is_finite = all(np.isfinite(x).all() for x in own.values())
            results.append(
                own if is_finite else CheckError("the input overflows this engine", "scale it down")
            )
            start += rows
        return results


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Padded with zeros, which in a mask mark padding."""
    if len(parts) == 1:
        return parts[0]
    sizes = map(max, zip(*(part.shape[1:] for part in parts), strict=True))
    whole, start = np.zeros((sum(map(len, parts)), *sizes), parts[0].dtype), 0
    for part in parts:
        whole[start : start + len(part), *map(slice, part.shape[1:])] = part
        start += len(part)
    return whole
