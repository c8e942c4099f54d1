"""The computed tolerance: an error may be a fixed multiple of the reference's own rounding noise."""

import math

import numpy as np

from blockc.runtime.manifest import Bound, Measure

MANTISSA_BITS = {"fp32": 23, "tf32": 10, "fp16": 10, "bf16": 7}
MULTIPLE = 4.0
FLOOR = 4 * 2.0**-23


def token_errors(found: np.ndarray, truth: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The L2 error of each token relative to its size; infinite where a value is not finite."""
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(found - truth.astype(np.float64, copy=False), axis=1) / sizes
    return np.where(np.isfinite(errors), errors, np.inf)


def judge(errors: np.ndarray, noise: np.ndarray, worst_noise: float, worst_probe: str) -> Measure:
    overall = _bound(np.sqrt(np.mean(errors**2)), np.sqrt(np.mean(noise**2)))
    return Measure(overall=overall, worst_token=_bound(errors.max(), worst_noise), worst_probe=worst_probe)


def _bound(error: float, noise: float) -> Bound:
    # Where the reference itself overflows there is no noise to go by, and nothing may pass on it.
    return Bound(error=error, noise=noise, budget=MULTIPLE * noise + FLOOR if math.isfinite(noise) else 0)
