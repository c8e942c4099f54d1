"""The threads of one engine. They run generated code only, and so never hold the GIL."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from inspect import signature

import numpy as np

from blockc.backends.native import dispatch
from blockc.backends.native.codegen.jit import compiled
from blockc.backends.native.isa import InstructionSet
from blockc.backends.native.memory import Arena, address_of

_SPIN_CYCLES = {True: 2**21, False: 2**16}
"""Long enough to bridge the Python between two decoding steps, or only the gap between two kernels."""


def callable_at(address: int, parameters: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(address)


def _compile(emit: Callable[..., None], isa: InstructionSet) -> Callable[..., int]:
    parameters = len(signature(emit).parameters)
    return callable_at(compiled(emit.__name__, isa, parameters, emit), parameters)


class Pool:
    """One call at a time has the workers. Any other goes on with its own thread, until they are free."""

    def __init__(self, threads: int, spin: bool, scratch_bytes: int, isa: InstructionSet) -> None:
        self.threads = threads
        self._spin = spin
        self._scratch_bytes = scratch_bytes
        self._lead, self._follow, self._dismiss = (
            _compile(each, isa) for each in (dispatch.lead, dispatch.follow, dispatch.dismiss)
        )
        self._process = 0

    def run(self, steps: int, first: int, stop: int, frame: int, scratch: int) -> None:
        """The arguments are those of `dispatch.lead`."""
        if self._process != os.getpid():  # also in a child of `fork`, which has none of the threads
            self._start()
        board, turn = self._shared
        while first < stop:
            has_workers = turn.acquire(blocking=False)
            try:
                first = self._lead(
                    board, self.threads if has_workers else 1, steps, first, stop, frame, scratch
                )
            finally:
                if has_workers:
                    turn.release()

    def _start(self) -> None:
        board = Arena().take((dispatch.FIRST_RANGE + dispatch.LINE * self.threads,), np.int64)
        self._shared = address_of(board), threading.Lock()
        self._process = os.getpid()
        weakref.finalize(self, _dismiss, self._dismiss, board)
        for thread in range(1, self.threads):
            scratch = Arena().take((self._scratch_bytes,), np.uint8)
            arguments = self._follow, board, self.threads, thread, scratch, _SPIN_CYCLES[self._spin]
            threading.Thread(target=_follow, args=arguments, name="blockc-native", daemon=True).start()


def _follow(
    follow: Callable[..., int], board: np.ndarray, threads: int, thread: int, scratch: np.ndarray, spin: int
) -> None:
    """The thread keeps its memory alive, and nothing else."""
    follow(address_of(board), threads, thread, address_of(scratch), spin)


def _dismiss(dismiss: Callable[..., int], board: np.ndarray) -> None:
    dismiss(address_of(board))
