"""The ways to multiply rows by a matrix. Each lays out its weights, and sums a panel of them.

A panel is the weights of `isa.panel` neighbouring outputs, in the order in which a tile reads them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from blockc.backends.native.codegen.instructions import dot_bf16, dot_bytes, dot_shorts, with_signs_of
from blockc.backends.native.codegen.jit import compiled
from blockc.backends.native.codegen.language import (
    BF16,
    F32,
    I8,
    I32,
    U8,
    Pointer,
    Type,
    Value,
    ceil_div,
    either,
    fma,
    loop,
    minimum,
    splat,
    target,
    unrolled,
)
from blockc.backends.native.isa import InstructionSet
from blockc.backends.native.kernels.base import round_up
from blockc.backends.native.kernels.tile import Prefetcher, Tile, row_tiles, zeros

_SEGMENT = 256
"""The steps that are summed in registers. One long sum would round too much, and its weights outgrow L2."""


class Panel(NamedTuple):
    """The arguments of `Arithmetic.multiply`."""

    x: Pointer
    stride: Value
    """In bytes, as `x` and `weights` count."""
    rows: Value
    weights: Pointer
    depth: Value
    """The matrix's number of inputs."""
    sums: Pointer
    """The result: fp32 [rows, isa.panel]."""

    def sum_at(self, row: Value, column: int) -> Pointer:
        return self.sums + row * target().panel + column * target().lanes


class Arithmetic(ABC):
    @abstractmethod
    def multiply(self, panel: Panel) -> None: ...

    def routine(self, isa: InstructionSet) -> int:
        """The address of `multiply`. It has no size compiled in, so all models share it."""

        def emit(x: Value, stride: Value, rows: Value, weights: Value, depth: Value, sums: Value) -> None:
            self.multiply(
                Panel(Pointer.at(x, I8), stride, rows, Pointer.at(weights, I8), depth, Pointer.at(sums, F32))
            )

        return compiled(self, isa, len(Panel._fields), emit)


def interleave(matrix: np.ndarray, width: int, group: int = 1) -> np.ndarray:
    """[..., outputs, inputs] as [..., panels, steps, width, group], filled up with zeros. Mostly a view."""
    *outer, outputs, inputs = matrix.shape
    padding = (0, -outputs % width), (0, -inputs % group)
    if padding != ((0, 0), (0, 0)):
        matrix = np.pad(matrix, [(0, 0)] * len(outer) + list(padding))
    return matrix.reshape(*outer, -(-outputs // width), width, -(-inputs // group), group).swapaxes(-2, -3)


def narrowed(values: np.ndarray, kind: Type) -> np.ndarray:
    """float32 values in a type that holds them exactly."""
    return values.view(np.uint16)[..., 1::2] if kind is BF16 else values.astype(kind.numpy, copy=False)


def _bytes(array: np.ndarray, axes: int) -> np.ndarray:
    """All but the first few axes as one axis of bytes."""
    return np.ascontiguousarray(array).reshape(*array.shape[:axes], -1).view(np.uint8)


def _vectors(weights: Pointer) -> list[Value]:
    isa = target()
    return [weights.load(offset) for offset in range(0, isa.panel, isa.lanes)]


def _integer_rows() -> int:
    """Without VNNI, a product of bytes needs registers for its partial results."""
    return 6 if target().has_vnni else 5


@dataclass(frozen=True)
class Floats(Arithmetic):
    """fp32 products, of weights that are widened as they are read. In `pairs`, products of bf16 numbers."""

    storage: Type = F32
    pairs: bool = False

    @property
    def group(self) -> int:
        """The inputs that one step takes."""
        return 2 if self.pairs else 1

    @property
    def input_type(self) -> Type:
        return BF16 if self.pairs else F32

    @property
    def input_word(self) -> Type:
        """What one step reads of a row."""
        return I32 if self.pairs else F32

    @property
    def weight_word(self) -> Type:
        return I32 if self.pairs else self.storage

    def dot(self, total: Value, x: Value, weight: Value) -> Value:
        return dot_bf16(total, x, weight) if self.pairs else fma(x, weight, total)

    def pack(self, matrix: np.ndarray, isa: InstructionSet) -> np.ndarray:
        return interleave(narrowed(matrix, self.storage), isa.panel, self.group)

    def multiply(self, panel: Panel) -> None:
        isa = target()
        steps = ceil_div(panel.depth, self.group)
        step_bytes = isa.panel * self.weight_word.size
        for start in loop(0, steps, _SEGMENT):
            count = minimum(steps - start, _SEGMENT)
            weights = panel.weights + start * step_bytes
            ahead = Prefetcher(weights, count * step_bytes, ceil_div(panel.rows, 6))
            for first, rows in row_tiles(panel.rows, 6):
                x = (panel.x + first * panel.stride).view(self.input_word) + start
                tile = Tile(rows, isa.panel_vectors, zeros)
                # A step of AVX2 is so short that counting it takes a twentieth of the time.
                for step in unrolled(count, 2 if rows == 6 and not isa.is_avx512 else 1):
                    ahead.step(step_bytes)
                    vectors = _vectors((weights + step * step_bytes).view(self.weight_word))
                    tile.add(self.dot, x + step, panel.stride // 4, vectors)
                for is_first in either(start.equals(0)):
                    for row, column, total in tile:
                        place = panel.sum_at(first + row, column)
                        place.store(0, total if is_first else place.load() + total)


@dataclass(frozen=True)
class ByToken(Arithmetic):
    """Unsigned bytes with a scale and a zero point for each token, times signed ones with a scale each.

    A few outlier channels are multiplied in fp32. An input row holds its scale, those channels, its zero
    point and its bytes.
    """

    outliers: int

    @property
    def header(self) -> int:
        return round_up(4 * (2 + self.outliers), 16)

    def row_bytes(self, depth: int) -> int:
        return self.header + round_up(depth, 16)

    def pack(
        self,
        codes: np.ndarray,
        scales: np.ndarray,
        outliers: np.ndarray,
        isa: InstructionSet,
    ) -> np.ndarray:
        """A panel holds the negated sums of its bytes, those bytes, the scales and the outliers' weights."""
        corrections = -codes.sum(axis=1, dtype=np.int32, keepdims=True)
        floats = np.column_stack([scales, outliers])
        parts = (
            interleave(corrections, isa.panel),
            interleave(codes, isa.panel, 4),
            interleave(floats, isa.panel),
        )
        return np.concatenate([_bytes(part, 1) for part in parts], axis=1)

    def multiply(self, panel: Panel) -> None:
        isa = target()
        steps = ceil_div(panel.depth, 4)
        step_bytes = 4 * isa.panel
        stride = panel.stride // 4
        size = (steps + 2 + self.outliers) * step_bytes
        ahead = Prefetcher(panel.weights, size, ceil_div(panel.rows, _integer_rows()))
        corrections = panel.weights.view(I32)
        codes = corrections + isa.panel
        floats = (codes + steps * isa.panel).view(F32)
        for first, rows in row_tiles(panel.rows, _integer_rows()):
            x = panel.x + first * panel.stride
            ahead.step(2 * step_bytes)
            zero_points = x.view(I32) + 1 + self.outliers
            exact = Tile(rows, isa.panel_vectors, partial(self._correction, corrections, zero_points, stride))
            for step in loop(0, steps):
                ahead.step(step_bytes)
                exact.add(
                    dot_bytes, (x + self.header).view(I32) + step, stride, _vectors(codes + step * isa.panel)
                )
            tile = Tile(rows, isa.panel_vectors, partial(self._scaled, exact, x.view(F32), stride, floats))
            for step in loop(1, 1 + self.outliers):
                ahead.step(step_bytes)
                tile.add(Floats().dot, x.view(F32) + step, stride, _vectors(floats + step * isa.panel))
            for row, column, total in tile:
                panel.sum_at(first + row, column).store(0, total)

    @staticmethod
    def _correction(sums: Pointer, zero_points: Pointer, stride: Value, row: int, column: int) -> Value:
        return sums.load(column * target().lanes) * zero_points[stride * row]

    @staticmethod
    def _scaled(exact: Tile, x: Pointer, stride: Value, scales: Pointer, row: int, column: int) -> Value:
        return exact[row, column].to(F32) * scales.load(column * target().lanes) * x[stride * row]


@dataclass(frozen=True)
class ByBlock(Arithmetic):
    """Signed bytes times unsigned weights of 8 or 4 bits, both with a scale for each block of inputs.

    An input block holds its bytes, its scale, and its negated sum, which corrects for the zero points.
    """

    bits: int
    block: int
    scale_type: Type

    @property
    def block_bytes(self) -> int:
        return self.block + 8

    @property
    def zero_point_unit(self) -> int:
        """8-bit weights all have the zero point 128, so the input's block holds their whole correction."""
        return 128 if self.bits == 8 else 1

    def row_bytes(self, depth: int) -> int:
        return depth // self.block * self.block_bytes

    def pack(
        self, codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray, isa: InstructionSet
    ) -> np.ndarray:
        """`codes` is as the bundle stores it: in 4 bits, a byte holds two neighbouring inputs' weights."""
        words = interleave(codes.reshape(len(codes), -1).view(np.uint32), isa.panel)
        parts = [
            words.reshape(len(words), scales.shape[1], -1),
            interleave(narrowed(scales, self.scale_type), isa.panel),
        ]
        parts += [interleave(zero_points, isa.panel)] if self.bits == 4 else []
        return np.concatenate([_bytes(part, 2) for part in parts], axis=2)

    def multiply(self, panel: Panel) -> None:
        isa = target()
        code_bytes = isa.panel * self.block * self.bits // 8
        extra_bytes = isa.panel * (self.scale_type.size + (self.bits == 4))
        blocks = panel.depth // self.block
        most = _integer_rows() - (self.bits == 4 or not isa.has_vnni)  # unpacking takes registers too
        ahead = Prefetcher(panel.weights, blocks * (code_bytes + extra_bytes), ceil_div(panel.rows, most))
        for offset in loop(0, panel.rows * isa.panel, isa.lanes):
            panel.sums.store(offset, splat(0.0))
        for first, rows in row_tiles(panel.rows, most):
            for block in loop(0, blocks):
                x = panel.x + first * panel.stride + block * self.block_bytes
                codes = panel.weights + block * (code_bytes + extra_bytes)
                scales = (codes + code_bytes).view(self.scale_type)
                ahead.step(extra_bytes)
                tile = self._block(
                    rows, x.view(I32), panel.stride // 4, codes.view(I32), scales + isa.panel, ahead
                )
                input_scales = [(x + self.block + panel.stride * row).view(F32)[0] for row in range(rows)]
                weight_scales = _vectors(scales)
                for row, column, total in tile:
                    place = panel.sum_at(first + row, column)
                    place.store(
                        0, fma(total.to(F32), weight_scales[column] * input_scales[row], place.load())
                    )

    def _block(
        self, rows: int, x: Pointer, stride: Value, codes: Pointer, zero_points: Pointer, ahead: Prefetcher
    ) -> Tile:
        """The exact integer sums of one block."""
        isa = target()
        # Without VNNI, a pair of 8-bit products would overflow, unless the weights are taken as signed.
        is_signed = self.bits == 8 and not isa.has_vnni

        def correction(row: int, column: int) -> Value:
            per_unit = splat(x[stride * row + self.block // 4 + 1])
            if self.bits == 4:
                return dot_shorts(zero_points.view(U8).load(column * isa.lanes), per_unit)
            return splat(0).to(I32) if is_signed else per_unit

        def dot(total: Value, inputs: Value, weights: Value) -> Value:
            if not is_signed:
                return dot_bytes(total, weights, inputs)
            signed = (weights ^ -0x7F7F7F80).view(I8)  # 0x80 in each byte
            return dot_bytes(total, abs(signed), with_signs_of(inputs, signed))

        tile = Tile(rows, isa.panel_vectors, correction)
        for step in loop(0, self.block * self.bits // 32):
            ahead.step(4 * isa.panel)
            weights = _vectors(codes + step * isa.panel)
            if self.bits == 8:
                tile.add(dot, x + step, stride, weights)
                continue
            for half in (0, 1):
                tile.add(
                    dot, x + 2 * step + half, stride, [each >> 4 * half & 0x0F0F0F0F for each in weights]
                )
        return tile
