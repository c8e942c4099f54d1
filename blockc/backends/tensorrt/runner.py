"""Runs a TensorRT plan."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blockc.backends.cuda.driver import Gpu, Memory, find_gpu
from blockc.backends.cuda.runner import Bindings, Enqueue, GpuRunner, Worker, with_headroom
from blockc.backends.cuda.sampler import GpuSampler
from blockc.backends.cuda.staging import ALIGNMENT
from blockc.backends.plans import rebuild
from blockc.backends.tensorrt.library import Library
from blockc.bundle.folder import Bundle
from blockc.bundle.signature import TOKENS, Entry


class TensorRTRunner(GpuRunner):
    """Calls run side by side, each on a worker of its own."""

    gpu: Gpu
    cache_alignment = ALIGNMENT

    def __init__(self, lib: Library, bundle: Bundle, entry: Entry) -> None:
        # First, because attributes are released in order, and contexts must go before what they use.
        self._idle: deque[TensorRTWorker] = deque()
        super().__init__(bundle, entry)
        self.gpu = find_gpu()
        self.device = f"{self.gpu.name} ({self.gpu.architecture}, {lib.name})"
        self.plan = LoadedPlan(lib, bundle.path / entry.plan, rebuild(bundle))

    @contextmanager
    def worker(self) -> Iterator[Worker]:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = TensorRTWorker(self.plan, self.entry, self.sampler)
        yield worker
        self._idle.append(worker)  # one that raised is dropped, with whatever state it was left in


class LoadedPlan:
    def __init__(self, lib: Library, path: Path, remedy: str) -> None:
        self._configurations: dict[bool, Any] = {}
        self.library = lib
        runtime = lib.trt.Runtime(lib.logger)
        with find_gpu().current():
            engine = runtime.deserialize_cuda_engine(path.read_bytes())
        self.engine = lib.require(engine, f"load {path}", remedy)
        self._runtime = runtime  # last, since it must outlive the engine
        for for_a_graph in (False, True):
            self._configurations[for_a_graph] = configuration = engine.create_runtime_config()
            managed = lib.trt.ExecutionContextAllocationStrategy.USER_MANAGED
            configuration.set_execution_context_allocation_strategy(managed)
        if lib.is_rtx:
            self._configure_rtx()

    def profile_for(self, bindings: Bindings) -> int:
        """A step whose rows have outgrown its own profile runs on that of prompts."""
        last: int = self.engine.num_optimization_profiles - 1
        fits = bindings.is_step and all(
            size <= most
            for name in bindings.inputs
            for size, most in zip(
                bindings.shapes[name], self.engine.get_tensor_profile_shape(name, last)[-1], strict=True
            )
        )
        return last if fits else 0

    def new_context(self, profile: int, stream: int, for_a_graph: bool) -> Any:
        lib = self.library
        context = self.engine.create_execution_context(self._configurations[for_a_graph])
        lib.require(context, "create a context")
        context.nvtx_verbosity = lib.trt.ProfilingVerbosity.NONE  # the plan's own would slow each call
        lib.require(context.set_optimization_profile_async(profile, stream), f"select profile {profile}")
        return context

    def _configure_rtx(self) -> None:
        """TensorRT-RTX compiles kernels for each shape in the background, and uses slower ones meanwhile.

        A graph would keep those for good, so its context waits for the fast ones.
        """
        trt = self.library.trt
        plain, recorded = self._configurations[False], self._configurations[True]
        self._kernels = plain.create_runtime_cache()
        for each in (plain, recorded):
            self.library.require(each.set_runtime_cache(self._kernels), "share its kernels")
        plain.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        recorded.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )


class TensorRTWorker(Worker):
    # A context holds them, and each graph has a context that no other call uses.
    owns_its_host_copies = True

    def __init__(self, plan: LoadedPlan, entry: Entry, sampler: GpuSampler | None) -> None:
        self._contexts: dict[int, Any] = {}
        """By profile, for the calls that have no graph."""
        super().__init__(entry, sampler)
        self._plan = plan
        self._scratch = Memory(find_gpu(), ALIGNMENT)

    def can_capture(self, bindings: Bindings) -> bool:
        """Prompts have too many lengths, and their graphs would crowd out those of steps."""
        return bindings.is_step or TOKENS not in bindings.shapes

    def prepare(self, bindings: Bindings, for_a_graph: bool) -> Enqueue:
        plan, stream = self._plan, self.stream.handle
        require = plan.library.require
        profile = plan.profile_for(bindings)
        if for_a_graph:
            context = plan.new_context(profile, stream, for_a_graph=True)
        elif (context := self._contexts.get(profile)) is None:
            context = self._contexts[profile] = plan.new_context(profile, stream, for_a_graph=False)
        for name in bindings.inputs:
            shape = bindings.shapes[name]
            require(context.set_input_shape(name, shape), f"take `{name}` {shape}")
        for name, address in (bindings.inputs | bindings.outputs).items():
            require(context.set_tensor_address(name, address), f"bind `{name}`")
        if self._scratch.size < (needed := context.update_device_memory_size_for_shapes()):
            self.graphs.clear()  # they hold the old address
            self._scratch = Memory(find_gpu(), with_headroom(needed))
        context.set_device_memory(self._scratch.address, self._scratch.size)
        return lambda: require(context.execute_async_v3(stream), "run the plan")
