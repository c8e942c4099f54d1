"""Measures values against the reference's answers, and says when a budget is too loose to trust."""

from collections.abc import Sequence

import numpy as np

from blockc.bundle.manifest import Measure
from blockc.runtime.budget import MANTISSA_BITS, judge, token_errors
from blockc.verify.reference_runner import Answers, Values
from blockc.verify.rows import Row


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
    """Each found value's error against the reference, with the budget that the reference's noise allows."""
    measures = {}
    for name in found:
        by_row = judged_errors(name, found[name], answers, precision)
        noise = np.concatenate(errors_by_row(name, answers.rounded[precision][name], answers))
        worst = rows[int(np.argmax([row.max(initial=0) for row in by_row]))].probe
        measures[name] = judge(np.concatenate(by_row), noise, noise.max(), worst)
    return measures


def judged_errors(name: str, found: list[np.ndarray], answers: Answers, precision: str) -> list[np.ndarray]:
    return list(map(np.divide, errors_by_row(name, found, answers), answers.amplification[precision][name]))


def errors_by_row(name: str, found: list[np.ndarray], answers: Answers) -> list[np.ndarray]:
    truth = answers.truth[name]
    return [token_errors(*row) for row in zip(found, truth, token_sizes(name, truth), strict=True)]


def token_sizes(name: str, rows: list[np.ndarray]) -> list[np.ndarray]:
    """A token that happens to lie near zero is measured against its row's typical size.

    Logits take the typical size of all rows, because a row may hold a single number.
    """
    with np.errstate(all="ignore"):
        sizes = [np.linalg.norm(row, axis=1) for row in rows]
        if name == "logits" and sizes:
            typical = _typical(np.concatenate(sizes))
            return [np.maximum(own, typical) for own in sizes]
        return [np.maximum(own, _typical(own)) for own in sizes]


def _typical(sizes: np.ndarray) -> float:
    return np.sqrt(np.sum(sizes**2) / (len(sizes) or 1)) or 1.0
