"""Sizes are rounded up to a few, so that shapes recur and a CUDA graph can replay them."""

from typing import NamedTuple

from blockc.devices import CUDA

SMALLEST = 16
SHORTEST = 2
"""A packed graph's rows have room for this many, whatever the limit. PyTorch treats a size of 1 apart."""


class Buckets(NamedTuple):
    """How many there are from one power of two to the next."""

    for_tokens: int
    for_rows_and_lengths: int

    def tokens(self, count: int) -> int:
        return _rounded_up(max(count, SMALLEST), self.for_tokens)

    def rows(self, count: int) -> int:
        return _rounded_up(count, self.for_rows_and_lengths)

    def length(self, count: int) -> int:
        return -(-self.rows(count) // SMALLEST) * SMALLEST


COARSE = Buckets(4, 2)
"""For a GPU, where a launch costs more than spare tokens, and flash attention skips spare rows."""
FINE = Buckets(16, 16)


def buckets_for(device: str) -> Buckets:
    return COARSE if device == CUDA else FINE


def _rounded_up(count: int, per_doubling: int) -> int:
    step = max(1, (1 << (count - 1).bit_length()) // (2 * per_doubling))
    return -(-count // step) * step
