"""This machine's limits, from loops of bare instructions."""

import operator
import time
from dataclasses import dataclass
from functools import reduce

import numpy as np

from blockc.backends.native import isa
from blockc.backends.native.codegen.instructions import dot_bf16, dot_bytes, prefetch
from blockc.backends.native.codegen.language import (
    F32,
    I32,
    Index,
    Mask,
    Value,
    Variable,
    fma,
    loop,
    sum_row,
    target,
)
from blockc.backends.native.kernels.base import Buffer, Kernel, Size, scratch
from blockc.backends.native.schedule import Schedule, ScheduleBuilder

_CHAINS = 12
"""Enough independent sums to hide an instruction's latency."""
_STEPS_PER_JOB = 2**16
_BYTES_PER_JOB = 2**20
# Larger than any cache that a few cores can use.
_STREAMED_BYTES = 2**29
_SECONDS = 0.3
_PRODUCTS_PER_LANE = {"fp32": 1, "bf16": 2, "int8": 4}


@dataclass(frozen=True)
class _Multiply(Kernel):
    kind: str
    count: Size

    def jobs(self) -> Value:
        return self.count.value

    def run(self, job: Value) -> None:
        unknown = scratch(target().lanes, I32)
        x = unknown.load() & 0x3F803F80
        totals = [
            Variable(x + chain if self.kind == "int8" else (x + chain).to(F32)) for chain in range(_CHAINS)
        ]
        for _ in loop(0, _STEPS_PER_JOB):
            for total in totals:
                if self.kind == "fp32":
                    total.value = fma(x.view(F32), x.view(F32), total.value)
                elif self.kind == "bf16":
                    total.value = dot_bf16(total.value, x, x)
                else:  # of its own total, or without VNNI the product would be computed only once
                    total.value = dot_bytes(total.value, x if target().has_vnni else total.value, x)
        unknown.store(0, reduce(operator.or_, (total.value.view(I32) for total in totals)) & x)


@dataclass(frozen=True)
class _Read(Kernel):
    memory: Buffer

    def jobs(self) -> int:
        return _STREAMED_BYTES // _BYTES_PER_JOB

    def run(self, job: Value) -> None:
        def read(column: Index, mask: Mask) -> Value:
            prefetch(self.memory.row(job) + column + 1024)
            return self.memory.row(job).load(column)

        scratch(target().lanes, F32).store(0, sum_row(self.memory.width, read))


def operations_per_second(kind: str, threads: int) -> float:
    builder = ScheduleBuilder(isa.this_cpu())
    kind = "fp32" if kind == "bf16" and not builder.isa.has_bf16 else kind
    jobs = 32 * threads
    builder.add(kind, _Multiply(kind, builder.size(jobs)))
    operations = 2 * jobs * _STEPS_PER_JOB * _CHAINS * builder.isa.lanes * _PRODUCTS_PER_LANE[kind]
    return operations / _best_seconds(builder, threads)


def bytes_per_second(threads: int) -> float:
    builder = ScheduleBuilder(isa.this_cpu())
    ones = np.broadcast_to(np.float32(1), (_STREAMED_BYTES // _BYTES_PER_JOB, _BYTES_PER_JOB // 4))
    builder.add("memory", _Read(builder.constant(ones, F32)))
    return _STREAMED_BYTES / _best_seconds(builder, threads)


def _best_seconds(builder: ScheduleBuilder, threads: int) -> float:
    schedule = Schedule(builder, threads, spin=True)
    workspace = schedule.new_workspace()
    times: list[float] = []
    while len(times) < 5 or sum(times) < _SECONDS:
        began = time.perf_counter()
        schedule.run(workspace, 0, 1)
        times.append(time.perf_counter() - began)
    return min(times)
