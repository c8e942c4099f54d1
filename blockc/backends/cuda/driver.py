"""The CUDA driver, through NVIDIA's own bindings. blockc uses the first visible GPU."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from blockc.backends.cuda.dlpack import CUDA, DeviceArray, address_of
from blockc.errors import InputError, MachineError

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise MachineError(
        "NVIDIA's CUDA bindings are not installed", "run `pip install cuda-bindings`"
    ) from error

_ORDINAL = 0


def checked(result: tuple[Any, ...]) -> Any:
    """Every driver call returns its status, then its results."""
    status, *values = result
    if status != cu.CUresult.CUDA_SUCCESS:
        raise MachineError(
            f"the CUDA driver reports {status.name}", "see what `nvidia-smi` shows for the GPU"
        )
    return values[0] if values else None


class Gpu:
    def __init__(self) -> None:
        self._device = checked(cu.cuDeviceGet(_ORDINAL))
        self.name: str = checked(cu.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        attributes = cu.CUdevice_attribute
        major = checked(
            cu.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._device)
        )
        minor = checked(
            cu.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._device)
        )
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

    def empty(self, shape: tuple[int, ...]) -> DeviceArray:
        memory = Memory(self, 4 * int(np.prod(shape)))
        return DeviceArray.over(memory.address, memory, shape, (CUDA, _ORDINAL))

    def zeros(self, shape: tuple[int, ...], half: bool) -> DeviceArray:
        memory = Memory(self, (2 if half else 4) * int(np.prod(shape)))
        with self.current():
            checked(cu.cuMemsetD8(memory.address, 0, memory.size))
            checked(
                cu.cuStreamSynchronize(cu.CUstream(cu.CU_STREAM_LEGACY))
            )  # other streams do not wait for it
        return DeviceArray.over(memory.address, memory, shape, (CUDA, _ORDINAL), "<u2" if half else "<f4")

    def upload(self, array: np.ndarray) -> DeviceArray:
        memory = Memory(self, array.nbytes)
        with self.current():
            checked(cu.cuMemcpyHtoD(memory.address, address_of(array), array.nbytes))
            checked(cu.cuStreamSynchronize(cu.CUstream(cu.CU_STREAM_LEGACY)))
        return DeviceArray.over(memory.address, memory, array.shape, (CUDA, _ORDINAL), array.dtype.str)

    def borrow(self, name: str, tensor: Any) -> np.ndarray | DeviceArray:
        """Hidden states stay where they are. Ids and masks come to the host, where they are checked."""
        try:
            array = DeviceArray.borrow(tensor)
        except (BufferError, RuntimeError) as error:
            remedy = "pass a detached tensor of float32, integers or booleans"
            raise InputError(f"`{name}` cannot be read through DLPack: {error}", remedy) from None
        if array.__dlpack_device__() != (CUDA, _ORDINAL) or not array.is_contiguous:
            raise InputError(
                f"`{name}` is not a contiguous tensor on GPU {_ORDINAL}", "pass `x.cuda(0).contiguous()`"
            )
        with self.current():
            checked(cu.cuStreamSynchronize(cu.CUstream(cu.CU_STREAM_LEGACY)))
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
        self._gpu, self._stream = gpu, checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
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
    """A CUDA graph."""

    def __init__(self, gpu: Gpu, executable: Any, stream: Any) -> None:
        self._executable, self._stream = executable, stream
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
