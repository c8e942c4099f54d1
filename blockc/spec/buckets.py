"""Which row of a table of relative positions each distance reads.

Logarithms are rounded to float32 at each step, as in the code that the published models were trained with.
Exact arithmetic would put some distances that lie on a boundary into the other bucket.
"""

import math

import numpy as np

from blockc.spec.model import Disentangled, RelativeBias


def _log(x: np.ndarray) -> np.ndarray:
    return np.log(x.astype(np.float64)).astype(np.float32)


def bias_buckets(bias: RelativeBias, causal: bool, behind: np.ndarray) -> np.ndarray:
    """`behind` is how far each key lies before its query."""
    count = bias.buckets if causal else bias.buckets // 2
    exact = count // 2
    distance = np.maximum(behind, 0) if causal else np.abs(behind)
    ratio = np.maximum(distance, exact).astype(np.float32) / exact
    far = exact + (_log(ratio) / math.log(bias.distance / exact) * (count - exact)).astype(np.int64)
    buckets = np.where(distance < exact, distance, np.minimum(far, count - 1))
    return np.asarray(buckets if causal else buckets + count * (behind < 0))


def disentangled_rows(table: Disentangled, behind: np.ndarray) -> np.ndarray:
    if table.buckets:
        exact = table.buckets // 2
        ratio = np.maximum(np.abs(behind), exact).astype(np.float32) / exact
        farthest = _log(np.array((table.distance - 1) / exact, np.float32))
        far = exact + np.ceil(_log(ratio) / farthest * (exact - 1)).astype(np.int64)
        behind = np.where(np.abs(behind) <= exact, behind, far * np.sign(behind))
    return np.asarray(np.clip(behind + table.rows // 2, 0, table.rows - 1))
