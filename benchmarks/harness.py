"""Times engines in turn, each in a process of its own.

An idle process is suspended, because thread pools spin after their work and would slow the next engine.
"""

import faulthandler
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

Inputs = Mapping[str, np.ndarray]
Round = dict[str, float]
Start = Callable[[], Callable[[Any], Any]]
"""Loads an engine, and returns a function from its inputs to its output."""

# Short turns, because a shared machine's speed drifts within a second.
_SECONDS_PER_TURN = 0.03


LIMITED_TO_AVX2 = "BLOCKC_BENCH_AVX2"


def limit_to_avx2() -> None:
    """For engines that start from now on. ONNX Runtime has no such switch, and llama.cpp is built so."""
    switches = LIMITED_TO_AVX2, "ONEDNN_MAX_CPU_ISA", "CT2_FORCE_CPU_ISA"
    os.environ.update(dict.fromkeys(switches, "AVX2"))


def run_python(*arguments: object) -> float:
    """Seconds for the whole process, imports included."""
    began = time.perf_counter()
    result = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stdout + result.stderr)
    return time.perf_counter() - began


def _serve(start: Start, connection: Connection) -> None:
    faulthandler.enable()
    run = start()
    connection.send(None)
    while True:
        inputs, times = connection.recv(), []
        while sum(times) < _SECONDS_PER_TURN:
            began = time.perf_counter()
            output = run(inputs)
            times.append(time.perf_counter() - began)
        # A first call that is short is mostly spent refilling the caches that the last engine took.
        connection.send((output, statistics.median(times[1:] or times)))


class Worker:
    def __init__(self, start: Start) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        child = context.Process(target=_serve, args=(start, theirs), daemon=True)
        child.start()
        theirs.close()
        self._connection.recv()
        self._process = psutil.Process(child.pid)
        self._process.suspend()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: Any) -> None:
        self._process.kill()

    def turn(self, inputs: Any) -> tuple[Any, float]:
        self._process.resume()
        self._connection.send(inputs)
        result = self._connection.recv()
        self._process.suspend()
        return result


def race(
    workers: Mapping[str, Worker], inputs: Inputs, seconds: float
) -> tuple[dict[str, np.ndarray], list[Round]]:
    """Each engine's output from a warm-up round, and at least three timed rounds in shuffled order."""
    outputs = {name: worker.turn(inputs)[0] for name, worker in workers.items()}
    rounds, began = [], time.perf_counter()
    while len(rounds) < 3 or time.perf_counter() - began < seconds:
        rounds.append(
            {name: workers[name].turn(inputs)[1] for name in random.sample(list(workers), len(workers))}
        )
    return outputs, rounds


def typical_seconds(rounds: list[Round]) -> dict[str, float]:
    """Each engine's median time, once the machine's drift from round to round is divided out."""
    paces = [statistics.geometric_mean(times.values()) for times in rounds]
    return {
        name: statistics.median(paces)
        * statistics.median(times[name] / pace for times, pace in zip(rounds, paces, strict=True))
        for name in sorted(rounds[0], key=lambda name: str(name).lower())
    }
