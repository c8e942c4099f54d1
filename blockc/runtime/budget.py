"""The computed tolerance: an error may be a fixed multiple of the reference's own rounding noise."""

import math

import numpy as np

from blockc.bundle.manifest import Bound, Measure

_FLOATS = {"fp32": 23, "tf32": 10, "fp16": 10, "bf16": 7}
_ACTIVATIONS = {"int8": 6, "fp8": 3}
MANTISSA_BITS = (
    _FLOATS | _ACTIVATIONS | {f"{x}+{narrow}": bits for x in _FLOATS for narrow, bits in _ACTIVATIONS.items()}
)
"""By precision: a float type, a type that products round their inputs to in an fp32 engine, or both."""
MULTIPLE = 4.0
FLOOR = 4 * 2.0**-23
WIDEST_OUTPUT = 2048


def float_type(precision: str) -> str:
    """The type of all that a precision does not round to 8 bits."""
    return "fp32" if precision in _ACTIVATIONS else precision.partition("+")[0]


def rounds_activations(precision: str) -> bool:
    return precision not in _FLOATS


def folded(tokens: np.ndarray, width: int = WIDEST_OUTPUT) -> np.ndarray:
    """Project long vectors down to `width` columns, by summing with fixed pseudo-random signs.

    Like a count sketch, this roughly keeps norms and distances. Unlike a sample, it misses no column.
    """
    if tokens.shape[1] <= width:
        return tokens
    hashed = np.arange(tokens.shape[1], dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    signs = 1.0 - 2.0 * (np.bitwise_count(hashed >> np.uint64(32)) & 1)
    total = np.zeros((len(tokens), width))
    with np.errstate(all="ignore"):
        for start in range(0, len(signs), width):
            part = tokens[:, start : start + width] * signs[start : start + width]
            total[:, : part.shape[1]] += part
    return total


def token_errors(actual: np.ndarray, reference: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The L2 error of each token relative to its size; infinite where a value is not finite."""
    actual = folded(actual, reference.shape[1])
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(actual - reference.astype(np.float64, copy=False), axis=1) / sizes
    return np.where(np.isfinite(errors), errors, np.inf)


def judge(errors: np.ndarray, noise: np.ndarray, worst_noise: float, worst_probe: str) -> Measure:
    overall = _bound(np.sqrt(np.mean(errors**2)), np.sqrt(np.mean(noise**2)))
    return Measure(overall=overall, worst_token=_bound(errors.max(), worst_noise), worst_probe=worst_probe)


def allowance(noise: float) -> float:
    return MULTIPLE * noise + FLOOR


def _bound(error: float, noise: float) -> Bound:
    # If the reference itself overflows, the noise is not finite, so no error is allowed.
    return Bound(error=error, noise=noise, budget=allowance(noise) if math.isfinite(noise) else 0)
