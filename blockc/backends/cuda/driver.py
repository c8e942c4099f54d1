"""The CUDA driver, through NVIDIA's own bindings. blockc uses the first visible GPU."""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from blockc.backends.cuda.dlpack import DL_CUDA, DeviceArray, address_of
from blockc.dtypes import DType
from blockc.errors import InputError, MachineError

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise MachineError(
        "NVIDIA's CUDA bindings are not installed", "run `pip install cuda-bindings`"
    ) from error

_ORDINAL = 0
_DEFAULT_STREAM = cu.CUstream(cu.CU_STREAM_LEGACY)


def checked(result: tuple[Any, ...]) -> Any:
    """Every driver call returns its status, then its results."""
    status, *values = result
    if status != cu.CUresult.CUDA_SUCCESS:
        cause = f"the CUDA driver reports {status.name}"
        raise MachineError(cause, "see what `nvidia-smi` shows for the GPU")
    return values[0] if values else None


class Gpu:
    def __init__(self) -> None:
        self._device = checked(cu.cuDeviceGet(_ORDINAL))
        self.name: str = checked(cu.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        kind = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_"
        attributes = (getattr(cu.CUdevice_attribute, kind + part) for part in ("MAJOR", "MINOR"))
        major, minor = (checked(cu.cuDeviceGetAttribute(each, self._device)) for each in attributes)
        self.architecture = f"SM{major}{minor}"
        # The primary context is the one that PyTorch, CuPy and TensorRT share.
        self._context = checked(cu.cuDevicePrimaryCtxRetain(self._device))

    @contextmanager
    def current(self) -> Iterator[None]:
        checked(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            checked(cu.cuCtxPopCurrent())

    def release_with(self, owner: object, release: Any, handle: object) -> None:
        """Release a driver object when its owner is collected. At exit the driver does that itself."""

        def finalize() -> None:
            with self.current():
                checked(release(handle))

        weakref.finalize(owner, finalize).atexit = False

    def empty(self, shape: tuple[int, ...], kind: str = "<f4") -> DeviceArray:
        memory = Memory(self, np.dtype(kind).itemsize * math.prod(shape))
        return DeviceArray.over(memory.address, memory, shape, (DL_CUDA, _ORDINAL), kind)

    def zeros(self, shape: tuple[int, ...], dtype: DType = DType.FP32) -> DeviceArray:
        array = self.empty(shape, "<f4" if dtype is DType.FP32 else "<u2")
        with self.default_stream():
            checked(cu.cuMemsetD8(array.address, 0, array.nbytes))
        return array

    def upload(self, values: np.ndarray) -> DeviceArray:
        array = self.empty(values.shape, values.dtype.str)
        with self.default_stream():
            checked(cu.cuMemcpyHtoD(array.address, address_of(values), values.nbytes))
        return array

    def download(self, array: DeviceArray) -> np.ndarray:
        host = np.empty(array.shape, array.dtype)
        with self.current():
            checked(cu.cuMemcpy(address_of(host), array.address, host.nbytes))
        return host

    def pinned(self, size: int) -> np.ndarray:
        """Bytes on the host that the GPU copies to and from by itself, with no wait."""
        with self.current():
            address = int(checked(cu.cuMemHostAlloc(size, 0)))
        owner = (ctypes.c_uint8 * size).from_address(address)
        self.release_with(owner, cu.cuMemFreeHost, address)
        return np.asarray(owner)

    def copy_rows(self, target: DeviceArray, to: np.ndarray, source: DeviceArray, rows: np.ndarray) -> None:
        """`target[to] = source[rows]`, with one copy for each run of neighbouring rows."""
        is_first = (np.diff(to, prepend=-2) != 1) | (np.diff(rows, prepend=-2) != 1)
        runs = pairwise([*np.flatnonzero(is_first).tolist(), len(rows)])
        self.copy_all((target[to[start] :], source[rows[start] :][: end - start]) for start, end in runs)

    def copy_all(self, pairs: Iterable[tuple[DeviceArray, DeviceArray]]) -> None:
        """Copies the second array of each pair to the start of the first."""
        with self.default_stream():
            for target, source in pairs:
                checked(cu.cuMemcpyAsync(target.address, source.address, source.nbytes, _DEFAULT_STREAM))

    @contextmanager
    def default_stream(self) -> Iterator[int]:
        """Waits for the work at the end, because an engine's own streams do not wait for that stream."""
        with self.current():
            yield int(_DEFAULT_STREAM)
            checked(cu.cuStreamSynchronize(_DEFAULT_STREAM))

    def borrow(self, name: str, tensor: Any) -> np.ndarray | DeviceArray:
        """Hidden states stay where they are. Ids and masks come to the host, where they are checked."""
        try:
            array = DeviceArray.borrow(tensor)
        except (BufferError, RuntimeError) as error:
            remedy = "pass a detached tensor of float32, integers or booleans"
            raise InputError(f"`{name}` cannot be read through DLPack: {error}", remedy) from None
        if array.__dlpack_device__() != (DL_CUDA, _ORDINAL) or not array.is_contiguous:
            raise InputError(
                f"`{name}` is not a contiguous tensor on GPU {_ORDINAL}", "pass `x.cuda(0).contiguous()`"
            )
        with self.current():
            checked(cu.cuStreamSynchronize(_DEFAULT_STREAM))
        return array if len(array.shape) > 2 else self.download(array)


class Memory:
    def __init__(self, gpu: Gpu, size: int) -> None:
        with gpu.current():
            pointer = checked(cu.cuMemAlloc(max(size, 1)))
        self.address, self.size = int(pointer), size
        gpu.release_with(self, cu.cuMemFree, pointer)


class Kernel:
    def __init__(self, gpu: Gpu, ptx: str, name: str) -> None:
        with gpu.current():
            module = checked(cu.cuModuleLoadData(ptx.encode() + b"\0"))
            gpu.release_with(self, cu.cuModuleUnload, module)
            self._function = checked(cu.cuModuleGetFunction(module, name.encode()))

    def launch(
        self, stream: int, grid: tuple[int, int], threads: int, shared_bytes: int, arguments: Sequence[Any]
    ) -> None:
        """The arguments are ctypes values. The GPU must be current."""
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        sizes = *grid, 1, threads, 1, 1, shared_bytes
        checked(cu.cuLaunchKernel(self._function, *sizes, stream, ctypes.addressof(pointers), 0))


class Stream:
    """Its methods need the GPU to be current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.handle = int(self._stream)
        gpu.release_with(self, cu.cuStreamDestroy, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        """The driver tells host from device by the address."""
        checked(cu.cuMemcpyAsync(destination, source, size, self._stream))

    def wait(self) -> None:
        checked(cu.cuStreamSynchronize(self._stream))

    def capture(self, enqueue: Callable[[], None], readable: range | None = None) -> "CudaGraph":
        """With `readable`, the work may read the host's memory only at those addresses."""
        # Relaxed, so that a buffer which is freed meanwhile does not void the capture.
        checked(cu.cuStreamBeginCapture(self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            enqueue()
        finally:
            ended = cu.cuStreamEndCapture(self._stream)
        graph = checked(ended)
        try:
            if readable is not None and any(_needs_the_host(x, readable) for x in _nodes(graph)):
                raise MachineError("the engine's work depends on the host, so a replay would be wrong", "")
            return CudaGraph(self._gpu, checked(cu.cuGraphInstantiate(graph, 0)), self._stream)
        finally:
            checked(cu.cuGraphDestroy(graph))


class CudaGraph:
    def __init__(self, gpu: Gpu, executable: Any, stream: Any) -> None:
        self._executable = executable
        self._stream = stream
        gpu.release_with(self, cu.cuGraphExecDestroy, executable)

    def launch(self) -> None:
        checked(cu.cuGraphLaunch(self._executable, self._stream))


def _nodes(graph: Any) -> list[Any]:
    status, _, count = cu.cuGraphGetNodes(graph, 0)
    return list(checked(cu.cuGraphGetNodes(graph, checked((status, count)))))


def _needs_the_host(node: Any, readable: range) -> bool:
    """Whether the node calls the host, or copies from host memory that may change or be freed."""
    kind = checked(cu.cuGraphNodeGetType(node))
    if kind != cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY:
        return bool(kind == cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_HOST)
    copy = checked(cu.cuGraphMemcpyNodeGetParams(node))
    source = int(copy.srcHost if copy.srcMemoryType == cu.CUmemorytype.CU_MEMORYTYPE_HOST else copy.srcDevice)
    status, place = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, source)
    is_on_device = status == cu.CUresult.CUDA_SUCCESS and place == cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
    return not (is_on_device or source in readable)


@cache
def find_gpu() -> Gpu:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:  # the bindings could not load the driver's library
        raise MachineError(
            "this machine has no NVIDIA driver", "use a machine with an NVIDIA GPU and its driver"
        ) from None
    if status != cu.CUresult.CUDA_SUCCESS:
        remedy = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES; a container needs access to the GPU"
        raise MachineError(f"no NVIDIA GPU is usable: the driver reports {status.name}", remedy)
    return Gpu()
