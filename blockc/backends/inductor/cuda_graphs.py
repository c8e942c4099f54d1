"""The CUDA graphs of one engine, and the pool of device memory that they share."""

import logging
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from blockc.backends.cuda.graph_cache import GraphCache
from blockc.backends.cuda.staging import Staging
from blockc.backends.inductor.transfer import Blocks, Transfer

MAX_GRAPHS, REPEATS = 512, 2
"""Ragged traffic has a few hundred shapes, and a capture costs about one call."""
# All graphs share one block of this size for their inputs and results. A call that moves more
# is not bound by launches.
MAX_TRANSFER_BYTES = 2**25
POOL_SHARE = 1 / 16
"""Of the device's memory."""

# PyTorch allows one capture at a time in a process.
_capturing = threading.Lock()
# After a failed capture, PyTorch 2.11's allocator of pinned memory still points at the graph object.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class CudaGraph(NamedTuple):
    """A whole call, from the upload to the download."""

    transfer: Transfer
    graph: torch.cuda.CUDAGraph


class MemoryMeter:
    """An upper bound on the device memory that a computation holds at once.

    PyTorch's own peak is of no use here: the whole process shares it, and so would notice a reset.
    """

    def __init__(self) -> None:
        self.peak = 0
        self._first = self._last = _memory_stats("allocated_bytes")

    def mark(self) -> None:
        """Counts what was held at the last mark, and all that has been allocated since."""
        now = _memory_stats("allocated_bytes")
        held = self._last["current"] - self._first["current"]
        self.peak = max(self.peak, held + now["allocated"] - self._last["allocated"])
        self._last = now


class CudaGraphCache:
    """Graphs can share their memory, because a call's results leave it before the next call."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Nothing else runs on this stream, so its cuBLAS workspace lies in the graphs' own pool.
        # Otherwise, dropping one graph would free that workspace under the others.
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._graphs = GraphCache[CudaGraph](MAX_GRAPHS, REPEATS)
        self._max_pool_bytes = POOL_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._pool_bytes = 0
        self._too_large = deque[Hashable](maxlen=MAX_GRAPHS)
        self._blocks: Blocks | None = None
        self._has_failed = False

    def get(self, key: Hashable) -> CudaGraph | None:
        return self._graphs.get(key)

    def wants(self, key: Hashable) -> bool:
        return not self._has_failed and self._graphs.is_worth_keeping(key) and key not in self._too_large

    def capture(
        self,
        key: Hashable,
        staging: Staging,
        compute: Callable[[Transfer], None],
        peak_bytes: int,
    ) -> None:
        """Records `compute` without running it, unless it moves too much or the pool has no room for it."""
        other = self._graphs.any()
        if other is None:  # the pool went with its last graph
            self._pool_bytes = 0
        if staging.host_bytes > MAX_TRANSFER_BYTES or self._pool_bytes + peak_bytes > self._max_pool_bytes:
            self._too_large.append(key)
            return
        self._blocks = self._blocks or Blocks.allocate(MAX_TRANSFER_BYTES, MAX_TRANSFER_BYTES, self._device)
        transfer = Transfer(staging, self._blocks)
        pool = other.graph.pool() if other else torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with _capturing:
            reserved = _memory_stats("reserved_bytes")["allocated"]
            try:
                self._record(graph, pool, lambda: compute(transfer))
            except RuntimeError as error:  # the call already has its result, which is right
                self._has_failed = True
                # As text, or a handler that keeps the record would keep the engine.
                logging.getLogger("blockc").warning(
                    "no more CUDA graphs: %s", str(error.__context__ or error)
                )
                self._leave_capture_mode(graph, pool)
            else:
                self._pool_bytes += _memory_stats("reserved_bytes")["allocated"] - reserved
                self._graphs.keep(key, CudaGraph(transfer, graph))

    def _record(self, graph: torch.cuda.CUDAGraph, pool: Any, compute: Callable[[], object]) -> None:
        with torch.cuda.stream(self._stream):
            # This may create the random generator's tensors, which the process's other graphs write to.
            with torch.inference_mode(False):
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                compute()
            finally:
                graph.capture_end()

    def _leave_capture_mode(self, failed: torch.cuda.CUDAGraph, pool: Any) -> None:
        """When CUDA invalidates a capture, PyTorch 2.11 raises before it has undone its own part."""
        failed.reset()
        _failed_graphs.append(failed)
        with suppress(RuntimeError):  # the first call raises if PyTorch has done both already
            torch._C._cuda_endAllocateToPool(self._device.index, pool)
            torch._C._cuda_releasePool(self._device.index, pool)
        # Only a capture that ends well releases the random generator. An empty one needs no memory.
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
            self._record(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), dict)


def _memory_stats(kind: str) -> dict[str, int]:
    """`current` bytes, and those ever `allocated`, on the current stream's device."""
    stats: dict[str, int] = torch.cuda.memory_stats_as_nested_dict()[kind]["all"]
    return stats
