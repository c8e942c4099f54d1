"""What every kernel shares: its operands, its division into jobs, and its way to machine code.

A call has a frame: an array of addresses and sizes. Each operand names a slot of it. All else that a kernel's
fields hold is compiled in, so the layers of a model share their code, and differ only in their slots.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from blockc.backends.native.codegen.instructions import CACHE_LINE
from blockc.backends.native.codegen.jit import compiled
from blockc.backends.native.codegen.language import (
    I8,
    I64,
    Index,
    Operand,
    Pointer,
    Type,
    Value,
    return_if,
    when,
)
from blockc.backends.native.isa import InstructionSet

FAULT = 0
"""The slot that a kernel sets if an index or a length is out of range."""
COUNT_JOBS, MEASURE_SCRATCH = -1, -2
"""In place of a job's number, these ask a kernel for its number of jobs, or the bytes that one needs."""


@dataclass(frozen=True)
class Size:
    """A number that is known only at run time, such as the tokens of a call."""

    slot: int

    @property
    def value(self) -> Value:
        return _invocation.get().operands[self.slot]

    def set(self, x: Value) -> None:
        """For later kernels to read."""
        _invocation.get().places[self.slot][0] = x


@dataclass(frozen=True)
class Buffer:
    """A matrix, with a row for each token or the like."""

    slot: int
    type: Type
    width: int
    stride: int
    offset: int = 0

    def row(self, index: Index = 0) -> Pointer:
        start = Pointer.at(_invocation.get().operands[self.slot], self.type)
        return start + (index * self.stride + self.offset)

    def columns(self, start: int, width: int) -> "Buffer":
        return replace(self, width=width, offset=self.offset + start)

    def __getitem__(self, index: Index) -> Value:
        """The first element of a row."""
        return self.row(index)[0]

    def __setitem__(self, index: Index, x: Operand) -> None:
        self.row(index)[0] = x


class Kernel(ABC):
    """Its jobs run in any order, on any threads. No result may depend on how the work is divided."""

    @abstractmethod
    def jobs(self) -> Index: ...

    @abstractmethod
    def run(self, job: Value) -> None: ...


@dataclass
class _Invocation:
    frame: Pointer
    scratch: Pointer
    places: dict[int, Pointer]
    operands: dict[int, Value] = field(default_factory=dict)
    scratch_bytes: int = 0


_invocation: ContextVar[_Invocation] = ContextVar("invocation")


def scratch(count: int, kind: Type) -> Pointer:
    """Memory of the thread's own, for the length of a job. It holds anything at first."""
    invocation = _invocation.get()
    start = invocation.scratch + invocation.scratch_bytes
    invocation.scratch_bytes += round_up(count * kind.size, CACHE_LINE)
    return start.view(kind)


def require(condition: Value) -> None:
    """Otherwise the job ends, no later kernel runs, and the call raises an error."""
    with when(~condition):
        _invocation.get().frame[FAULT] = 1
    return_if(~condition)


def checked(index: Value, count: Index) -> Value:
    require((index >= 0) & (index < count))
    return index


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def compile_kernel(kernel: Kernel, isa: InstructionSet) -> tuple[int, list[int]]:
    """The address of `function(frame, slots, job, scratch)`, and this kernel's list of slots."""
    slots: dict[int, int] = {}

    def emit(frame: Value, slot_list: Value, job: Value, scratch: Value) -> None:
        values, numbers = Pointer.at(frame, I64), Pointer.at(slot_list, I64)
        places = {slot: values + numbers[position] for slot, position in slots.items()}
        invocation = _Invocation(values, Pointer.at(scratch, I8), places)
        token = _invocation.set(invocation)
        with when(job > MEASURE_SCRATCH):
            invocation.operands = {slot: place[0] for slot, place in places.items()}
            return_if(job.equals(COUNT_JOBS), kernel.jobs())
            kernel.run(job)
        return_if(job.equals(MEASURE_SCRATCH), invocation.scratch_bytes)
        _invocation.reset(token)

    return compiled(_key(kernel, slots), isa, 4, emit), list(slots)


def _key(value: Any, slots: dict[int, int]) -> Hashable:
    """All that the code depends on. Slots are numbered in the order of their first use."""
    if isinstance(value, Size):
        return slots.setdefault(value.slot, len(slots))
    if isinstance(value, Buffer):
        return (
            slots.setdefault(value.slot, len(slots)),
            value.type.name,
            value.width,
            value.stride,
            value.offset,
        )
    if isinstance(value, tuple):
        return tuple(_key(item, slots) for item in value)
    if is_dataclass(value) and not isinstance(value, Type):
        return type(value).__name__, *(_key(item, slots) for item in vars(value).values())
    return repr(value)
