"""Judges a mixture's choices. Rounding decides a near-tie, so the reference follows the engine's choice,
and the choice must be the best in the truth to within the router's own noise.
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
    """Each router's columns of an engine's output."""
    chosen = Values()
    for router in routers:
        own = router.columns
        ids = np.sort(np.concatenate([row[:, own] for row in expert_ids]))
        if not (np.isin(ids, range(router.experts)).all() and np.diff(ids).all()):
            raise CheckError(
                f"`{router.scope}` picks an expert twice, or one that it lacks",
                "this is a fault in blockc or the runtime",
            )
        chosen[CHOSEN + router.scope] = [row[:, own].astype(np.int64) for row in expert_ids]
    return chosen


def measure_routing(answers: Answers, rows: Sequence[Row], precision: str) -> dict[str, Measure]:
    """The router that uses most of its budget. An error is how far a choice scores below one left out."""
    measures = []
    for scope in answers.routers:
        by_row = [(-leads).max(axis=1, initial=0) for leads in _leads(answers, scope)]
        noise = _noise(answers, scope, precision)
        worst = rows[int(np.argmax([row.max() for row in by_row]))].probe
        measures.append(judge(np.concatenate(by_row), noise, noise.max(), worst))
    measures.sort(
        key=lambda each: (
            not each.passed,
            each.worst_token.error / (each.worst_token.budget or 1),
            each.overall.budget,
        )
    )
    return {EXPERT_IDS: measures[-1]} if measures else {}


def near_ties(answers: Answers, precision: str) -> list[np.ndarray]:
    """For each row, shaped like `expert_ids`: whether rounding could replace that choice."""
    by_router = [
        [leads <= budget for leads in _leads(answers, scope)]
        for scope in answers.routers
        for budget in [allowance(_noise(answers, scope, precision).max())]
    ]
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


def _leads(answers: Answers, scope: str) -> list[np.ndarray]:
    """How far each choice scores above the best expert that was left out, relative to the scores' size."""
    scores, leads = answers.truth[SCORES + scope], []
    for row, chosen, sizes in zip(
        scores, answers.truth[CHOSEN + scope], token_sizes(scope, scores), strict=True
    ):
        others = row.copy()
        np.put_along_axis(others, chosen, -np.inf, axis=1)
        leads.append(
            (np.take_along_axis(row, chosen, axis=1) - others.max(axis=1, keepdims=True)) / sizes[:, None]
        )
    return leads


def _noise(answers: Answers, scope: str, precision: str) -> np.ndarray:
    return np.concatenate(errors_by_row(SCORES + scope, answers.rounded[precision][SCORES + scope], answers))
