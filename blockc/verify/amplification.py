"""Samples the noise again at the few tokens where one run of the reference cannot estimate it.

An ordinary token's noise is a length over many directions, so any run gives about the same. Where a model
amplifies rounding at a token, it does so in one direction: the noise is then one random number, the
engine's error another, and one time in six the second is over four times the first.
SmolLM2-135M in int4 has such tokens, and without the reruns a right engine of it fails on some CPUs.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from blockc.backends.runner import Tensors
from blockc.progress import Progress, silent
from blockc.runtime.budget import MANTISSA_BITS, judge
from blockc.verify.reference_runner import CHOSEN, Answers, Reference, Stage, Values, answer, updated
from blockc.verify.rows import Row
from blockc.verify.tolerance import errors_by_row, judged_errors, token_sizes

Rerun = Callable[[int, str], Iterator[Answers]]
"""For a row's number and a precision: the answers for copies of that row, which each round differently."""

_RUNS, _MAX_TOKENS, _TOKENS_AT_ONCE = 16, 4, 2048
# A token amplifies rounding if its noise is this many times the median.
# Even for an output of one number, the largest of the runs is about 3 times that.
_AMPLIFIED = 8


def note_amplification(
    found: Values, answers: Answers, precision: str, rerun: Rerun, compared: Values | None = None
) -> None:
    """If a few tokens alone fail, finds how far their noise exceeds the worst that the budget goes by.

    The factor is written into `answers`, so that later comparisons and the bundle's stored probes see it.
    `compared` marks the tokens that count, where not all do.
    """
    noise = {}
    suspects: list[tuple[str, int, int]] = []
    for name in filter(found.__contains__, answers.outputs):
        marks = (compared or {}).get(name, [np.ones(len(row), bool) for row in found[name]])
        places = [(name, row, int(token)) for row, own in enumerate(marks) for token in np.flatnonzero(own)]
        counted = np.concatenate(marks)
        errors = np.concatenate(judged_errors(name, found[name], answers, precision))[counted]
        noise[name] = np.concatenate(errors_by_row(name, answers.rounded[precision][name], answers))[counted]
        suspects += [places[at] for at in _at_fault(errors, noise[name])]
    largest = dict.fromkeys(suspects, 0.0)
    for number in dict.fromkeys(row for _, row, _ in suspects):
        for runs in rerun(number, precision):
            for name, row, token in (each for each in suspects if each[1] == number):
                for rounded, truth in zip(runs.rounded[precision][name], runs.truth[name], strict=True):
                    distance = float(np.linalg.norm(rounded[token] - truth[token]))
                    largest[name, row, token] = max(largest[name, row, token], distance)
    for (name, row, token), distance in largest.items():
        own = distance / token_sizes(name, answers.truth[name])[row][token]
        if 0 < _AMPLIFIED * np.median(noise[name]) < own < np.inf:
            answers.amplification[precision][name][row][token] = max(1, own / noise[name].max())


def _at_fault(errors: np.ndarray, noise: np.ndarray) -> list[int]:
    """The fewest tokens without which the rest pass. None if all pass, or if it takes many."""
    order = np.argsort(-errors)
    for count in range(min(1 + _MAX_TOKENS, len(order)) if np.isfinite(errors).all() else 0):
        rest = order[count:]
        if judge(errors[rest], noise[rest], noise.max(), "").passed:
            return [int(at) for at in order[:count]]
    return []


def model_rerun(
    reference: Reference, rows: Sequence[Row], answers: Answers, progress: Progress = silent
) -> Rerun:
    def rerun(row: int, precision: str) -> Iterator[Answers]:
        nudge = _nudge(precision)
        for count in _counts(max(len(each[row]) for each in answers.truth.values())):
            chosen = {
                CHOSEN + scope: [answers.truth[CHOSEN + scope][row]] * count for scope in answers.routers
            }
            yield answer(reference, [rows[row]] * count, [precision], progress, chosen, nudge)

    return rerun


def stage_rerun(stage: Stage, states: Sequence[Tensors]) -> Rerun:
    def rerun(row: int, precision: str) -> Iterator[Answers]:
        x = states[row][stage.stream]
        nudge = _nudge(precision)
        for count in _counts(len(x)):
            copies = updated([states[row]] * count, {stage.stream: [x + nudge(x) for _ in range(count)]})
            yield stage.answer(copies, {precision: copies})

    return rerun


def _counts(length: int) -> list[int]:
    """The copies in each pass. A pass loads the weights once, and long rows would fill the memory."""
    most = max(1, _TOKENS_AT_ONCE // length)
    return [min(most, _RUNS - done) for done in range(0, _RUNS, most)]


def _nudge(precision: str) -> Callable[[np.ndarray], np.ndarray]:
    """Steps in the precision's last digit. The truth takes them too, so they add nothing to the noise."""
    random = np.random.default_rng(0)
    digit = 2 ** (MANTISSA_BITS["fp32"] - MANTISSA_BITS[precision])

    def steps(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return np.zeros_like(x)
        return np.asarray(np.spacing(x.astype(np.float32)) * digit * random.integers(-1, 2, x.shape, np.int8))

    return steps
