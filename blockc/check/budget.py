"""Measures values against the reference's answers, and says when a budget is too loose to trust."""

from collections.abc import Sequence

import numpy as np

from blockc.check.probes import Row
from blockc.check.truth import Answers, Values
from blockc.runtime.budget import MANTISSA_BITS, judge, token_errors
from blockc.runtime.manifest import Measure


def loosest(precision: str) -> float:
    """A budget above this has lost half its digits, and would let real faults through."""
    return float(2 ** (-MANTISSA_BITS[precision] / 2))


def conclusive(result: Measure, precision: str = "fp32") -> bool:
    return result.overall.budget <= loosest(precision)


def tight(result: Measure, precision: str) -> bool:
    """Whether a whole model's budget is too small to hide a slight fault in one late sublayer."""
    return result.overall.budget <= min(2 ** (7 - MANTISSA_BITS[precision]), loosest(precision))


def measure(
    found: Values, answers: Answers, rows: Sequence[Row], precision: str = "fp32"
) -> dict[str, Measure]:
    """Judge each of the values found."""
    measures = {}
    for name in found:
        by_row = errors_by_row(found[name], answers.truth[name])
        noise = np.concatenate(errors_by_row(answers.rounded[precision][name], answers.truth[name]))
        worst = rows[int(np.argmax([row.max() for row in by_row]))].probe
        measures[name] = judge(np.concatenate(by_row), noise, noise.max(), worst)
    return measures


def errors_by_row(found: list[np.ndarray], truth: list[np.ndarray]) -> list[np.ndarray]:
    return [token_errors(row, exact, token_sizes(exact)) for row, exact in zip(found, truth, strict=True)]


def token_sizes(row: np.ndarray) -> np.ndarray:
    """A token that happens to lie near zero is measured against its row's typical size."""
    with np.errstate(all="ignore"):
        sizes = np.linalg.norm(row, axis=1)
        return np.asarray(np.maximum(sizes, np.sqrt(np.mean(sizes**2)) or 1.0))
