"""The CUDA driver, through NVIDIA's own bindings. blockc uses the first visible GPU."""

import math
import weakref
from collections.abc import Iterator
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
        with self._on_the_default_stream():
            checked(cu.cuMemsetD8(array.address, 0, array.nbytes))
        return array

    def upload(self, values: np.ndarray) -> DeviceArray:
        array = self.empty(values.shape, values.dtype.str)
        with self._on_the_default_stream():
            checked(cu.cuMemcpyHtoD(array.address, address_of(values), values.nbytes))
        return array

    def copy_rows(self, target: DeviceArray, to: np.ndarray, source: DeviceArray, rows: np.ndarray) -> None:
        """`target[to] = source[rows]`, with one copy for each run of neighbouring rows."""
        size = source[:1].nbytes
        is_first = (np.diff(to, prepend=-2) != 1) | (np.diff(rows, prepend=-2) != 1)
        with self._on_the_default_stream():
            for start, end in pairwise([*np.flatnonzero(is_first).tolist(), len(rows)]):
                addresses = target.address + size * int(to[start]), source.address + size * int(rows[start])
                checked(cu.cuMemcpyAsync(*addresses, size * (end - start), _DEFAULT_STREAM))

    @contextmanager
    def _on_the_default_stream(self) -> Iterator[None]:
        """Waits for the work at the end, because an engine's own streams do not wait for that stream."""
        with self.current():
            yield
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
            if len(array.shape) > 2:
                return array
            host = np.empty(array.shape, array.dtype)
            checked(cu.cuMemcpy(address_of(host), address_of(array), host.nbytes))
            return host


class Memory:
    def __init__(self, gpu: Gpu, size: int) -> None:
        with gpu.current():
            pointer = checked(cu.cuMemAlloc(max(size, 1)))
        self.address, self.size = int(pointer), size
        gpu.release_with(self, cu.cuMemFree, pointer)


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

    def capture(self, enqueue: Any) -> "CudaGraph":
        # Relaxed, so that a buffer which is freed meanwhile does not void the capture.
        checked(cu.cuStreamBeginCapture(self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            enqueue()
        finally:
            ended = cu.cuStreamEndCapture(self._stream)
        graph = checked(ended)
        try:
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
