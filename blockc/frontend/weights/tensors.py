"""Weights as lazy expressions, evaluated one at a time.

Equal expressions compare equal, which is how a tied weight comes to be stored once.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from blockc.dtypes import DType
from blockc.errors import CheckError, InputError


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


class Weight(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def load(self) -> torch.Tensor:
        """The values in float32. The result may share memory with the checkpoint: never write to it."""
        ...


@dataclass(frozen=True)
class Stored:
    """A tensor in a checkpoint file."""

    file: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], torch.Tensor] = field(compare=False, repr=False)

    @property
    def is_float(self) -> bool:
        return self.dtype in ("float64", "float32", "float16", "bfloat16")

    @property
    def is_index(self) -> bool:
        """Positions, counters and masks. A narrower integer type may hold a quantised weight."""
        return self.dtype in ("int64", "bool")

    def item(self, index: int) -> "Stored":
        """One of several tensors that are stacked along the first axis."""
        name = f"{self.name}[{index}]"
        return replace(self, name=name, shape=self.shape[1:], read=lambda: self.read()[index])

    def load(self) -> torch.Tensor:
        values = self.read().to(torch.float32)
        if not _is_finite(values):
            cause = f"`{self.name}` in {self.file} holds NaN or infinity"
            raise InputError(cause, "use a checkpoint from before training diverged")
        return values


@dataclass(frozen=True)
class Filled:
    shape: tuple[int, ...]
    value: float

    def load(self) -> torch.Tensor:
        return torch.full(self.shape, self.value, dtype=torch.float32)


@dataclass(frozen=True)
class Transposed:
    source: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, rows, columns = self.source.shape
        return *outer, columns, rows

    def load(self) -> torch.Tensor:
        return self.source.load().mT


@dataclass(frozen=True)
class Rows:
    """The same range of rows from each of several equal groups."""

    source: Weight
    start: int
    stop: int
    groups: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.groups * (self.stop - self.start), *self.source.shape[1:])

    def load(self) -> torch.Tensor:
        grouped = torch.unflatten(self.source.load(), 0, (self.groups, -1))
        return grouped[:, self.start : self.stop].flatten(0, 1)


@dataclass(frozen=True)
class _SameShape:
    """A weight that is computed from `source`, and keeps its shape."""

    source: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape


@dataclass(frozen=True)
class Shifted(_SameShape):
    amount: float

    def load(self) -> torch.Tensor:
        return self.source.load() + self.amount


@dataclass(frozen=True)
class Scaled(_SameShape):
    factor: float

    def load(self) -> torch.Tensor:
        return self.source.load() * self.factor


@dataclass(frozen=True)
class Merged(_SameShape):
    """A matrix plus a product of low rank."""

    up: Weight
    down: Weight

    def load(self) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.source.load() + self.up.load() @ self.down.load()


@dataclass(frozen=True)
class WithRows(_SameShape):
    """A table, some of whose rows are replaced."""

    indices: tuple[int, ...]
    rows: Weight

    def load(self) -> torch.Tensor:
        return self.source.load().index_copy(0, torch.tensor(self.indices), self.rows.load())


@dataclass(frozen=True)
class Interleaved:
    """The rows of two weights, alternating."""

    first: Weight
    second: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return (2 * self.first.shape[0], *self.first.shape[1:])

    def load(self) -> torch.Tensor:
        return torch.stack([self.first.load(), self.second.load()], dim=1).flatten(0, 1)


@dataclass(frozen=True)
class Stacked:
    parts: tuple[Weight, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    def load(self) -> torch.Tensor:
        whole = torch.empty(self.shape, dtype=torch.float32)
        sizes = [part.shape[0] for part in self.parts]
        for rows, part in zip(whole.split_with_sizes(sizes), self.parts, strict=True):
            rows.copy_(part.load())
        return whole


def side_by_side(matrices: Iterable[Weight]) -> Weight:
    return Transposed(Stacked(tuple(map(Transposed, matrices))))


@dataclass(frozen=True)
class Reshaped:
    source: Weight
    shape: tuple[int, ...]

    def load(self) -> torch.Tensor:
        return self.source.load().reshape(self.shape)


@dataclass(frozen=True)
class PaddedBlocks:
    """Along the axis, each block of `old` elements is filled up to `new` with zeros."""

    source: Weight
    axis: int
    old: int
    new: int

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = enumerate(self.source.shape)
        return tuple(size // self.old * self.new if axis == self.axis else size for axis, size in sizes)

    def load(self) -> torch.Tensor:
        blocks = torch.unflatten(self.source.load().movedim(self.axis, -1), -1, (-1, self.old))
        return torch.nn.functional.pad(blocks, (0, self.new - self.old)).flatten(-2).movedim(-1, self.axis)


@dataclass(frozen=True)
class Rounded(_SameShape):
    """The nearest values that a half-precision type holds."""

    dtype: torch.dtype
    name: str = field(compare=False)

    def load(self) -> torch.Tensor:
        values = self.source.load().to(self.dtype)
        if not _is_finite(values):
            raise CheckError(f"`{self.name}` holds a value beyond fp16's 65,504", "compile with --dtype bf16")
        return values.float()


def _is_finite(values: torch.Tensor) -> bool:
    # The extremes show any NaN or infinity without a temporary of the tensor's size.
    return all(extreme.isfinite() for extreme in values.aminmax())
