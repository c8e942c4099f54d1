"""The computed tolerance: an error may be a fixed multiple of the reference's own rounding noise."""

import math
from collections.abc import Sequence

import numpy as np

from blockc.check.probes import Row
from blockc.check.truth import Answers, Values
from blockc.runtime.manifest import Bound, Measure

MULTIPLE = 4.0
_EPSILON = float(np.finfo(np.float32).eps)
FLOOR = 4 * _EPSILON
TIGHT = 128 * _EPSILON
"""Above this, the budget of a whole model could hide a small fault in one late sublayer."""
LOOSEST = math.sqrt(_EPSILON)
"""A budget above this has lost half its digits, and would let real faults through."""


def measure(found: Values, answers: Answers, rows: Sequence[Row]) -> dict[str, Measure]:
    """Judge each of the values found."""
    return {name: _measure(found[name], answers.truth[name], answers.rounded[name], rows) for name in found}


def conclusive(result: Measure) -> bool:
    return result.overall.budget <= LOOSEST


def _measure(
    found: list[np.ndarray], truth: list[np.ndarray], rounded: list[np.ndarray], rows: Sequence[Row]
) -> Measure:
    by_row = [_token_errors(*pair) for pair in zip(found, truth, strict=True)]
    errors = np.concatenate(by_row)
    noise = np.concatenate([_token_errors(*pair) for pair in zip(rounded, truth, strict=True)])
    return Measure(
        overall=_bound(np.sqrt(np.mean(errors**2)), np.sqrt(np.mean(noise**2))),
        worst_token=_bound(errors.max(), noise.max()),
        worst_probe=rows[int(np.argmax([row.max() for row in by_row]))].probe,
    )


def _bound(error: float, noise: float) -> Bound:
    # Where the reference itself overflows there is no noise to go by, and nothing may pass on it.
    return Bound(error=error, noise=noise, budget=MULTIPLE * noise + FLOOR if math.isfinite(noise) else 0)


def _token_errors(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Relative L2 error of each token; infinite where a value is not finite."""
    with np.errstate(all="ignore"):
        sizes = np.linalg.norm(truth, axis=1)
        # A token that happens to lie near zero is measured against its row's typical size.
        sizes = np.maximum(sizes, np.sqrt(np.mean(sizes**2)) or 1.0)
        errors = np.linalg.norm(found - truth, axis=1) / sizes
    return np.where(np.isfinite(errors), errors, np.inf)
