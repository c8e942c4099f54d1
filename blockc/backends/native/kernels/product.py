"""Matrix products, with all the elementwise work that follows them."""

from dataclasses import dataclass
from functools import partial

from blockc.backends.native.codegen.language import (
    F32,
    Pointer,
    Value,
    call_at,
    ceil_div,
    lanes_below,
    loop,
    target,
    where,
)
from blockc.backends.native.kernels.base import Buffer, Kernel, Size, scratch
from blockc.backends.native.kernels.expressions import Expression

_MAX_ROWS = 192
_MIN_ROWS_PER_THREAD = 96


@dataclass(frozen=True)
class Product(Kernel):
    """A job is one panel of columns for one chunk of rows. Its sums are finished while they are in cache."""

    expression: Expression
    result: Buffer
    rows: Size
    threads: Size

    def _chunks(self) -> Value:
        """If each thread can have rows of its own, they stay in its cache from one kernel to the next."""
        rows = self.rows.value
        sharing = where(rows >= self.threads.value * _MIN_ROWS_PER_THREAD, self.threads.value, 1)
        return ceil_div(rows, sharing * _MAX_ROWS) * sharing

    def _panels(self) -> int:
        return -(-self.result.width // target().panel)

    def jobs(self) -> Value:
        return self._chunks() * self._panels()

    def run(self, job: Value) -> None:
        isa = target()
        chunk, panel = job // self._panels(), job % self._panels()
        first, stop = (self.rows.value * at // self._chunks() for at in (chunk, chunk + 1))
        left = panel * isa.panel
        sums = {each: scratch(_MAX_ROWS * isa.panel, F32) for each in self.expression.products()}
        for each, place in sums.items():
            stride = each.x.stride * each.x.type.size
            call_at(
                each.routine.value,
                each.x.row(first),
                stride,
                stop - first,
                each.panels.row(panel),
                each.depth,
                place,
            )
        for row in loop(first, stop):
            start = (row - first) * isa.panel - left
            read = self.expression.at_row(
                row, {each: partial(Pointer.load, x + start) for each, x in sums.items()}
            )
            for offset in range(0, isa.panel, isa.lanes):
                column = left + offset
                mask = lanes_below(self.result.width - column) if self.result.width % isa.panel else None
                self.result.row(row).store(column, read(column, mask), mask)
