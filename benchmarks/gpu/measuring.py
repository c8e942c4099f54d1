"""The clock, the device's limits, and a process for each engine, so that all can be built at once."""

import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu import contenders
from benchmarks.gpu.workloads import Workload

PEERS = (contenders.ORACLE, contenders.EAGER, contenders.COMPILED)
_WARM_UPS, _SECONDS = 5, 1.0


def seconds_of(call: Callable[[], object], device: str) -> float:
    """Between two events on the device. Every engine's call ends by waiting for its own stream."""
    if device == "cpu":
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def limits(device: str, small: bool) -> tuple[float, float]:
    """FLOP/s of a large product in bf16, and bytes/s of reading a large tensor."""
    side = 512 if small else 8192
    square = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    stream = torch.ones(2**24 if small else 2**30, device=device)
    product, read = (
        min(seconds_of(call, device) for _ in range(20)) for call in (lambda: square @ square, stream.sum)
    )
    return 2 * side**3 / product, stream.nbytes / read


def _times(job: contenders.Job, workload: Workload, device: str) -> list[float]:
    job.prepare()
    times = [seconds_of(partial(job.call, step), device) for step in range(workload.calls)]
    # A median would hide the calls that miss a CUDA graph.
    return [statistics.mean(times)] * len(times) if workload.fresh_batches else times


def _jobs(name: str, loads: list[Workload], source: Path, device: str) -> dict[str, contenders.Job]:
    model, vocab = loads[0].model, transformers.AutoConfig.from_pretrained(source).vocab_size
    if name in PEERS:
        make = partial(contenders.peer_job, name, contenders.load_peer(name, model, source, device))
    elif name in contenders.EXPORTED:
        make = partial(
            contenders.exported_job, name, contenders.load_peer(name, model, source, "cpu"), source
        )
    else:
        make = partial(contenders.blockc_job, contenders.build_engine(name, model, source, device, loads))
    return {each.name: make(each, vocab) for each in loads}


@torch.no_grad()
def _work(
    name: str, loads: list[Workload], source: Path, device: str, turns: Any, connection: Connection
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with turns:
            jobs = _jobs(name, loads, source, device)
            for workload in loads * (name != contenders.ORACLE) * _WARM_UPS:
                _times(jobs[workload.name], workload, device)
            results = {label: job.result() for label, job in jobs.items()}
        connection.send(results)
        while workload := connection.recv():
            times: list[float] = []
            while sum(times) < _SECONDS:
                times += _times(jobs[workload.name], workload, device)
            connection.send(statistics.median(times))
    except Exception:
        connection.send(RuntimeError(traceback.format_exc()))


class Worker:
    def __init__(self, name: str, loads: list[Workload], source: Path, device: str, turns: Any) -> None:
        self.name, self.loads, context = name, loads, multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(name, loads, source, device, turns, theirs))
        self._process.start()
        theirs.close()
        self._is_idle = False

    def receive(self, deadline: float) -> Any:
        """First the results of all its workloads. Raises `RuntimeError` if it fails or is late."""
        self._is_idle = False
        try:
            if not self._connection.poll(max(0, deadline - time.monotonic())):
                raise RuntimeError("it was not ready in time")
            answer = self._connection.recv()
        except EOFError:
            raise RuntimeError("its process died") from None
        if isinstance(answer, RuntimeError):
            raise answer
        self._is_idle = True
        return answer

    def time(self, workload: Workload, deadline: float) -> float:
        self._connection.send(workload)
        return float(self.receive(deadline))

    def stop(self) -> None:
        """One that is still building would not notice a request, so only an idle one is waited for."""
        if self._is_idle:
            with suppress(OSError):
                self._connection.send(None)
            self._process.join(2)
        self._process.kill()
