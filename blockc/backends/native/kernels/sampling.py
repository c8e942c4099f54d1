"""Chooses each row's next token as `Draw.choose` does on the host, in float64 too, and with no sort."""

import math
from dataclasses import dataclass

from blockc.backends.native.codegen.language import (
    F64,
    I32,
    I64,
    Index,
    Mask,
    Pointer,
    Value,
    Variable,
    across_lanes,
    as_long_as,
    either,
    lane_numbers,
    loop,
    maximum,
    minimum,
    reduce_row,
    return_if,
    scalar,
    splat,
    sqrt,
    target,
    vectors,
    when,
    where,
)
from blockc.backends.native.codegen.mathematics import LOG2_E, exp2_in_float64
from blockc.backends.native.kernels.base import Buffer, Kernel, Size, round_up, scratch

_LIGHTEST = 2.0**-1010
"""Below any weight but 0."""


def _float64(x: float) -> Value:
    return Value(F64.llvm(x))


@dataclass(frozen=True)
class Sample(Kernel):
    logits: Buffer
    draws: Buffer
    rows: Size
    chosen: Buffer

    @property
    def _padded(self) -> int:
        return round_up(self.logits.width, target().lanes)

    def jobs(self) -> Value:
        return self.rows.value

    def run(self, job: Value) -> None:
        logits, vocab = self.logits.row(job), self.logits.width
        temperature, top_k, top_p, uniform = (self.draws.row(job)[at] for at in range(4))

        def nan_as_infinity(column: Index, mask: Mask) -> Value:
            return minimum(math.inf, logits.load(column, mask))

        highest = reduce_row(vocab, scalar(-math.inf), maximum, nan_as_infinity)
        self.chosen[job] = -1
        return_if(~(abs(highest.first_lane()) < math.inf))
        for is_greedy in either(temperature.equals(0.0)):
            if is_greedy:
                self.chosen[job] = self._first_with(logits, highest)
                continue
            weights = scratch(self._padded, F64)
            factor = minimum(LOG2_E / temperature, 1e300)
            for column, mask in vectors(vocab):
                exponent = (logits.load(column, mask).to(F64) - highest.to(F64)) * factor
                weights.store(column, where(mask, exp2_in_float64(exponent), 0.0))
            lightest = Variable(_float64(_LIGHTEST))
            with when((top_k > 0.0) & (top_k < float(vocab))):
                lightest.value = self._threshold(weights, lightest.value, top_k, by_count=True)
            with when(top_p < 1.0):
                needed = top_p * self._total(weights, lightest.value)
                lightest.value = self._threshold(weights, lightest.value, needed, by_count=False)
            target_sum = uniform * self._total(weights, lightest.value)
            self.chosen[job] = self._first_past(weights, lightest.value, target_sum)

    def _first_with(self, logits: Pointer, highest: Value) -> Value:
        vocab = self.logits.width

        def own_id(column: Index, mask: Mask) -> Value:
            return where(logits.load(column, mask).equals(highest), lane_numbers(column), vocab)

        return reduce_row(vocab, scalar(vocab).to(I32), minimum, own_id).first_lane().to(I64)

    def _total(self, weights: Pointer, lightest: Value) -> Value:
        def kept(column: Index, _: Mask) -> Value:
            return _at_least(weights.load(column), lightest)

        return reduce_row(self._padded, _float64(0), Value.__add__, kept).first_lane()

    def _threshold(self, weights: Pointer, lightest: Value, needed: Value, by_count: bool) -> Value:
        """The highest weight such that the tokens at least that heavy reach the `needed` count, or sum.

        A bisection on a logarithmic scale. Its bounds move to weights that occur, so it ends in few passes.
        """
        low, high = Variable(lightest), Variable(_float64(1))
        with as_long_as(lambda: low.value < high.value):
            middle = sqrt(low.value) * sqrt(high.value)
            pivot = where((middle > low.value) & (middle <= high.value), middle, high.value)
            reached, above, below = (Variable(splat(x)) for x in (_float64(0), high.value, low.value))
            for column in loop(0, self._padded, target().lanes):
                x = weights.load(column)
                is_above = x >= pivot
                reached.value = where(is_above, reached.value + (1.0 if by_count else x), reached.value)
                above.value = where(is_above, minimum(above.value, x), above.value)
                below.value = where(is_above, below.value, maximum(below.value, x))
            is_enough = across_lanes(Value.__add__, reached.value).first_lane() >= needed
            low.value = where(is_enough, across_lanes(minimum, above.value).first_lane(), low.value)
            high.value = where(is_enough, high.value, across_lanes(maximum, below.value).first_lane())
        return low.value

    def _first_past(self, weights: Pointer, lightest: Value, target_sum: Value) -> Value:
        """The last kept token before which the sum is at most the target. Its vector is found first."""
        lanes = target().lanes
        found, before = Variable(0), Variable(_float64(0))
        for step, count in ((lanes, self._padded), (1, lanes)):
            total = Variable(before.value)
            for column in loop(found.value, found.value + count, step):
                kept = _at_least(weights.load(column, lanes=step), lightest)
                weight = across_lanes(Value.__add__, kept).first_lane()
                is_reached = (weight > 0.0) & (total.value <= target_sum)
                found.value = where(is_reached, column, found.value)
                before.value = where(is_reached, total.value, before.value)
                total.value += weight
        return found.value


def _at_least(weights: Value, lightest: Value) -> Value:
    return where(weights >= lightest, weights, 0.0)
