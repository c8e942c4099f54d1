"""Samples the noise again at the few tokens where one run of the reference cannot estimate it.

An ordinary token's noise is a length over many directions, so any run gives about the same. Where a model
amplifies rounding at a token, it does so in one direction: the noise is then one random number, the
engine's error another, and one time in six the second is over four times the first.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from blockc.check.budget import errors_by_row
from blockc.check.rows import Row
from blockc.check.truth import CHOSEN, Answers, Reference, Stage, Values, answer, updated
from blockc.engines import Tensors
from blockc.runtime.budget import MANTISSA_BITS, judge

Rerun = Callable[[int, str], Answers]
"""For a row's number and a precision: the answers for copies of that row, which each round differently."""

_RUNS, _MOST_TOKENS = 16, 4
# Times the median noise. Even for an output of one number, the largest of the runs is about 3 times that.
_AMPLIFIED = 8


def refine_noise(
    found: Values, answers: Answers, precision: str, rerun: Rerun, compared: Values | None = None
) -> None:
    """If a few tokens alone fail, and the reference amplifies rounding at each, they get its noisiest run.

    `answers` changes in place, so that later comparisons and the bundle's stored probes see the same noise.
    `compared` marks the tokens that count, where not all do.
    """
    rounded, runs_of = answers.rounded[precision], cache(lambda row: rerun(row, precision))
    for name in found.keys() & answers.outputs:
        errors, noise = (np.concatenate(errors_by_row(name, x[name], answers)) for x in (found, rounded))
        marks = (compared or {}).get(name, [np.ones(len(row), bool) for row in found[name]])
        places = [(row, token) for row, own in enumerate(marks) for token in np.flatnonzero(own)]
        errors, noise = errors[np.concatenate(marks)], noise[np.concatenate(marks)]
        noisiest = {}
        for at in _at_fault(errors, noise):
            row, token = places[at]
            runs = runs_of(row)
            samples = [each[token] for each in errors_by_row(name, runs.rounded[precision][name], runs)]
            run = int(np.argmax(samples))
            if not _AMPLIFIED * np.median(noise) < samples[run] < np.inf:
                break
            if samples[run] > noise[at]:
                noisiest[row, token] = (runs.rounded[precision][name][run] - runs.truth[name][run])[token]
        else:
            for (row, token), deviation in noisiest.items():
                rounded[name][row][token] = answers.truth[name][row][token] + deviation


def _at_fault(errors: np.ndarray, noise: np.ndarray) -> list[int]:
    """The fewest tokens without which the rest pass. None if all pass, or if it takes many."""
    order = np.argsort(-errors)
    for count in range(min(1 + _MOST_TOKENS, len(order)) if np.isfinite(errors).all() else 0):
        rest = order[count:]
        if judge(errors[rest], noise[rest], noise.max(), "").passed:
            return [int(at) for at in order[:count]]
    return []


def model_rerun(reference: Reference, rows: Sequence[Row], answers: Answers) -> Rerun:
    def rerun(row: int, precision: str) -> Answers:
        chosen = {CHOSEN + scope: [answers.truth[CHOSEN + scope][row]] * _RUNS for scope in answers.routers}
        return answer(reference, [rows[row]] * _RUNS, [precision], chosen=chosen, nudge=_nudge(precision))

    return rerun


def stage_rerun(stage: Stage, states: Sequence[Tensors]) -> Rerun:
    def rerun(row: int, precision: str) -> Answers:
        x, nudge = states[row][stage.stream], _nudge(precision)
        copies = updated([states[row]] * _RUNS, {stage.stream: [x + nudge(x) for _ in range(_RUNS)]})
        return stage.answer(copies, {precision: copies})

    return rerun


def _nudge(precision: str) -> Callable[[np.ndarray], np.ndarray]:
    """Steps in the precision's last digit. The truth takes them too, so they add nothing to the noise."""
    random, digit = np.random.default_rng(0), 2 ** (MANTISSA_BITS["fp32"] - MANTISSA_BITS[precision])

    def steps(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return np.zeros_like(x)
        return np.asarray(np.spacing(x.astype(np.float32)) * digit * random.integers(-1, 2, x.shape, np.int8))

    return steps
