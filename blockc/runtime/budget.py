"""The computed tolerance: an error may be a fixed multiple of the reference's own rounding noise."""

import math

import numpy as np

from blockc.bundle.manifest import Bound, Measure

MANTISSA_BITS = {"fp32": 23, "tf32": 10, "fp16": 10, "bf16": 7, "int8": 6}
MULTIPLE = 4.0
FLOOR = 4 * 2.0**-23
WIDEST_OUTPUT = 2048


def folded(tokens: np.ndarray, width: int = WIDEST_OUTPUT) -> np.ndarray:
    """Wide vectors summed down to this width with fixed, scattered signs.

    That keeps lengths and distances about the same, and unlike a sample it misses no column.
    """
    if tokens.shape[1] <= width:
        return tokens
    mixed = np.arange(tokens.shape[1], dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    signs = 1.0 - 2.0 * (np.bitwise_count(mixed >> np.uint64(32)) & 1)
    total = np.zeros((len(tokens), width))
    with np.errstate(all="ignore"):
        for start in range(0, len(signs), width):
            part = tokens[:, start : start + width] * signs[start : start + width]
            total[:, : part.shape[1]] += part
    return total


def token_errors(found: np.ndarray, truth: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The L2 error of each token relative to its size; infinite where a value is not finite."""
    found = folded(found, truth.shape[1])
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(found - truth.astype(np.float64, copy=False), axis=1) / sizes
    return np.where(np.isfinite(errors), errors, np.inf)


def judge(errors: np.ndarray, noise: np.ndarray, worst_noise: float, worst_probe: str) -> Measure:
    overall = _bound(np.sqrt(np.mean(errors**2)), np.sqrt(np.mean(noise**2)))
    return Measure(overall=overall, worst_token=_bound(errors.max(), worst_noise), worst_probe=worst_probe)


def allowance(noise: float) -> float:
    return MULTIPLE * noise + FLOOR


def _bound(error: float, noise: float) -> Bound:
    # Where the reference itself overflows there is no noise to go by, and nothing may pass on it.
    return Bound(error=error, noise=noise, budget=allowance(noise) if math.isfinite(noise) else 0)
