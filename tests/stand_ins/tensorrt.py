"""Both TensorRT packages, with the interpreter in place of a plan.

TensorRT-RTX's real parser gives a plan's tensors, and its real classes take the builder's settings. An
execution context enforces the contract that NvInferRuntime.h and the guide to CUDA graphs state.
"""

import ctypes
import itertools
import pickle
import threading
import weakref
from dataclasses import dataclass
from types import ModuleType

import onnx
import onnx_ir
import tensorrt_rtx as real
import torch

from tests.stand_ins.driver import DRIVER, Violation, require
from tests.stand_ins.interpreter import Interpreter, device_tensor
from tests.stand_ins.proxy import Proxy

ALIGNMENT = 256
_MAGIC = b"a stand-in's plan"
_DTYPES = {"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16, "INT64": torch.int64}


def package(name):
    """The version keeps a stand-in's bundle from ever loading on a real TensorRT."""
    module = ModuleType(name)
    module.__dict__.update((key, value) for key, value in vars(real).items() if not key.startswith("_"))
    module.__spec__ = real.__spec__
    module.__version__ = {"tensorrt": "11.0", "tensorrt_rtx": "1.7"}[name] + ".stand-in"
    module.Builder, module.OnnxParser, module.Runtime = Builder, OnnxParser, Runtime
    return module


@dataclass(frozen=True)
class Tensor:
    shape: tuple
    dtype: str
    axes: tuple = ()
    """An input's names for its axes. Those of one name must have one size."""
    bounds: tuple | None = None
    """For each profile, an input's least and greatest shape."""


class OnnxParser(Proxy):
    def __init__(self, network, logger):
        super().__init__(real.OnnxParser(network.real, logger))
        self._network = network

    def parse_from_file(self, path):
        self._network.path = path
        return self.real.parse_from_file(path)


class Builder(Proxy):
    def __init__(self, logger):
        super().__init__(real.Builder(logger))
        self._profiles = []

    def create_network(self, flags):
        return Proxy(self.real.create_network(flags))

    def create_optimization_profile(self):
        self._profiles.append(self.real.create_optimization_profile())
        return self._profiles[-1]

    def build_serialized_network(self, network, config):
        require(config.num_optimization_profiles == len(self._profiles), "a profile was not added")
        tensors = {}
        for x in map(network.get_input, range(network.num_inputs)):
            require(
                not x.is_shape_tensor, f"`{x.name}` is a shape tensor, which would have to be on the host"
            )
            bounds = tuple(tuple(map(tuple, each.get_shape(x.name)[::2])) for each in self._profiles)
            axes = tuple(map(x.get_dimension_name, range(len(x.shape))))
            tensors[x.name] = Tensor(tuple(x.shape), x.dtype.name, axes, bounds)
        for x in map(network.get_output, range(network.num_outputs)):
            tensors[x.name] = Tensor(tuple(x.shape), x.dtype.name)
        return _MAGIC + pickle.dumps((tensors, onnx.load(network.path).SerializeToString()))


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        DRIVER.require_context()
        if not serialized_engine.startswith(_MAGIC):
            self._logger.log(real.ILogger.ERROR, "this is not a stand-in's plan")
            return None
        return ICudaEngine(self._logger, *pickle.loads(serialized_engine.removeprefix(_MAGIC)))


class IRuntimeConfig:
    __slots__ = ("_strategy", "cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def __init__(self):
        self._strategy = real.ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return object()

    def set_runtime_cache(self, cache):
        return True


class ICudaEngine:
    def __init__(self, logger, tensors, graph):
        model = onnx_ir.from_proto(onnx.load_from_string(graph))
        self._logger, self._tensors = logger, tensors
        self._interpreter = Interpreter(model)
        # TensorScatter becomes a KVCacheUpdate layer, which works only in place.
        self._aliases = {
            node.outputs[0].name: node.inputs[0].name
            for node in model.graph
            if node.op_type == "TensorScatter"
        }

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    @property
    def num_optimization_profiles(self):
        return len(next(iter(self._tensors.values())).bounds)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if self._tensors[name].bounds else real.TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        return real.Dims(self._tensors[name].shape)

    def get_tensor_profile_shape(self, name, profile_index):
        least, most = map(real.Dims, self._tensors[name].bounds[profile_index])
        return [least, None, most]

    def get_tensor_dtype(self, name):
        return getattr(real.DataType, self._tensors[name].dtype)

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config):
        DRIVER.require_context()
        is_managed = runtime_config._strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        require(is_managed, "only scratch memory that the caller manages is modelled")
        DRIVER.calls["create_execution_context"] += 1
        return IExecutionContext(self)


def _reported(method):
    """TensorRT answers a broken rule with False, and gives the cause to the logger."""

    def call(context, *arguments):
        with DRIVER.lock:
            DRIVER.calls[method.__name__] += 1
            try:
                thread = threading.get_ident()
                require(context._thread in (None, thread), "two threads use one context at once")
                context._thread = thread
                return method(context, *arguments)
            except Violation as error:
                DRIVER.violations.append(f"{method.__name__}: {error}")
                context._engine._logger.log(real.ILogger.ERROR, str(error))
                return False

    call.__wrapped__ = method
    return call


class IExecutionContext:
    """A thread holds it from its first call until the work that it enqueues has run."""

    _can_be_captured = True
    nvtx_verbosity = None

    def __init__(self, engine):
        self._engine, self._tensors = engine, engine._tensors
        self._thread = None
        self._shapes, self._addresses, self._scratch = {}, {}, (0, 0)
        self._enqueued_shapes = None
        self._profile = 0

    @_reported
    def set_optimization_profile_async(self, profile_index, stream_handle):
        require(profile_index < self._engine.num_optimization_profiles, "there is no such profile")
        require(not DRIVER.stream(stream_handle).capture, "a profile cannot change during a capture")
        self._profile, self._shapes = profile_index, {}
        return True

    @_reported
    def set_input_shape(self, name, shape):
        require(name in self._tensors and self._tensors[name].bounds, f"`{name}` is not an input")
        least, most = self._tensors[name].bounds[self._profile]
        fits = len(shape) == len(least) and all(
            a <= x <= b for a, x, b in zip(least, shape, most, strict=True)
        )
        require(fits, f"the shape {shape} of `{name}` is outside the profile, {least} to {most}")
        self._shapes[name] = tuple(real.Dims(shape))
        return True

    @_reported
    def set_tensor_address(self, name, memory):
        require(name in self._tensors, f"`{name}` is neither an input nor an output")
        require(memory % ALIGNMENT == 0, f"the address of `{name}` is not aligned to {ALIGNMENT} bytes")
        self._addresses[name] = memory
        return True

    @_reported
    def update_device_memory_size_for_shapes(self):
        return self._scratch_size()

    @_reported
    def set_device_memory(self, memory, size):
        require(memory % ALIGNMENT == 0, f"the scratch memory is not aligned to {ALIGNMENT} bytes")
        self._scratch = memory, size

    @_reported
    def execute_async_v3(self, stream_handle):
        DRIVER.require_context()
        unbound = sorted(self._tensors.keys() - self._addresses.keys())
        require(not unbound, f"no address is bound to {unbound}")
        require(self._scratch[1] >= self._scratch_size(), "the scratch memory is too small for these shapes")
        for output, cache in self._engine._aliases.items():
            require(
                self._addresses[output] == self._addresses[cache], f"`{output}` must lie where `{cache}` does"
            )
        if capture := DRIVER.stream(stream_handle).capture:
            require(
                self._enqueued_shapes == self._shapes, "a capture needs one enqueue after a change of shape"
            )
            capture.is_valid &= self._can_be_captured
            self._thread = None
        DRIVER.calls[f"profile {self._profile}"] += 1
        self._enqueued_shapes = dict(self._shapes)
        reference, state = weakref.ref(self), self._state()

        def work():
            context = reference()
            require(context, "a context was destroyed while its work, or a graph of it, could still run")
            require(not capture or context._state() == state, "a context changed after a graph captured it")
            context._thread = None
            context._run(*state)

        DRIVER.enqueue(stream_handle, work)
        return True

    def _state(self):
        return dict(self._shapes), dict(self._addresses), self._scratch

    def _scratch_size(self):
        """As a real plan's does, it grows faster than any one tensor."""
        sizes = {}
        for name, tensor in self._tensors.items():
            require(name in self._shapes or not tensor.bounds, f"`{name}` has no shape")
            for axis, size in zip(tensor.axes, self._shapes.get(name, ()), strict=True):
                require(not axis or sizes.setdefault(axis, size) == size, f"the inputs disagree on `{axis}`")
        return ALIGNMENT * sizes["batch"] + sizes.get("sequence", 1) ** 2

    def _run(self, shapes, addresses, scratch):
        def bound(name, shape):
            return device_tensor(addresses[name], shape, _DTYPES[self._tensors[name].dtype], name)

        inputs = {name: bound(name, shape) for name, shape in sorted(shapes.items())}
        results = self._engine._interpreter.compute(inputs)
        outputs = {name: bound(name, x.shape) for name, x in results.items()}
        extents = [
            (x.data_ptr(), x.data_ptr() + x.nbytes, name)
            for name, x in (inputs | outputs).items()
            if name not in self._engine._aliases
        ]
        extents.append((scratch[0], sum(scratch), "the scratch memory"))
        for (_, end, first), (start, _, second) in itertools.pairwise(sorted(extents)):
            require(end <= start, f"{first} overlaps {second}")
        ctypes.memset(DRIVER.memory(*scratch, "the scratch memory"), 0xFF, scratch[1])
        for name, x in results.items():
            outputs[name].copy_(x)
