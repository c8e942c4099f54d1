"""Cuts a large batch into waves of whole rows, so that a wave's activations stay in the cores' caches."""

from collections.abc import Iterator

import numpy as np

from blockc.backends.runner import Tensors
from blockc.bundle.signature import BATCH, MEMORY, READ, READS, SEQUENCE, token_axis

TOKENS_PER_THREAD = 192

Wave = dict[str, slice]
"""Its part of each axis that is cut."""


def waves(inputs: Tensors, sizes: dict[str, int], threads: int) -> Iterator[Wave]:
    """They are about equally large. `READ` is in ascending order, so a wave's reads are neighbours too."""
    bounds = {
        token_axis(axis): np.append(inputs[f"{axis}.starts"], sizes[token_axis(axis)])
        for axis in (MEMORY, SEQUENCE)
        if f"{axis}.starts" in inputs
    }
    *_, tokens = bounds.values()
    if READ in inputs:
        bounds[READS] = inputs[READ].searchsorted(tokens)
    first = 0
    while first < sizes[BATCH]:
        left = int(tokens[-1] - tokens[first])
        share = left / -(-left // (threads * TOKENS_PER_THREAD))
        stop = first + 1 + int(np.abs(tokens[first + 1 :] - tokens[first] - share).argmin())
        yield {BATCH: slice(first, stop)} | {
            axis: slice(int(x[first]), int(x[stop])) for axis, x in bounds.items()
        }
        first = stop
