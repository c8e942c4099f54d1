"""Runs one entry on generated kernels."""

import math
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import DTypeLike

from blockc.backends.cores import usable_cores
from blockc.backends.native import isa
from blockc.backends.native.codegen.language import (
    F64,
    I64,
)
from blockc.backends.native.kernels.sampling import Sample
from blockc.backends.native.memory import Arena, address_of
from blockc.backends.native.operands import Precision
from blockc.backends.native.schedule import Schedule, ScheduleBuilder, Workspace
from blockc.backends.native.scheduler import CachePort, Port, Scheduler
from blockc.backends.native.waves import TOKENS_PER_THREAD, Wave, waves
from blockc.backends.native.weights import PROGRAM, WeightFile, read_entries
from blockc.backends.runner import CHOSEN, DRAWS, BoundCache, EntryRunner, NodeTime, Sampler, Step, Tensors
from blockc.bundle.folder import WEIGHTS, Bundle
from blockc.bundle.signature import (
    BATCH,
    DECODE,
    FIRST_READS,
    LAST_READS,
    READ,
    READS,
    SEQUENCE,
    Entry,
    sized,
    token_axis,
)
from blockc.errors import InputError
from blockc.ir.serialization import reading_ir

_INDEXES = {READ: token_axis(SEQUENCE), FIRST_READS: READS, LAST_READS: READS}
"""The axis into which each of these inputs points."""
_LONGEST_HEAD_ON_HUGE_PAGES = 2**18
_CACHE_BLOCK_BYTES = 2**23
_STEP_TOKENS = f"{BATCH}*{SEQUENCE}"


class NativeRunner(EntryRunner, Sampler):
    def __init__(
        self,
        bundle: Bundle,
        entry: Entry,
        precision: Precision,
        threads: int | None = None,
        spin: bool = True,
        traced: Collection[str] = (),
    ) -> None:
        builder = ScheduleBuilder(isa.this_cpu())
        self.device = f"cpu ({builder.isa})"
        name = next(name for name, each in bundle.manifest.entries.items() if each.graph == entry.graph)
        graphs = read_entries(bundle.path / PROGRAM)
        with reading_ir(bundle.path / PROGRAM):
            scheduled = Scheduler(graphs[name], builder, WeightFile(bundle.path / WEIGHTS), precision, traced)
        self._sizes = scheduled.sizes
        self._inputs = scheduled.inputs
        self._outputs = scheduled.outputs
        self._caches = scheduled.caches
        self._model_steps = len(builder.steps)
        self._is_decoder = name == DECODE
        if self._is_decoder:
            self._draws = Port(builder.external(F64, 4), (READS, 4))
            self._chosen = Port(builder.external(I64, 1), (READS,))
            logits = self._outputs["logits"].buffer
            builder.add(
                "sampling", Sample(logits, self._draws.buffer, self._sizes[READS], self._chosen.buffer)
            )
        self.schedule = Schedule(builder, threads or usable_cores() or 1, spin)
        self.times: list[NodeTime] | None = None
        """If it is a list, each kernel runs by itself and adds its time."""
        self._idle = deque[Workspace]()
        self._short_caches = Arena(_CACHE_BLOCK_BYTES)
        self._allocating = threading.Lock()

    @property
    def sampler(self) -> Sampler | None:  # type: ignore[override]
        return self if self._is_decoder else None

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        arrays, sizes = _checked(self._inputs, inputs)
        results = _allocate(self._outputs, sizes)
        workspace = self._workspace()
        if sizes[BATCH] == 1 or max(sizes.values()) <= self.schedule.threads * TOKENS_PER_THREAD:
            self._run_wave(workspace, arrays | results, sizes)
        else:
            for wave in waves(arrays, sizes, self.schedule.threads):
                own_sizes = sizes | {axis: part.stop - part.start for axis, part in wave.items()}
                self._run_wave(workspace, self._cut(arrays | results, wave), own_sizes)
        self._idle.append(workspace)
        return results

    def _workspace(self) -> Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return self.schedule.new_workspace()

    def _cut(self, arrays: Tensors, wave: Wave) -> Tensors:
        ports = self._inputs | self._outputs
        own = {name: x[wave[str(ports[name].shape[0])]] for name, x in arrays.items()}
        return own | {name: own[name] - wave[axis].start for name, axis in _INDEXES.items() if name in own}

    def _run_wave(self, workspace: Workspace, arrays: Tensors, sizes: dict[str, int]) -> None:
        self._enter(workspace, self._inputs | self._outputs, arrays, sizes)
        self._launch(workspace, 0, self._model_steps)

    def _enter(
        self, workspace: Workspace, ports: dict[str, Port], arrays: Tensors, sizes: dict[str, int]
    ) -> None:
        for axis, size in self._sizes.items():
            workspace.frame[size.slot] = sizes.get(str(axis), 0)
        for name, port in ports.items():
            workspace.frame[port.buffer.slot] = address_of(arrays[name])
        workspace.make_room()

    def _launch(self, workspace: Workspace, first: int, stop: int) -> None:
        if self.times is None:
            return self.schedule.run(workspace, first, stop)
        for at in range(first, stop):
            began = time.time_ns()
            self.schedule.run(workspace, at, at + 1)
            self.times.append(NodeTime(self.schedule.steps[at].scope, began, (time.time_ns() - began) / 1e3))
        return None

    def zeros(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        rows, _, length, _ = shape
        port = self._caches[name]
        shape = _cache_shape(port, rows, port.heads.capacity_for(length))
        # A huge page costs far less to touch than its small ones, but a long row may never reach most of it.
        if math.prod(shape[2:]) > _LONGEST_HEAD_ON_HUGE_PAGES:
            return Arena(huge_pages=False).take(shape, np.uint8)
        with self._allocating:
            return self._short_caches.take(shape, np.uint8)

    def hold(self, name: str, values: np.ndarray) -> np.ndarray:
        port = self._caches[name]
        held = self.zeros(name, values.shape)
        packed = port.heads.pack_memory(values, port.is_key)
        held.view(packed.dtype).reshape(packed.shape)[...] = packed
        return held

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        buffers = {cache.past: cache.buffer for cache in caches}
        rows = len(caches[0].buffer)
        places: dict[int, int] = {}
        for name, port in self._caches.items():
            x = buffers[name]
            capacity = places.setdefault(port.capacity.slot, x.shape[2])
            if (
                x.shape != _cache_shape(port, rows, port.heads.capacity_for(capacity))
                or not x.flags.c_contiguous
            ):
                raise _misuse(f"`{name}` is not a cache of this engine")
            places[port.buffer.slot] = address_of(x)
        return _BoundStep(self, buffers, rows, places)

    def choose(self, logits: np.ndarray, draws: np.ndarray) -> np.ndarray:
        ports = {"logits": self._outputs["logits"], DRAWS: self._draws}
        arrays, sizes = _checked(ports, {"logits": logits, DRAWS: draws})
        arrays |= _allocate({CHOSEN: self._chosen}, sizes)
        workspace = self.schedule.new_workspace()
        self._enter(workspace, ports | {CHOSEN: self._chosen}, arrays, sizes)
        self._launch(workspace, self._model_steps, self._model_steps + 1)
        return arrays[CHOSEN]


class _BoundStep:
    """Calls of `decode` on one set of caches. One with the shapes of the last only copies its inputs."""

    def __init__(self, runner: NativeRunner, caches: Tensors, rows: int, places: dict[int, int]) -> None:
        self._runner = runner
        self._caches = caches
        self._rows = rows
        self._places = places
        self._shapes: object = None
        self._arrays: dict[str, np.ndarray] = {}
        self._results: dict[str, np.ndarray] = {}

    def __call__(self, inputs: Tensors) -> dict[str, np.ndarray]:
        runner = self._runner
        workspace = runner._workspace()
        shapes = [(name, x.shape) for name, x in inputs.items()]
        if shapes != self._shapes or workspace.user is not self._shapes:
            self._enter(workspace, inputs)
            workspace.user = self._shapes = shapes
        for name, x in self._arrays.items():
            x[...] = inputs[name]
        runner._launch(workspace, 0, runner._model_steps + (DRAWS in inputs))
        runner._idle.append(workspace)
        return dict(self._results)

    def _enter(self, workspace: Workspace, inputs: Tensors) -> None:
        runner = self._runner
        samples = DRAWS in inputs
        taken = runner._inputs | ({DRAWS: runner._draws} if samples else {})
        given = runner._outputs | ({CHOSEN: runner._chosen} if samples else {})
        arrays, sizes = _checked(taken, inputs)
        if sizes[BATCH] != self._rows:
            raise _misuse(f"a step has {sizes[BATCH]} rows, and its cache {self._rows}")
        sizes[_STEP_TOKENS] = sizes[BATCH] * sizes[SEQUENCE]
        self._shapes = None
        self._arrays = {name: _empty(x.shape, x.dtype) for name, x in arrays.items()}
        self._results = _allocate(given, sizes)
        for slot, value in self._places.items():
            workspace.frame[slot] = value
        runner._enter(workspace, taken | given, self._arrays | self._results, sizes)


def _checked(ports: dict[str, Port], inputs: Tensors) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The inputs as the kernels read them, and the size of each axis. No kernel checks a shape."""
    arrays = {
        name: np.ascontiguousarray(inputs[name], port.buffer.type.numpy) for name, port in ports.items()
    }
    sizes: dict[str, int] = {}
    for name, port in ports.items():
        shape = arrays[name].shape
        axes = zip(port.shape, shape, strict=False)
        wanted = tuple(axis if isinstance(axis, int) else sizes.setdefault(axis, size) for axis, size in axes)
        if shape != wanted or len(shape) != len(port.shape):
            raise _misuse(f"`{name}` has the shape {list(shape)}, which is not {list(port.shape)}")
    return arrays, sizes


def _empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return np.empty(shape, dtype)


def _allocate(ports: dict[str, Port], sizes: dict[str, int]) -> dict[str, np.ndarray]:
    return {name: _empty(sized(port.shape, sizes), port.buffer.type.numpy) for name, port in ports.items()}


def _cache_shape(port: CachePort, rows: int, capacity: int) -> tuple[int, ...]:
    """In bytes. Only the first two axes say where something lies."""
    heads = port.heads
    words = heads.key_words(heads.lanes) if port.is_key else heads.value_words(heads.lanes)
    return rows, port.kv_heads, capacity, words * port.buffer.type.size // heads.lanes


def _misuse(cause: str) -> InputError:
    return InputError(cause, "call the engine through `Engine`")
