"""What the runners of TensorRT and of the CUDA provider share: streams, transfers and CUDA graphs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from blockc.backends.cuda.dlpack import DeviceArray, as_bits
from blockc.backends.cuda.driver import CudaGraph, Memory, Stream, find_gpu
from blockc.backends.cuda.graph_cache import GraphCache, cache_key
from blockc.backends.cuda.sampler import Addresses, GpuSampler, load_sampler, scratch_shape
from blockc.backends.cuda.staging import ALIGNMENT, Staging, step_outputs
from blockc.backends.runner import CHOSEN, DRAWS, Arrays, BoundCache, EntryRunner, Step, Tensors
from blockc.bundle.folder import Bundle
from blockc.bundle.signature import SEQUENCE, TOKENS, Entry
from blockc.errors import MachineError

_MAX_GRAPHS = 64
_WEIGHTS = "sampler.weights"

Enqueue = Callable[[], None]


class Bindings(NamedTuple):
    """One call, as a runtime needs it."""

    shapes: dict[str, tuple[int, ...]]
    """Of every input and output, caches included."""
    inputs: dict[str, int]
    outputs: dict[str, int]
    """Both hold addresses on the device."""
    on_host: dict[str, np.ndarray]
    """The inputs that will be uploaded. They reach the device only after `Worker.prepare` has returned."""

    @property
    def is_step(self) -> bool:
        """Whether it decodes one token for each row."""
        return TOKENS in self.shapes and self.shapes[TOKENS][1] == 1


class BoundCaches:
    """The caches of a step, with all that follows from them worked out once."""

    def __init__(self, caches: Sequence[BoundCache], alignment: int) -> None:
        self.every = caches
        self.key = cache_key((x.buffer.address, x.buffer.shape) for x in caches)
        misaligned = [x for x in caches if x.buffer.address % alignment]
        self.staged_in = {x.past: x.buffer for x in misaligned}
        self.staged_out = {x.past: x.buffer for x in misaligned if x.present}


NO_CACHES = BoundCaches((), 1)


@dataclass
class _Call:
    staging: Staging
    bindings: Bindings
    results: dict[str, np.ndarray]
    """In pinned memory."""
    graph: CudaGraph | None = None
    engine: Enqueue | None = None
    """Keeps alive whatever state of the runtime the graph has recorded."""


class Worker(ABC):
    """What one call at a time needs: a stream, buffers that only grow, and the graphs of recurring calls.

    A graph holds a whole call: the upload, the engine, the choice of tokens and the download.
    """

    owns_its_host_copies: ClassVar[bool]
    """Whether what the runtime copies from the host stays unchanged for as long as a graph lives."""

    def __init__(self, entry: Entry, sampler: GpuSampler | None) -> None:
        self.graphs = GraphCache[_Call](_MAX_GRAPHS)
        self.stream = Stream(find_gpu())
        self._entry = entry
        self._sampler = sampler
        self._host = find_gpu().pinned(ALIGNMENT)
        self._device = Memory(find_gpu(), ALIGNMENT)
        self._has_failed_to_capture = False

    @abstractmethod
    def prepare(self, bindings: Bindings, for_a_graph: bool) -> Enqueue:
        """A function that puts the engine's work on the stream, and does not wait for it."""

    @abstractmethod
    def can_capture(self, bindings: Bindings) -> bool: ...

    def run(
        self,
        inputs: Arrays,
        wanted: Collection[str],
        caches: BoundCaches,
        destinations: Mapping[str, DeviceArray],
    ) -> dict[str, np.ndarray]:
        """Returns the `wanted` outputs, and copies others to `destinations`. The GPU must be current."""
        key = caches.key, *wanted, *((name, x.shape, type(x)) for name, x in inputs.items())
        call = self.graphs.get(key) or self._lay_out(inputs, wanted, caches)
        try:
            for name, x in inputs.items():
                if isinstance(x, DeviceArray):
                    self.stream.copy(self._address(call, name), x.address, x.nbytes)
                else:
                    call.bindings.on_host[name][...] = x
            if call.graph:
                call.graph.launch()
            else:
                self._run_and_capture(key, call)
            for name, x in destinations.items():
                self.stream.copy(x.address, self._address(call, name), x.nbytes)
        finally:
            self.stream.wait()
        return {name: x.copy() for name, x in call.results.items()}

    def _lay_out(self, inputs: Arrays, wanted: Collection[str], caches: BoundCaches) -> _Call:
        staging = Staging(self._entry, inputs, wanted)
        if DRAWS in inputs:
            staging.add(_WEIGHTS, scratch_shape(*staging.slots["logits"].shape), np.int64)
        if len(self._host) < staging.host_bytes:
            self.graphs.clear()  # they hold the old addresses
            self._host = find_gpu().pinned(with_headroom(staging.host_bytes))
        if self._device.size < staging.size:
            self.graphs.clear()
            self._device = Memory(find_gpu(), with_headroom(staging.size))
        addresses = {name: self._device.address + slot.start for name, slot in staging.slots.items()}
        on_host, results = staging.views(self._host)
        bindings = Bindings(
            {name: slot.shape for name, slot in staging.slots.items()},
            {name: addresses[name] for name in self._entry.inputs},
            {name: addresses[name] for name in self._entry.outputs},
            on_host,
        )
        for past, present, buffer in caches.every:
            bindings.shapes[past] = buffer.shape
            bindings.inputs[past] = addresses.get(past, buffer.address)
            if present:
                bindings.shapes[present] = buffer.shape
                bindings.outputs[present] = bindings.inputs[past]
        return _Call(staging, bindings, results)

    def _run_and_capture(self, key: Hashable, call: _Call) -> None:
        is_possible = not self._has_failed_to_capture and self.can_capture(call.bindings)
        captures = is_possible and self.graphs.is_worth_keeping(key)
        call.engine = self.prepare(call.bindings, captures)
        enqueue = partial(self._enqueue, call, call.engine)
        enqueue()  # a runtime also needs this to allocate and tune, which it cannot do in a capture
        if not captures:
            return
        host = self._host.ctypes.data
        readable = None if self.owns_its_host_copies else range(host, host + len(self._host))
        try:
            call.graph = self.stream.capture(enqueue, readable)
            self.graphs.keep(key, call)
        except MachineError as error:  # this call's result is already on its way, and is right
            self._has_failed_to_capture = True
            logging.getLogger("blockc").warning("CUDA graphs are off for one stream: %s", str(error))

    def _enqueue(self, call: _Call, engine: Enqueue) -> None:
        staging = call.staging
        host = self._host.ctypes.data
        self.stream.copy(self._device.address, host, staging.upload_bytes)
        engine()
        if self._sampler and DRAWS in staging.slots:
            addresses = Addresses(*(self._address(call, x) for x in ("logits", DRAWS, _WEIGHTS, CHOSEN)))
            self._sampler.enqueue(self.stream.handle, addresses, *staging.slots["logits"].shape)
        for name in staging.downloaded:
            slot = staging.slots[name]
            self.stream.copy(host + slot.start, self._address(call, name), slot.nbytes)

    def _address(self, call: _Call, name: str) -> int:
        return self._device.address + call.staging.slots[name].start


class GpuRunner(EntryRunner):
    sampler: GpuSampler | None
    cache_alignment = 1
    """A cache that starts at another address goes through a buffer, and back if the engine writes to it."""

    def __init__(self, bundle: Bundle, entry: Entry) -> None:
        manifest = bundle.manifest
        signature = manifest.signature
        self.entry = entry if SEQUENCE in signature.masks else entry.with_sequence(signature.max_sequence)
        self.sampler = load_sampler(bundle, entry)
        self._dtype = manifest.dtype
        self._decoding = manifest.decoding

    @abstractmethod
    def worker(self) -> AbstractContextManager[Worker]:
        """One that no other thread uses meanwhile."""

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        return self.run_for(inputs, self.entry.outputs)

    def run_for(self, inputs: Tensors, outputs: Collection[str]) -> dict[str, np.ndarray]:
        return self._run(inputs, outputs, NO_CACHES, {})

    def run_on_device(self, inputs: Arrays) -> dict[str, DeviceArray]:
        outputs = {name: find_gpu().empty(shape) for name, shape in self.entry.output_shapes(inputs).items()}
        self._run(inputs, (), NO_CACHES, outputs)
        return outputs

    def zeros(self, name: str, shape: tuple[int, ...]) -> DeviceArray:
        return find_gpu().zeros(shape, self._dtype)

    def copy_caches(self, targets: Sequence[DeviceArray], sources: Sequence[DeviceArray]) -> None:
        pairs: list[tuple[DeviceArray, DeviceArray]] = []
        for target, source in zip(targets, sources, strict=True):
            tokens = min(target.shape[2], source.shape[2])
            pairs += zip(_heads(target, tokens), _heads(source, tokens), strict=True)
        find_gpu().copy_all(pairs)

    def hold(self, name: str, values: np.ndarray) -> DeviceArray:
        return find_gpu().upload(as_bits(values, self._dtype))

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        bound = BoundCaches(caches, self.cache_alignment)

        def step(inputs: Tensors) -> dict[str, np.ndarray]:
            wanted = step_outputs(self.entry, self._decoding, inputs)
            return self._run({**inputs, **bound.staged_in}, wanted, bound, bound.staged_out)

        return step

    def _run(
        self,
        inputs: Arrays,
        wanted: Collection[str],
        caches: BoundCaches,
        destinations: Mapping[str, DeviceArray],
    ) -> dict[str, np.ndarray]:
        with find_gpu().current(), self.worker() as worker:
            return worker.run(inputs, wanted, caches, destinations)


def _heads(row: DeviceArray, tokens: int) -> list[DeviceArray]:
    """The first tokens of each head in one row of a cache."""
    _, heads, capacity, size = row.shape
    flat = row.reshape(-1, size)
    return [flat[head * capacity :][:tokens] for head in range(heads)]


def with_headroom(size: int) -> int:
    """A buffer that grows costs its graphs, so it should grow seldom."""
    return size + size // 4
