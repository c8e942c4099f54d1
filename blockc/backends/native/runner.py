"""Runs an entry on generated kernels."""

import time
from collections import deque
from collections.abc import Collection

import numpy as np

from blockc.backends.cores import usable_cores
from blockc.backends.native import isa, ports
from blockc.backends.native.memory import address_of
from blockc.backends.native.operands import Precision
from blockc.backends.native.ports import Port
from blockc.backends.native.schedule import Schedule, ScheduleBuilder
from blockc.backends.native.scheduler import Scheduler
from blockc.backends.native.waves import TOKENS_PER_THREAD, Wave, waves
from blockc.backends.native.weights import PROGRAM, WeightFile, read_entries
from blockc.backends.native.workspace import Workspace
from blockc.backends.runner import EntryRunner, NodeTime, Tensors
from blockc.bundle.folder import WEIGHTS, Bundle
from blockc.bundle.signature import BATCH, FIRST_READS, LAST_READS, READ, READS, SEQUENCE, token_axis
from blockc.ir.serialization import reading_ir

_INDEXES = {READ: token_axis(SEQUENCE), FIRST_READS: READS, LAST_READS: READS}
"""The axis into which each of these inputs points."""


class NativeRunner(EntryRunner):
    def __init__(
        self,
        bundle: Bundle,
        name: str,
        precision: Precision,
        threads: int | None = None,
        spin: bool = True,
        traced: Collection[str] = (),
    ) -> None:
        builder = ScheduleBuilder(isa.this_cpu())
        self.device = f"cpu ({builder.isa})"
        graphs = read_entries(bundle.path / PROGRAM)
        with reading_ir(bundle.path / PROGRAM):
            scheduled = Scheduler(graphs[name], builder, WeightFile(bundle.path / WEIGHTS), precision, traced)
        self._sizes = scheduled.sizes
        self.inputs = scheduled.inputs
        self.outputs = scheduled.outputs
        self.caches = scheduled.caches
        self.model_kernels = len(builder.steps)
        self._add_optional_kernels(builder)
        self.schedule = Schedule(builder, threads or usable_cores() or 1, spin)
        self.times: list[NodeTime] | None = None
        """If it is a list, each kernel runs by itself and adds its time."""
        self._idle = deque[Workspace]()

    def _add_optional_kernels(self, builder: ScheduleBuilder) -> None:
        """Those that only some calls run, after the model's."""

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        arrays, sizes = ports.checked_inputs(self.inputs, inputs)
        results = ports.allocate(self.outputs, sizes)
        if sizes[BATCH] == 1 or max(sizes.values()) <= self.schedule.threads * TOKENS_PER_THREAD:
            self._run_wave(arrays | results, sizes)
            return results
        for wave in waves(arrays, sizes, self.schedule.threads):
            own_sizes = sizes | {axis: part.stop - part.start for axis, part in wave.items()}
            self._run_wave(self._cut(arrays | results, wave), own_sizes)
        return results

    def _cut(self, arrays: Tensors, wave: Wave) -> Tensors:
        every = self.inputs | self.outputs
        own = {name: x[wave[str(every[name].shape[0])]] for name, x in arrays.items()}
        return own | {name: own[name] - wave[axis].start for name, axis in _INDEXES.items() if name in own}

    def _run_wave(self, arrays: Tensors, sizes: dict[str, int]) -> None:
        workspace = self.borrow()
        self.fill(workspace, self.inputs | self.outputs, arrays, sizes)
        self.launch(workspace, 0, self.model_kernels)

    def borrow(self) -> Workspace:
        """`launch` gives it back."""
        try:
            return self._idle.pop()
        except IndexError:
            return self.schedule.new_workspace()

    def fill(
        self, workspace: Workspace, used: dict[str, Port], arrays: Tensors, sizes: dict[str, int]
    ) -> None:
        workspace.filled_with = None
        for axis, size in self._sizes.items():
            workspace.frame[size.slot] = sizes.get(str(axis), 0)
        for name, port in used.items():
            workspace.frame[port.buffer.slot] = address_of(arrays[name])
        workspace.make_room()

    def launch(self, workspace: Workspace, first: int, stop: int) -> None:
        if self.times is None:
            self.schedule.run(workspace, first, stop)
        else:
            for at in range(first, stop):
                began = time.time_ns()
                self.schedule.run(workspace, at, at + 1)
                self.times.append(
                    NodeTime(self.schedule.steps[at].scope, began, (time.time_ns() - began) / 1e3)
                )
        self._idle.append(workspace)
