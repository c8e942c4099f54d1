"""Copies weights from the bundle's file into the layouts that the kernels read."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockc.backends.native.codegen.language import BF16, F16, F32, I8, I64, U8, Type
from blockc.backends.native.kernels import expressions
from blockc.backends.native.kernels.arithmetic import ByBlock, ByToken, Floats, narrowed
from blockc.backends.native.kernels.attention import BiasByDistance
from blockc.backends.native.kernels.base import Buffer
from blockc.backends.native.kernels.rounding import RoundByBlock, RoundByToken, RoundToPairs
from blockc.backends.native.kernels.rows import Stage
from blockc.backends.native.schedule import ScheduleBuilder
from blockc.backends.native.weights import StoredByBlock, StoredByToken, StoredTensor, WeightFile
from blockc.dtypes import DType

_STORAGE = {DType.FP32: F32, DType.FP16: F16, DType.BF16: BF16}


@dataclass(frozen=True)
class Precision:
    """Where an engine may be coarser than fp32."""

    bf16_products: bool = False
    quantized_products: bool = False
    """Otherwise a quantised matrix is dequantised, and its input is not rounded."""

    @property
    def is_coarse(self) -> bool:
        """Attention and activations need then be no finer than bf16."""
        return self.bf16_products or self.quantized_products


class Operands:
    """Each weight is copied once for each of its uses: as a vector, a table or a matrix."""

    def __init__(self, schedule: ScheduleBuilder, file: WeightFile, precision: Precision) -> None:
        self._schedule = schedule
        self._file = file
        self._precision = precision
        self._made: dict[Hashable, Buffer] = {}

    def _once(self, key: Hashable, kind: Type, make: Callable[[], np.ndarray]) -> Buffer:
        if key not in self._made:
            self._made[key] = self._schedule.constant(make(), kind)
            self._file.forget()
        return self._made[key]

    def vector(self, weight: Any, size: int) -> Buffer:
        return self._once((weight, size), F32, lambda: self._file.read(weight, "float32", size))

    def rows(self, weight: Any, *shape: int) -> Buffer:
        storage = _STORAGE[DType(weight.exact_in)]
        return self._once(
            (weight, shape), storage, lambda: narrowed(self._file.read(weight, "float32", *shape), storage)
        )

    def by_distance(self, bias: Any, heads: int) -> BiasByDistance:
        lanes = self._schedule.isa.lanes

        def spread() -> np.ndarray:
            table = self._file.read(bias.table, "float32", bias.table.shape[0], heads)
            return np.ascontiguousarray(table[np.pad(bias.rows, lanes, "edge")].T)

        if len(bias.rows) % 2 == 0:
            raise ValueError(f"{len(bias.rows)} distances have no middle")
        return BiasByDistance(self._once((bias, heads), F32, spread), bias.reach + lanes)

    def table(self, weight: Any) -> expressions.Expression:
        if not isinstance(weight, StoredByBlock):
            return expressions.Read(self.rows(weight, *weight.shape))
        parts = zip((U8, F32, U8), self._file.by_block(weight), strict=True)
        codes, scales, zero_points = (self._schedule.constant(x, kind) for kind, x in parts)
        return expressions.Dequantized(codes, scales, zero_points, weight.bits, weight.block)

    def arithmetic(self, weight: Any, exact: bool = False) -> Floats | ByBlock | ByToken:
        """If `exact`, a matrix that is not quantised is multiplied in fp32 whatever the engine's dtype."""
        if isinstance(weight, StoredTensor):
            storage = _STORAGE[DType(weight.exact_in)]
            may_round = self._precision.bf16_products and not exact
            return Floats(storage, pairs=may_round and storage is BF16 and self._schedule.isa.has_bf16)
        if not self._precision.quantized_products:
            return Floats()
        if isinstance(weight, StoredByToken):
            return ByToken(len(self._file.outlier_channels(weight)))
        return ByBlock(weight.bits, weight.block, _STORAGE[DType(weight.scales.exact_in)])

    def panels(self, weight: Any, arithmetic: Floats | ByBlock | ByToken) -> Buffer:
        file, isa = self._file, self._schedule.isa

        def pack() -> np.ndarray:
            if isinstance(arithmetic, ByToken):
                return arithmetic.pack(*file.by_token(weight), isa)
            if isinstance(arithmetic, ByBlock):
                return arithmetic.pack(*file.by_block(weight), isa)
            is_plain = isinstance(weight, StoredTensor)
            return arithmetic.pack(
                file.read(weight, "float32", *weight.shape) if is_plain else file.dequantized(weight), isa
            )

        return self._once((weight, arithmetic), I8, pack)

    def rounding(
        self,
        weight: Any,
        arithmetic: Floats | ByBlock | ByToken,
        x: Buffer,
        new: Callable[[int, Type], Buffer],
    ) -> Stage:
        """The stage that makes x what the product takes, in a `new` buffer."""
        if isinstance(arithmetic, Floats):
            return RoundToPairs(x, new(x.width + x.width % 2, BF16))
        result = new(arithmetic.row_bytes(x.width), I8)
        if isinstance(arithmetic, ByBlock):
            return RoundByBlock(x, arithmetic, result)
        constant = self._schedule.constant
        smoothing = constant(self._file.smoothing(weight), F32)
        outliers = constant(self._file.outlier_channels(weight), I64)
        return RoundByToken(x, arithmetic, smoothing, outliers, result)
