"""A weight as a place in the bundle's data file, which is how `native.json` holds the IR's weights."""

import json
import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from blockc.bundle.folder import Bundle
from blockc.dtypes import DType
from blockc.errors import CompilerBug
from blockc.ir import Graph, graph, ops
from blockc.ir.serialization import decode, reading_ir, record_types

PROGRAM = "native.json"


class _Located:
    def load(self) -> NoReturn:
        raise CompilerBug("a located weight is read through `WeightFile`")


@dataclass(frozen=True)
class StoredTensor(_Located):
    offset: int
    dtype: str
    shape: tuple[int, ...]
    exact_in: str = DType.FP32.value
    """For float32, the narrowest type that holds every value."""

    def rows(self, start: int, stop: int) -> "StoredTensor":
        row_bytes = math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize
        return replace(self, offset=self.offset + start * row_bytes, shape=(stop - start, *self.shape[1:]))


@dataclass(frozen=True)
class StoredByBlock(_Located):
    """As `MatMulNBits` takes it: unsigned codes, two to a byte if they have 4 bits."""

    parameters: tuple[str, ...]
    """The model's matrices that it stacks."""
    shape: tuple[int, ...]
    bits: int
    block: int
    codes: StoredTensor
    scales: StoredTensor
    zero_points: StoredTensor | None

    def rows(self, start: int, stop: int) -> "StoredByBlock":
        return replace(
            self,
            shape=(stop - start, self.shape[1]),
            codes=self.codes.rows(start, stop),
            scales=self.scales.rows(start, stop),
            zero_points=self.zero_points and self.zero_points.rows(start, stop),
        )


@dataclass(frozen=True)
class StoredByToken(_Located):
    """As `MatMulIntegerToFloat` takes it: signed codes, transposed."""

    parameters: tuple[str, ...]
    shape: tuple[int, ...]
    codes: StoredTensor
    scales: StoredTensor
    smoothing: StoredTensor | None
    outliers: StoredTensor | None
    outlier_weights: StoredTensor | None
    """A last column may hold the bias."""
    first_row: int = 0

    def rows(self, start: int, stop: int) -> "StoredByToken":
        return replace(self, shape=(stop - start, self.shape[1]), first_row=self.first_row + start)


Stored = StoredTensor | StoredByBlock | StoredByToken


def read_entries(path: Path) -> dict[str, Graph]:
    """Their types are verified, so every weight has the size that its operator takes it to have."""
    types = record_types(
        [*vars(graph).values(), *vars(ops).values(), StoredTensor, StoredByBlock, StoredByToken]
    )
    with reading_ir(path):
        entries: dict[str, Graph] = decode(json.loads(path.read_bytes()), types)
        for each in entries.values():
            each.verify()
    return entries


def matrices_of(bundle: Bundle) -> Iterator[object]:
    """The weight of every product of the bundle's entries."""

    def within(part: object) -> Iterator[object]:
        if isinstance(part, ops.Linear):
            yield part.weight
        elif isinstance(part, ops.Op | tuple):
            for inner in part if isinstance(part, tuple) else vars(part).values():
                yield from within(inner)

    return within(
        tuple(node.op for each in read_entries(bundle.path / PROGRAM).values() for node in each.nodes)
    )


class WeightFile:
    """Its arrays are views of the file. One that does not fit the file or its shape raises `ValueError`."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def forget(self) -> None:
        """Gives back the pages that have been read, so that a load does not hold the model twice."""
        self._content.madvise(mmap.MADV_DONTNEED)

    def read(self, tensor: StoredTensor, dtype: str, *shape: int) -> np.ndarray:
        if tensor.dtype != dtype:
            raise ValueError(f"a tensor is {tensor.dtype}, where {dtype} is needed")
        return np.frombuffer(self._content, dtype, math.prod(tensor.shape), tensor.offset).reshape(shape)

    def by_block(self, matrix: StoredByBlock) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The codes as they are stored, the scales, and a byte for each zero point."""
        rows, inputs = matrix.shape
        if matrix.bits not in (4, 8) or matrix.block % 16 or inputs % matrix.block:
            raise ValueError(f"there is no format of {matrix.bits} bits in blocks of {matrix.block}")
        blocks = inputs // matrix.block
        codes = self.read(matrix.codes, "uint8", rows, inputs * matrix.bits // 8)
        zero_points = np.full((rows, blocks), 2 ** (matrix.bits - 1), np.uint8)
        if matrix.zero_points:
            zero_points = _nibbles(self.read(matrix.zero_points, "uint8", rows, -(-blocks // 2)))[:, :blocks]
        return codes, self.read(matrix.scales, "float32", rows, blocks), zero_points

    def by_token(self, matrix: StoredByToken) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The codes as [outputs, inputs], the scales, and the outliers' weights."""
        rows = slice(matrix.first_row, matrix.first_row + matrix.shape[0])
        (outputs,) = matrix.scales.shape
        if not 0 <= rows.start < rows.stop <= outputs:
            raise ValueError("a matrix has more rows than its tensors")
        outliers = np.empty((outputs, 0), np.float32)
        if matrix.outlier_weights:
            columns = np.arange(len(self.outlier_channels(matrix)))
            outliers = self.read(matrix.outlier_weights, "float32", outputs, -1)[:, columns]
        codes = self.read(matrix.codes, "int8", matrix.shape[1], outputs).T
        return codes[rows], self.read(matrix.scales, "float32", outputs)[rows], outliers[rows]

    def smoothing(self, matrix: StoredByToken) -> np.ndarray:
        inputs = matrix.shape[1]
        return (
            self.read(matrix.smoothing, "float32", inputs)
            if matrix.smoothing
            else np.ones(inputs, np.float32)
        )

    def outlier_channels(self, matrix: StoredByToken) -> np.ndarray:
        if not (matrix.outliers and matrix.outlier_weights):
            return np.empty(0, np.int64)
        channels = self.read(matrix.outliers, "int64", -1)
        if not ((channels >= 0) & (channels < matrix.shape[1])).all():
            raise ValueError("an outlier is no channel of its matrix")
        return channels

    def dequantized(self, matrix: StoredByBlock | StoredByToken) -> np.ndarray:
        if isinstance(matrix, StoredByToken):
            codes, scales, outliers = self.by_token(matrix)
            values: np.ndarray = np.ascontiguousarray(codes * scales[:, None] * self.smoothing(matrix))
            values[:, self.outlier_channels(matrix)] = outliers
            return values
        codes, scales, zero_points = self.by_block(matrix)
        blocks = (
            (_nibbles(codes) if matrix.bits == 4 else codes).reshape(*scales.shape, -1).astype(np.float32)
        )
        return np.reshape((blocks - zero_points[..., None]) * scales[..., None], matrix.shape)


def _nibbles(packed: np.ndarray) -> np.ndarray:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
