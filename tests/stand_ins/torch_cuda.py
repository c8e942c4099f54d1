"""`torch.cuda` and compiled packages, for the `inductor` runner.

A tensor for CUDA is a CPU tensor in the stand-in driver's memory, and a package is the traced program, run
operator by operator. A CUDA graph holds addresses, as a real one does. Failures leave behind what they do in
PyTorch 2.11, the oldest that blockc supports. Streams are not modelled: all work runs at once.
"""

import itertools
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils._pytree import tree_leaves, tree_map_only

from blockc.backends.inductor import cuda_graphs, grouped, machine
from blockc.backends.inductor import runner as session
from blockc.backends.inductor.aot import exporting, plan, quantized_product
from blockc.backends.inductor.aot.tracer import Tracer
from tests.stand_ins import libraries
from tests.stand_ins.driver import DRIVER, NAME, require
from tests.stand_ins.interpreter import device_tensor
from tests.stand_ins.proxy import Proxy
from tests.support.triton_interpreter import Interpreted

_STREAM = 7
_CPU = torch.device("cpu")
_READS_ON_THE_HOST = (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__bool__)


class TorchCuda:
    def __init__(self):
        self.total_memory = libraries.TOTAL_MEMORY
        self.before_each_package = lambda: None
        self.calls = Counter()
        self.pool_bytes = Counter()
        self.pool_users = Counter()
        self.failed_graphs = []
        """Weakly. PyTorch 2.11 goes on pointing at them."""
        self.pools_in_capture_mode = set()
        self.generator_is_in_capture_mode = False
        self.allocated = Counter()
        self.thread = threading.local()
        self._programs = {}
        self._pools = itertools.count(1)

    def install(self, patch):
        """Only blockc's own modules see it. Other libraries would take it for a real device."""
        stream = SimpleNamespace(synchronize=self._wait, cuda_stream=_STREAM)
        patch.setitem(DRIVER.foreign_streams, _STREAM, self._enqueue)
        cuda = SimpleNamespace(
            is_available=lambda: True,
            get_device_name=lambda index: NAME,
            get_device_capability=lambda device: DRIVER.capability,
            get_device_properties=lambda device: SimpleNamespace(total_memory=self.total_memory),
            Stream=lambda device, priority=0: stream,
            current_stream=lambda: stream,
            stream=self._using_stream,
            CUDAGraph=lambda: CudaGraph(self),
            graph_pool_handle=lambda: (0, next(self._pools)),
            memory_stats_as_nested_dict=self._memory_stats,
        )
        assert all(hasattr(torch.cuda, name) for name in vars(cuda))
        native = SimpleNamespace(
            _cuda_endAllocateToPool=self._end_allocating,
            _cuda_releasePool=lambda device, pool: self.pool_users.subtract([pool]),
            _aoti=SimpleNamespace(AOTIModelPackageLoader=self._load),
        )
        with_cuda = Proxy(torch, cuda=cuda, _C=native, version=SimpleNamespace(cuda="13.0"))
        for module in (cuda_graphs, grouped, machine, plan, session):
            patch.setattr(module, "torch", with_cuda)
        for module in (machine, plan):
            patch.setattr(module, "require_tools", lambda device: None)
        patch.setattr(plan, "Tracer", lambda model, device, *rest, **more: Tracer(model, _CPU, *rest, **more))
        patch.setattr(plan, "export", lambda piece, tracer, *rest: exporting._Traced(piece, tracer, rest[2]))
        patch.setattr(plan, "package", self._save)
        patch.setattr(plan, "launched_kernels", lambda path: [])
        patch.setattr(quantized_product, "wrap_triton", Interpreted)

    @property
    def capture(self):
        return getattr(self.thread, "capture", None)

    @property
    def is_replaying(self):
        return getattr(self.thread, "is_replaying", False)

    def on_device(self, tensor, is_pinned=False):
        """A copy in device memory, which is freed with its last view."""
        size = max(tensor.nbytes, tensor.itemsize)
        address = DRIVER.allocate(size, is_pinned)
        self.calls["allocate"] += 1
        memory = DRIVER.memory(address, size, "a tensor")
        size *= not is_pinned
        self.allocated.update(current=size, allocated=size)
        if self.capture:  # the worst case, in which no graph can use another's blocks
            self.pool_bytes[self.capture.pool()] += size
        weakref.finalize(memory, self._free, address, size).atexit = False
        flat = torch.frombuffer(memory, dtype=tensor.dtype)
        return flat[: tensor.numel()].view(tensor.shape).copy_(tensor)

    def _free(self, address, size):
        DRIVER.free(address)
        self.allocated.subtract(current=size)

    def _memory_stats(self):
        reserved = {"allocated": self.pool_bytes.total()}
        return {"allocated_bytes": {"all": Counter(self.allocated)}, "reserved_bytes": {"all": reserved}}

    def _enqueue(self, work):
        if self.capture:
            self.capture.steps.append(work)
        else:
            work()

    def _wait(self):
        require(not self.capture, "a stream cannot be waited for during a capture")
        self.calls["synchronize"] += 1

    def _end_allocating(self, device, pool):
        if pool not in self.pools_in_capture_mode:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.pools_in_capture_mode.remove(pool)

    @contextmanager
    def _using_stream(self, stream):
        """Tensors for CUDA can be made only in here, so that no work goes to the default stream."""
        if getattr(self.thread, "has_stream", False):
            yield
            return
        self.thread.has_stream = True
        try:
            with _DeviceMode(self):
                yield
        finally:
            self.thread.has_stream = False

    def _save(self, program, machine, folder, is_step):
        name = f"stand-in-{len(self._programs)}.pt2"
        self._programs[name] = program
        (folder / name).write_text(name)
        return name

    def _load(self, path, *_):
        program = self._programs[Path(path).read_text()]
        seen = {}

        def launch(inputs):
            if not self.is_replaying:  # a graph holds the kernels that were chosen when it was captured
                self.before_each_package()
            for x in inputs:
                DRIVER.memory(x.data_ptr(), x.nbytes, "a package's input")
            shapes = tuple(x.shape for x in inputs)
            if self.capture:  # it computes nothing, and its inputs hold nothing yet
                return [self.on_device(torch.full(shape, -7).to(dtype)) for shape, dtype in seen[shapes]]
            outputs = program(*inputs)
            seen[shapes] = [(x.shape, x.dtype) for x in outputs]
            return outputs if self.is_replaying else list(map(self.on_device, outputs))

        return SimpleNamespace(run=lambda inputs: handle_torch_function(launch, inputs, inputs))


class _DeviceMode(TorchFunctionMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_pinned = kwargs.pop("pin_memory", False)
        devices = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.device)]
        capture = self._cuda.capture
        if capture and function in _READS_ON_THE_HOST:
            capture.invalidate()
        args, kwargs = tree_map_only(torch.device, lambda _: _CPU, (args, kwargs))
        result = args[0] if capture and function is torch.Tensor.copy_ else _counted(function, args, kwargs)
        if is_pinned or any(device.type == "cuda" for device in devices):
            result = self._cuda.on_device(result, is_pinned)
        if capture:
            capture.note(function, args, kwargs, result)
        return result


def _counted(function, args, kwargs):
    if function is torch.Tensor.copy_:
        DRIVER.count_copy(args[0].data_ptr(), args[1].data_ptr(), args[0].nbytes)
    return function(*args, **kwargs)


@dataclass(frozen=True)
class _Operand:
    """Whatever lies at an address."""

    address: int
    shape: torch.Size
    dtype: torch.dtype

    @staticmethod
    def of(tensor):
        require(tensor.is_contiguous(), "only contiguous operands are modelled")
        return _Operand(tensor.data_ptr(), tensor.shape, tensor.dtype)

    def tensor(self):
        return device_tensor(self.address, self.shape, self.dtype, "a graph's operand")


class CudaGraph:
    def __init__(self, cuda):
        self._cuda = cuda
        self.steps = []
        self._is_valid = True
        self._release = lambda: None

    def pool(self):
        return self._pool

    def capture_begin(self, pool, capture_error_mode):
        require(capture_error_mode != "global", "a global capture would fail other threads' calls")
        require(not torch.is_inference_mode_enabled(), "the generator's tensors would be inference tensors")
        require(
            pool not in self._cuda.pools_in_capture_mode, "the allocator is already recording to this pool"
        )
        require(self._cuda.pool_users.get(pool, 1), "a pool cannot be used again after its last graph")
        self._pool = pool
        self._cuda.pool_users[pool] += 1
        self._cuda.pools_in_capture_mode.add(pool)
        self._cuda.generator_is_in_capture_mode = True
        self._cuda.thread.capture = self

    def invalidate(self):
        self._is_valid = False
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def note(self, function, args, kwargs, result):
        """The graph holds the memory of what it computes, as its pool does, and the address of the rest."""
        results = [] if function is torch.Tensor.copy_ else _tensors(result)
        if not results and function is not torch.Tensor.copy_:
            return
        operands = tree_map_only(torch.Tensor, _Operand.of, (args, kwargs))

        def step():
            computed = _counted(function, *tree_map_only(_Operand, _Operand.tensor, operands))
            for held, x in zip(results, _tensors(computed), strict=False):
                held.copy_(x)

        self.steps.append(step)

    def capture_end(self):
        self._cuda.thread.capture = None
        if not self._is_valid:
            self._cuda.failed_graphs.append(weakref.ref(self))
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._cuda.pools_in_capture_mode.remove(self._pool)
        self._cuda.generator_is_in_capture_mode = False
        self._cuda.calls["capture"] += 1
        self._release = weakref.finalize(self, self._cuda.pool_users.subtract, [self._pool])

    def reset(self):
        self.steps = []
        self._release()

    def replay(self):
        self._cuda.calls["replay"] += 1
        self._cuda.thread.is_replaying = True
        try:
            with torch._C.DisableTorchFunction():
                for step in self.steps:
                    step()
        finally:
            self._cuda.thread.is_replaying = False


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
