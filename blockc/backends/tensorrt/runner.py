"""Runs a TensorRT plan."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blockc.backends.cuda.dlpack import DeviceArray, address_of, narrowed
from blockc.backends.cuda.driver import CudaGraph, Memory, Stream, find_gpu
from blockc.backends.cuda.graph_cache import GraphCache
from blockc.backends.runner import READ, TOKENS, Arrays, BoundCache, Step, Tensors
from blockc.backends.tensorrt.library import Library, library
from blockc.errors import MachineError

_SCRATCH = ""
_ALIGNMENT = 256
"""In bytes: what TensorRT requires of every address."""


class Session:
    groups_rows = samples = False

    def __init__(
        self, target: str, plan: Path, remedy: str, mask_of: Callable[[Tensors], np.ndarray]
    ) -> None:
        """`mask_of` gives the mask that a whole graph's outputs are shaped like."""
        # First, because attributes are released in order, and contexts must go before what they use.
        self._idle: deque[ExecutionContext] = deque()
        self._library, self._gpu, self._mask_of = library(target), find_gpu(), mask_of
        self.device = f"{self._gpu.name} ({self._gpu.architecture}, {self._library.name})"
        trt = self._library.trt
        with self._gpu.current():
            self._runtime = trt.Runtime(self._library.logger)  # it must outlive the engine
            engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        self._engine = self._library.require(engine, f"load {plan}", remedy)
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        self._outputs = {
            name: tuple(engine.get_tensor_shape(name))
            for name in names
            if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT
        }
        self._configuration = configuration = engine.create_runtime_config()
        configuration.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if self._library.is_rtx:
            # It compiles kernels as shapes arrive, so contexts share them and it chooses when to capture.
            self._kernels = configuration.create_runtime_cache()
            self._library.require(configuration.set_runtime_cache(self._kernels), "share its kernels")
            configuration.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self.empty, self.borrow = self._gpu.empty, self._gpu.borrow

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        leading = self._mask_of(inputs).shape
        shapes = {name: (*leading[: len(shape) - 1], shape[-1]) for name, shape in self._outputs.items()}
        outputs = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
        self.run_into(inputs, outputs)
        return outputs

    def zeros(self, name: str, shape: tuple[int, ...]) -> DeviceArray:
        return self._gpu.zeros(shape, half=self._dtype(name) != "fp32")

    def hold(self, name: str, values: np.ndarray) -> DeviceArray:
        return self._gpu.upload(narrowed(values, self._dtype(name)))

    def _dtype(self, name: str) -> str:
        return {"FLOAT": "fp32", "HALF": "fp16", "BF16": "bf16"}[self._engine.get_tensor_dtype(name).name]

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        presents = {cache.present for cache in caches}
        shapes = {name: shape[1:] for name, shape in self._outputs.items() if name not in presents}

        def step(inputs: Tensors) -> dict[str, np.ndarray]:
            outputs = {  # a state has a row for each of the batch, and a matrix one for each token read
                name: np.empty((len(inputs[READ if len(shape) == 1 else TOKENS]), *shape), np.float32)
                for name, shape in shapes.items()
            }
            self.run_into(inputs, outputs, caches)
            return outputs

        return step

    def run_into(self, inputs: Arrays, outputs: Arrays, caches: Sequence[BoundCache] = ()) -> None:
        with self._gpu.current():
            try:
                lane = self._idle.pop()
            except IndexError:
                lane = ExecutionContext(self._library, self._engine, self._configuration)
            lane.run(inputs, outputs, caches)
            self._idle.append(lane)  # a lane that raised is dropped, with whatever state it was left in


class ExecutionContext:
    """What one call at a time needs: a stream, an execution context, and buffers that only grow."""

    def __init__(self, lib: Library, engine: Any, configuration: Any) -> None:
        self._library, self._engine, self._stream = lib, engine, Stream(find_gpu())
        self._configuration = configuration
        self._context, self._captures = self._new_context(), not lib.is_rtx
        self._buffers: dict[str, Memory] = {}
        # A CUDA graph holds its context's state, so each one has a context that no other shape uses.
        self._recorded = GraphCache[tuple[Any, CudaGraph]]()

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
        if recorded := self._recorded.get(key):
            recorded[1].launch()
            return
        capture = self._captures and self._recorded.is_worth_keeping(key)
        context = self._new_context() if capture else self._context
        self._bind(context, shapes, addresses)
        self._enqueue(context)  # also what TensorRT requires between a change of shape and a capture
        if not capture:
            return
        try:
            self._recorded.keep(key, (context, self._stream.capture(lambda: self._enqueue(context))))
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
            self._recorded.clear()  # they hold the old addresses
            self._buffers.pop(name, None)
            self._buffers[name] = Memory(find_gpu(), size + size // 4)
