"""Tensors in GPU memory, exchanged through DLPack.

NumPy does the bookkeeping: shapes, strides, lifetimes and the capsule protocol. It is given the
address as if it were host memory and never reads it; only the capsule's device field is rewritten.
"""

import ctypes
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from blockc.dtypes import DType

DL_CPU, DL_CUDA = 1, 2
_LEGACY_STREAM = 1

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """How a DLManagedTensor begins."""

    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


def _relabel(capsule: Any, device: tuple[int, int]) -> Any:
    header = _Header.from_address(_capsule_pointer(capsule, b"dltensor"))
    header.device_type, header.device_id = device
    return capsule


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """A tensor that stays on its device. Read it with `torch.from_dlpack`, `cupy.from_dlpack` or the like."""

    _view: np.ndarray
    _device: tuple[int, int]

    @classmethod
    def borrow(cls, tensor: Any) -> "DeviceArray":
        """The tensor is complete once the legacy default stream has been waited for."""
        # Named explicitly, because PyTorch's own default is not to order its work at all.
        capsule = _relabel(
            tensor.__dlpack__(stream=_LEGACY_STREAM if is_on_gpu(tensor) else None), (DL_CPU, 0)
        )
        producer = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (DL_CPU, 0))
        kind, index = tensor.__dlpack_device__()
        return cls(np.from_dlpack(producer), (int(kind), index))

    @classmethod
    def over(
        cls, address: int, owner: object, shape: tuple[int, ...], device: tuple[int, int], kind: str = "<f4"
    ) -> "DeviceArray":
        """An array at the address, which keeps `owner` alive for as long as anyone uses it."""
        interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": kind}
        return cls(np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)), device)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype:
        return self._view.dtype

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @cached_property
    def address(self) -> int:
        return self._view.ctypes.data

    @property
    def is_contiguous(self) -> bool:
        return self._view.flags.c_contiguous

    def __getitem__(self, rows: slice) -> "DeviceArray":
        if not isinstance(rows, slice):
            raise TypeError("a DeviceArray takes only a slice of rows; convert it with from_dlpack")
        return DeviceArray(self._view[rows], self._device)

    def reshape(self, *shape: int) -> "DeviceArray":
        return DeviceArray(self._view.reshape(shape), self._device)

    def __repr__(self) -> str:
        return f"DeviceArray({list(self.shape)}, {self.dtype})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self, *, dl_device: tuple[int, int] | None = None, copy: bool | None = None, **_: object
    ) -> Any:
        """The stream does not matter: an engine returns an array only once it is complete."""
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError("a DeviceArray can be shared where it is, but not copied or moved")
        return _relabel(self._view.__dlpack__(), self._device)


def address_of(array: np.ndarray | DeviceArray) -> int:
    return array.address if isinstance(array, DeviceArray) else array.ctypes.data


def is_on_gpu(value: object) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DL_CUDA


def as_bits(values: np.ndarray, dtype: DType) -> np.ndarray:
    """The bits of float32 values in a type that holds them exactly. bf16 is a float32's upper half."""
    if dtype is DType.BF16:
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float16).view(np.uint16) if dtype is DType.FP16 else values
