"""Checks an MoE router's choices. Rounding decides a near-tie, so the reference follows the engine's choice,
and that choice must be the best in float64 to within the router's own noise.
"""

from collections.abc import Sequence

import numpy as np

from blockc.bundle.manifest import Measure, Router
from blockc.bundle.signature import EXPERT_IDS
from blockc.errors import CheckError
from blockc.runtime.budget import allowance, judge
from blockc.verify.reference_runner import CHOSEN, SCORES, Answers, Values
from blockc.verify.rows import Row
from blockc.verify.tolerance import errors_by_row, token_sizes


def choices(expert_ids: Sequence[np.ndarray], routers: Sequence[Router]) -> Values:
    """Splits an engine's `expert_ids` output by router."""
    chosen = Values()
    for router in routers:
        rows = [row[:, router.columns] for row in expert_ids]
        ids = np.sort(np.concatenate(rows))
        if not (np.isin(ids, range(router.experts)).all() and np.diff(ids).all()):
            raise CheckError(
                f"`{router.scope}` picks an expert twice, or one that it lacks",
                "this is a fault in blockc or the runtime",
            )
        chosen[CHOSEN + router.scope] = [row.astype(np.int64) for row in rows]
    return chosen


def measure_routing(answers: Answers, rows: Sequence[Row], precision: str) -> dict[str, Measure]:
    """The worst router's measure. An error is how far a chosen expert scores below an unchosen expert."""
    measures = []
    for scope in answers.routers:
        by_row = [(-margins).max(axis=1, initial=0) for margins in _margins(answers, scope)]
        noise = _noise(answers, scope, precision)
        worst = rows[int(np.argmax([row.max() for row in by_row]))].probe
        measures.append(judge(np.concatenate(by_row), noise, noise.max(), worst))
    return {EXPERT_IDS: sorted(measures, key=_severity)[-1]} if measures else {}


def _severity(each: Measure) -> tuple[bool, float, float]:
    return not each.passed, each.worst_token.error / (each.worst_token.budget or 1), each.overall.budget


def near_ties(answers: Answers, precision: str) -> list[np.ndarray]:
    """For each row, shaped like `expert_ids`: whether rounding could replace that choice."""
    by_router = []
    for scope in answers.routers:
        budget = allowance(_noise(answers, scope, precision).max())
        by_router.append([margins <= budget for margins in _margins(answers, scope)])
    return [np.hstack(parts) for parts in zip(*by_router, strict=True)]


def unaffected_by_ties(answers: Answers, precision: str, is_causal: bool) -> list[np.ndarray]:
    """For each row, the tokens whose results are the same whichever side of a near-tie an engine takes."""
    tied = (np.asarray(close.any(axis=1)) for close in near_ties(answers, precision))
    return [~(np.logical_or.accumulate(row) if is_causal else np.full(len(row), row.any())) for row in tied]


def unreached_experts(answers: Answers) -> tuple[str, ...]:
    return tuple(
        f"{scope}.experts.{expert}"
        for scope in answers.routers
        for expert in np.setdiff1d(
            range(answers.truth[SCORES + scope][0].shape[1]), np.concatenate(answers.truth[CHOSEN + scope])
        )
    )


def _margins(answers: Answers, scope: str) -> list[np.ndarray]:
    """How far each choice scores above the best expert that was left out, relative to the scores' size."""
    scores, expert_ids = answers.truth[SCORES + scope], answers.truth[CHOSEN + scope]
    margins = []
    for row, chosen, sizes in zip(scores, expert_ids, token_sizes(scope, scores), strict=True):
        others = row.copy()
        np.put_along_axis(others, chosen, -np.inf, axis=1)
        runner_up = others.max(axis=1, keepdims=True)
        margins.append((np.take_along_axis(row, chosen, axis=1) - runner_up) / sizes[:, None])
    return margins


def _noise(answers: Answers, scope: str, precision: str) -> np.ndarray:
    return np.concatenate(errors_by_row(SCORES + scope, answers.rounded[precision][SCORES + scope], answers))
