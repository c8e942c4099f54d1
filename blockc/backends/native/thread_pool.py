"""The threads of one entry. They run generated code only, and so never hold the GIL."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from inspect import signature

import numpy as np

from blockc.backends.native import work_sharing
from blockc.backends.native.codegen.jit import compiled
from blockc.backends.native.isa import InstructionSet
from blockc.backends.native.memory import Arena, address_of
from blockc.errors import MachineError

_SPIN_CYCLES = {True: 2**21, False: 2**16}
"""Long enough to bridge the Python between two decoding steps, or only the gap between two kernels."""


def callable_at(address: int, parameters: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(address)


def _compile(emit: Callable[..., None], isa: InstructionSet) -> Callable[..., int]:
    parameters = len(signature(emit).parameters)
    return callable_at(compiled(emit.__name__, isa, parameters, emit), parameters)


class ThreadPool:
    def __init__(self, threads: int, spin: bool, scratch_bytes: int, isa: InstructionSet) -> None:
        self.threads = threads
        self._spin = spin
        self._scratch_bytes = scratch_bytes
        self._lead, self._follow, self._dismiss = (
            _compile(each, isa) for each in (work_sharing.lead, work_sharing.follow, work_sharing.dismiss)
        )
        self._boards: dict[int, np.ndarray] = {}
        """By process, since a child of `fork` has none of its parent's threads."""
        self._calls: list[None] = []
        """An item for each running call. Unlike adding to a number, appending is atomic."""

    def run(self, steps: int, first: int, stop: int, frame: int, scratch: int) -> None:
        """The arguments are those of `work_sharing.lead`."""
        board = self._boards.get(os.getpid())
        address = address_of(self._start() if board is None else board)
        self._calls.append(None)
        try:
            while first < stop:
                # With a call for each core, workers would only take the cores from other calls.
                team = 1 if len(self._calls) >= self.threads else self.threads
                first = self._lead(address, team, steps, first, stop, frame, scratch)
        finally:
            self._calls.pop()

    def _start(self) -> np.ndarray:
        own = Arena().take((work_sharing.FIRST_RANGE + work_sharing.LINE * self.threads,), np.int64)
        board = self._boards.setdefault(os.getpid(), own)
        if board is not own:  # another call has just started them
            return board
        weakref.finalize(self, _dismiss, self._dismiss, board)
        for thread in range(1, self.threads):
            scratch = Arena().take((self._scratch_bytes,), np.uint8)
            arguments = self._follow, board, self.threads, thread, scratch, _SPIN_CYCLES[self._spin]
            try:
                threading.Thread(target=_follow, args=arguments, name="blockc-native", daemon=True).start()
            except RuntimeError as error:
                raise MachineError(
                    f"cannot start {self.threads} threads: {error}", "lower `threads`"
                ) from None
        return board


def _follow(
    follow: Callable[..., int], board: np.ndarray, threads: int, thread: int, scratch: np.ndarray, spin: int
) -> None:
    """The thread keeps its memory alive, and nothing else."""
    follow(address_of(board), threads, thread, address_of(scratch), spin)


def _dismiss(dismiss: Callable[..., int], board: np.ndarray) -> None:
    dismiss(address_of(board))
