"""Times engines in turn, each in a process of its own.

An idle process is suspended, because thread pools spin after their work and would slow the next engine.
"""

import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

Inputs = Mapping[str, np.ndarray]
Start = Callable[[], Callable[[Inputs], np.ndarray]]
"""Loads an engine, and returns a function from NumPy inputs to a NumPy output."""

_SECONDS_PER_TURN = 0.15


def _serve(start: Start, connection: Connection) -> None:
    run = start()
    connection.send(None)
    while True:
        inputs = connection.recv()
        output, times = run(inputs), []  # untimed: it refills the caches that the last engine took
        while sum(times) < _SECONDS_PER_TURN:
            began = time.perf_counter()
            run(inputs)
            times.append(time.perf_counter() - began)
        connection.send((output, statistics.median(times)))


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

    def turn(self, inputs: Inputs) -> tuple[np.ndarray, float]:
        self._process.resume()
        self._connection.send(inputs)
        result = self._connection.recv()
        self._process.suspend()
        return result


def race(
    workers: Mapping[str, Worker], inputs: Inputs, rounds: int
) -> tuple[dict[str, np.ndarray], dict[str, list[float]]]:
    """Each engine's output and its seconds in each round. The order is shuffled every round."""
    order, shuffler = list(workers), random.Random(0)
    outputs, times = {}, {name: [] for name in workers}
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            outputs[name], seconds = workers[name].turn(inputs)
            times[name].append(seconds)
    return outputs, times
