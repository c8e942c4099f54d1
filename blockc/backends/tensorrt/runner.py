"""Runs a TensorRT plan."""

import logging
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blockc.backends.cuda.dlpack import DeviceArray, address_of, as_bits
from blockc.backends.cuda.driver import CudaGraph, Gpu, Memory, Stream, find_gpu
from blockc.backends.cuda.graph_cache import GraphCache
from blockc.backends.runner import Arrays, BoundCache, EntryRunner, Step, Tensors
from blockc.backends.tensorrt.library import Library
from blockc.bundle.signature import Entry
from blockc.dtypes import DType
from blockc.errors import MachineError

_SCRATCH = ""
_ALIGNMENT = 256
"""In bytes: what TensorRT requires of every address."""


class TensorRTRunner(EntryRunner):
    gpu: Gpu

    def __init__(self, lib: Library, plan: Path, entry: Entry, dtype: DType, remedy: str) -> None:
        # First, because attributes are released in order, and contexts must go before what they use.
        self._idle: deque[ExecutionContext] = deque()
        self._library = lib
        self._entry = entry
        self._dtype = dtype
        self.gpu = find_gpu()
        self.device = f"{self.gpu.name} ({self.gpu.architecture}, {lib.name})"
        trt = lib.trt
        with self.gpu.current():
            self._runtime = trt.Runtime(lib.logger)  # it must outlive the engine
            engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        self._engine = lib.require(engine, f"load {plan}", remedy)
        self._configuration = configuration = engine.create_runtime_config()
        configuration.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if self._library.is_rtx:
            # It compiles kernels as shapes arrive, so contexts share them and it chooses when to capture.
            self._kernels = configuration.create_runtime_cache()
            self._library.require(configuration.set_runtime_cache(self._kernels), "share its kernels")
            configuration.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE

    def run(self, inputs: Tensors, caches: Sequence[BoundCache] = ()) -> dict[str, np.ndarray]:
        outputs = {
            name: np.empty(shape, np.float32) for name, shape in self._entry.output_shapes(inputs).items()
        }
        self._run_into(inputs, outputs, caches)
        return outputs

    def run_on_device(self, inputs: Arrays) -> dict[str, DeviceArray]:
        outputs = {name: self.gpu.empty(shape) for name, shape in self._entry.output_shapes(inputs).items()}
        self._run_into(inputs, outputs, ())
        return outputs

    def zeros(self, name: str, shape: tuple[int, ...]) -> DeviceArray:
        return self.gpu.zeros(shape, self._dtype)

    def hold(self, name: str, values: np.ndarray) -> DeviceArray:
        return self.gpu.upload(as_bits(values, self._dtype))

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        return partial(self.run, caches=caches)

    def _run_into(self, inputs: Arrays, outputs: Arrays, caches: Sequence[BoundCache]) -> None:
        """Each array is contiguous, and may be on the host or the GPU."""
        with self.gpu.current():
            try:
                context = self._idle.pop()
            except IndexError:
                context = ExecutionContext(self._library, self._engine, self._configuration)
            context.run(inputs, outputs, caches)
            self._idle.append(context)  # one that raised is dropped, with whatever state it was left in


class ExecutionContext:
    """What one call at a time needs: a stream, TensorRT's own context, and buffers that only grow."""

    def __init__(self, lib: Library, engine: Any, configuration: Any) -> None:
        self._library = lib
        self._engine = engine
        self._stream = Stream(find_gpu())
        self._configuration = configuration
        self._context = self._new_context()
        self._captures = not lib.is_rtx
        self._buffers: dict[str, Memory] = {}
        # A CUDA graph holds its context's state, so each one has a context that no other shape uses.
        self._graphs = GraphCache[tuple[Any, CudaGraph]]()

    def run(self, inputs: Arrays, outputs: Arrays, caches: Sequence[BoundCache]) -> None:
        # A cache that starts at a later row is misaligned if rows are of an odd size. It goes through a
        # buffer like any other array, and comes back from there if the plan writes to it.
        staged = [cache for cache in caches if cache.buffer.address % _ALIGNMENT]
        inputs = {**inputs, **{cache.past: cache.buffer for cache in staged}}
        outputs = {**outputs, **{cache.past: cache.buffer for cache in staged if cache.present}}
        for name, array in {**inputs, **outputs}.items():
            self._reserve(name, array.nbytes)
        try:
            for name, array in inputs.items():
                self._stream.copy(self._buffers[name].address, address_of(array), array.nbytes)
            self._launch(*self._bindings(inputs, outputs, caches))
            for name, array in outputs.items():
                self._stream.copy(address_of(array), self._buffers[name].address, array.nbytes)
        finally:
            self._stream.wait()

    def _bindings(
        self, inputs: Arrays, outputs: Arrays, caches: Sequence[BoundCache]
    ) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
        """The shape of every input, and the address of every tensor."""
        shapes = {name: array.shape for name, array in inputs.items()}
        addresses = {name: self._buffers[name].address for name in (*inputs, *outputs)}
        for past, present, buffer in caches:
            if past not in inputs:
                shapes[past] = buffer.shape
                addresses[past] = buffer.address
            if present:
                addresses[present] = addresses[past]
        return shapes, addresses

    def _launch(self, shapes: dict[str, tuple[int, ...]], addresses: dict[str, int]) -> None:
        key = (*shapes.items(), *addresses.values())  # a CUDA graph holds both
        if captured := self._graphs.get(key):
            captured[1].launch()
            return
        capture = self._captures and self._graphs.is_worth_keeping(key)
        context = self._new_context() if capture else self._context
        self._bind(context, shapes, addresses)
        self._enqueue(context)  # also what TensorRT requires between a change of shape and a capture
        if not capture:
            return
        try:
            self._graphs.keep(key, (context, self._stream.capture(lambda: self._enqueue(context))))
        except MachineError as error:  # this call's result is already on its way, and is right
            self._captures = False
            self._stream.wait()  # before its context is dropped
            logging.getLogger("blockc").warning("CUDA graphs are off for one stream: %s", error)

    def _bind(self, context: Any, shapes: dict[str, tuple[int, ...]], addresses: dict[str, int]) -> None:
        for name, shape in shapes.items():
            self._library.require(context.set_input_shape(name, shape), f"take `{name}` {shape}")
        for name, address in addresses.items():
            self._library.require(context.set_tensor_address(name, address), f"bind `{name}`")
        self._reserve(_SCRATCH, context.update_device_memory_size_for_shapes())
        context.set_device_memory(self._buffers[_SCRATCH].address, self._buffers[_SCRATCH].size)

    def _enqueue(self, context: Any) -> None:
        self._library.require(context.execute_async_v3(self._stream.handle), "run the plan")

    def _new_context(self) -> Any:
        return self._library.require(
            self._engine.create_execution_context(self._configuration), "create a context"
        )

    def _reserve(self, name: str, size: int) -> None:
        if name not in self._buffers or self._buffers[name].size < size:
            self._graphs.clear()  # they hold the old addresses
            self._buffers.pop(name, None)
            self._buffers[name] = Memory(find_gpu(), size + size // 4)
