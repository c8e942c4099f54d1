"""Splits a batch into calls of the graph.

The graph drops padding from per-token work, but attention still pads each row to the longest in
its call. Rows of similar length therefore go together, wherever that saves more than a call costs.
"""

import numpy as np

# Measured on a CPU, in units of one token's pass through the projections: a further call costs
# about 16, for reading the weights again, and one query-key pair about 1 / (2 * width).
_CALL_COST = 16
_PAIRS_PER_WIDTH = 2
# Some kernels hold all scores at once. This limits the scores to 16 MiB a head, unless one row needs more.
_MAX_PAIRS = 2**22


def plan_calls(lengths: np.ndarray, max_batch: int, width: int) -> list[np.ndarray]:
    """Row indices for each call."""
    order = np.argsort(-lengths, kind="stable")
    pairs = np.maximum(lengths[order], 1) ** 2
    worthwhile = _CALL_COST * _PAIRS_PER_WIDTH * width
    calls = []
    start = 0
    while start < len(order):
        rows = pairs[start : start + min(max_batch, max(1, _MAX_PAIRS // pairs[start]))]
        wasted = np.cumsum(rows[0] - rows)
        # Cut once the padding so far costs as much as a call, provided the remaining rows save as much.
        cut = int(np.searchsorted(wasted, worthwhile))
        if cut < len(rows) and (rows[0] - rows[cut]) * (len(order) - start - cut) < worthwhile:
            cut = len(rows)
        calls.append(order[start : start + cut])
        start += cut
    return calls
