"""The entry `decode`: its caches, its steps, and the choice of tokens."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from blockc.backends.native import ports
from blockc.backends.native.codegen.language import F64, I64
from blockc.backends.native.kernels.sampling import Sample
from blockc.backends.native.memory import Arena, address_of
from blockc.backends.native.ports import Port
from blockc.backends.native.runner import NativeRunner
from blockc.backends.native.schedule import ScheduleBuilder
from blockc.backends.native.workspace import Workspace
from blockc.backends.runner import CHOSEN, DRAWS, BoundCache, Sampler, Step, Tensors
from blockc.bundle.signature import BATCH, READS, SEQUENCE

_MAX_HEAD_BYTES_ON_HUGE_PAGES = 2**18
_STEP_TOKENS = f"{BATCH}*{SEQUENCE}"


class DecodeRunner(NativeRunner, Sampler):
    def _add_optional_kernels(self, builder: ScheduleBuilder) -> None:
        self.draws = Port(builder.external(F64, 4), (READS, 4))
        self.chosen = Port(builder.external(I64, 1), (READS,))
        logits = self.outputs["logits"].buffer
        builder.add("sampling", Sample(logits, self.draws.buffer, self._sizes[READS], self.chosen.buffer))

    @property
    def sampler(self) -> Sampler:  # type: ignore[override]
        """Not an attribute, which would keep the runner and its threads alive until a garbage collection."""
        return self

    def choose(self, logits: np.ndarray, draws: np.ndarray) -> np.ndarray:
        taken = {"logits": self.outputs["logits"], DRAWS: self.draws}
        arrays, sizes = ports.checked_inputs(taken, {"logits": logits, DRAWS: draws})
        arrays |= ports.allocate({CHOSEN: self.chosen}, sizes)
        workspace = self.borrow()
        self.fill(workspace, taken | {CHOSEN: self.chosen}, arrays, sizes)
        self.launch(workspace, self.model_kernels, self.model_kernels + 1)
        return arrays[CHOSEN]

    def new_caches(self, shapes: Mapping[str, tuple[int, ...]]) -> list[np.ndarray]:
        """All layers lie in one block."""
        own = [self.caches[name].shape(rows, length) for name, (rows, _, length, _) in shapes.items()]
        # A huge page costs far less to touch than its small ones, but a long row may never reach most of it.
        is_short = all(math.prod(shape[2:]) <= _MAX_HEAD_BYTES_ON_HUGE_PAGES for shape in own)
        arena = Arena(sum(map(math.prod, own)), huge_pages=is_short)
        return [arena.take(shape, np.uint8) for shape in own]

    def hold(self, name: str, values: np.ndarray) -> np.ndarray:
        port = self.caches[name]
        (held,) = self.new_caches({name: values.shape})
        packed = port.heads.pack_memory(values, port.is_key)
        held.view(packed.dtype).reshape(packed.shape)[...] = packed
        return held

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        return _BoundStep(self, {cache.past: cache.buffer for cache in caches})


class _BoundStep:
    """Calls on one set of caches. One with the shapes of the last only copies its inputs."""

    def __init__(self, runner: DecodeRunner, caches: Tensors) -> None:
        self._runner = runner
        self._caches = caches
        self._rows = len(next(iter(caches.values())))
        self._slots: dict[int, int] = {}
        """The caches' addresses and capacities."""
        for name, port in runner.caches.items():
            x = caches[name]
            capacity = self._slots.setdefault(port.capacity.slot, x.shape[2])
            if x.shape != port.shape(self._rows, capacity) or not x.flags.c_contiguous:
                raise ports.misuse(f"`{name}` is not a cache of this engine")
            self._slots[port.buffer.slot] = address_of(x)
        self._shapes: object = None
        self._inputs: dict[str, np.ndarray] = {}
        self._results: dict[str, np.ndarray] = {}

    def __call__(self, inputs: Tensors) -> dict[str, np.ndarray]:
        runner = self._runner
        workspace = runner.borrow()
        shapes = [(name, x.shape) for name, x in inputs.items()]
        if shapes != self._shapes or workspace.filled_with is not self._inputs:
            self._fill(workspace, inputs)
            self._shapes = shapes
            workspace.filled_with = self._inputs
        for name, x in self._inputs.items():
            x[...] = inputs[name]
        runner.launch(workspace, 0, runner.model_kernels + (DRAWS in inputs))
        return dict(self._results)

    def _fill(self, workspace: Workspace, inputs: Tensors) -> None:
        runner = self._runner
        samples = DRAWS in inputs
        taken = runner.inputs | ({DRAWS: runner.draws} if samples else {})
        given = runner.outputs | ({CHOSEN: runner.chosen} if samples else {})
        arrays, sizes = ports.checked_inputs(taken, inputs)
        if sizes[BATCH] != self._rows:
            raise ports.misuse(f"a step has {sizes[BATCH]} rows, and its cache {self._rows}")
        sizes[_STEP_TOKENS] = sizes[BATCH] * sizes[SEQUENCE]
        self._inputs = {name: ports.empty(x.shape, x.dtype) for name, x in arrays.items()}
        self._results = ports.allocate(given, sizes)
        for slot, value in self._slots.items():
            workspace.frame[slot] = value
        runner.fill(workspace, taken | given, self._inputs | self._results, sizes)
