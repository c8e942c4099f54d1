"""A list of kernels and the frame that they share: first as it is built, and then compiled."""

from typing import NamedTuple

import numpy as np

from blockc.backends.native.codegen.instructions import CACHE_LINE
from blockc.backends.native.codegen.language import F32, Type
from blockc.backends.native.isa import InstructionSet
from blockc.backends.native.kernels.base import (
    FAULT,
    MEASURE_SCRATCH,
    Buffer,
    Kernel,
    Size,
    compile_kernel,
    round_up,
)
from blockc.backends.native.kernels.rows import Rows, Stage
from blockc.backends.native.memory import Arena, address_of
from blockc.backends.native.thread_pool import ThreadPool, callable_at
from blockc.backends.native.workspace import Allocation, Workspace, plan_buffers
from blockc.bundle import kernels
from blockc.errors import InputError

_WEIGHT_BLOCK_BYTES = 2**26
_ALIASING_BYTES = 1024


class Launch(NamedTuple):
    scope: str
    kernel: Kernel


class ScheduleBuilder:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.steps: list[Launch] = []
        self.frame = [0]
        """Each slot's value, if that is the same in all calls. The first is `FAULT`."""
        self.constants: list[np.ndarray] = []
        self.temporaries: dict[int, Allocation] = {}
        self._arena = Arena(_WEIGHT_BLOCK_BYTES)
        self.threads = self.size()

    def size(self, value: int = 0) -> Size:
        self.frame.append(value)
        return Size(len(self.frame) - 1)

    def external(self, kind: Type, width: int) -> Buffer:
        """Each call gives its address."""
        return Buffer(self.size().slot, kind, width, width)

    def constant(self, array: np.ndarray, kind: Type) -> Buffer:
        """The engine's own copy. A vector serves as every row of a matrix."""
        own = self._arena.copy(array)
        self.constants.append(own)
        width = (own[0] if own.ndim > 1 else own).nbytes // kind.size
        return Buffer(self.size(address_of(own)).slot, kind, width, width if own.ndim > 1 else 0)

    def temporary(self, rows: Size, width: int, kind: Type = F32) -> Buffer:
        """`rows` is a size that the call gives, and a bound on the rows that are used."""
        row_bytes = width * kind.size
        if width > 1:
            row_bytes = round_up(row_bytes, CACHE_LINE)
            # Otherwise a column of many rows would fall into a few sets of the cache.
            row_bytes += 0 if row_bytes % _ALIASING_BYTES else CACHE_LINE
        slot = self.size().slot
        self.temporaries[slot] = Allocation(rows, row_bytes)
        return Buffer(slot, kind, width, row_bytes // kind.size)

    def add(self, scope: str, kernel: Kernel) -> None:
        self.steps.append(Launch(scope, kernel))

    def add_stage(self, scope: str, rows: Size, stage: Stage) -> None:
        """It joins the stages before it, since a stage reads only its own row of what has as many rows."""
        last = self.steps[-1].kernel if self.steps else None
        if isinstance(last, Rows) and last.rows == rows:
            self.steps[-1] = self.steps[-1]._replace(kernel=Rows((*last.stages, stage), rows))
        else:
            self.add(scope, Rows((stage,), rows))


class Schedule:
    """Compiled, and ready for any number of calls at once."""

    def __init__(self, built: ScheduleBuilder, threads: int, spin: bool) -> None:
        self.steps = built.steps
        self._constants = built.constants
        self._frame = np.array(built.frame, np.int64)
        self._frame[built.threads.slot] = threads
        addresses, slots = zip(*(compile_kernel(step.kernel, built.isa) for step in built.steps), strict=True)
        self._slots = [np.array(each, np.int64) for each in slots]
        self._table = np.array(list(zip(addresses, map(address_of, self._slots), strict=True)), np.int64)
        self._table_address = address_of(self._table)
        self.allocations = plan_buffers(built.temporaries, slots)
        self.scratch_bytes = max(callable_at(each, 4)(0, 0, MEASURE_SCRATCH, 0) for each in set(addresses))
        self._pool = ThreadPool(threads, spin, self.scratch_bytes, built.isa)
        self.threads = threads

    def listing(self, entry: str) -> kernels.KernelList:
        """A kernel that passes over rows is named after its stages."""
        found = []
        for scope, kernel in self.steps:
            parts = kernel.stages if isinstance(kernel, Rows) else (kernel,)
            found.append(kernels.Kernel(name="+".join(type(part).__name__ for part in parts), kind=scope))
        return kernels.KernelList(entry=entry, kernels=tuple(found))

    def new_workspace(self) -> Workspace:
        return Workspace(self._frame.copy(), self.allocations, self.scratch_bytes)

    def run(self, workspace: Workspace, first: int, stop: int) -> None:
        self._pool.run(self._table_address, first, stop, workspace.frame_address, workspace.scratch_address)
        if workspace.frame[FAULT]:
            workspace.frame[FAULT] = 0
            raise InputError(
                "an id, a length or a position is out of range", "call the engine through `Engine`"
            )
