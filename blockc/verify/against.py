"""Compares the reference with the user's own model, which is the only test of the spec itself."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from blockc.bundle.manifest import Comparison, Measure
from blockc.bundle.signature import Signature
from blockc.bundle.summary import describe
from blockc.errors import CheckError, InputError, Problem
from blockc.frontend.weights import Parameters
from blockc.progress import Progress, track
from blockc.spec import Spec, SpecFile
from blockc.spec.model import LearnedPositions
from blockc.verify.alternatives import Change, alternatives, format_change
from blockc.verify.amplification import model_rerun, note_amplification
from blockc.verify.golden import Golden, read_golden, record
from blockc.verify.probes import longest_probes, short_probes, variant_probes
from blockc.verify.reference_runner import Reference, answer, select_rows
from blockc.verify.routing import near_ties
from blockc.verify.rows import Probe, Row, rows_of
from blockc.verify.tolerance import conclusive, measure

Subject = str | os.PathLike[str] | Callable[..., Any]
"""An `.npz` file of recorded inputs and outputs, or a module or function to call."""

THEY_MATCH = "they match with"
_OTHER_CAUSES = (
    "check that both use the same weights, that the layout swaps no tensors of equal shape (gate and up, "
    "query and key, the two norms) and has `by_head` and `transpose` right, and that the model ran in fp32 "
    "with dropout off"
)
_Measures = Mapping[str, Measure]


class Inconclusive(CheckError):
    """The comparison shows neither a match nor a mismatch."""


class Mismatch(CheckError):
    cure: Change | None = None
    """A change to the spec that removes it."""


def require_subject(subject: object) -> None:
    if not isinstance(subject, str | os.PathLike) and (isinstance(subject, type) or not callable(subject)):
        raise InputError(
            f"`against` is a {type(subject).__name__}", "give a module instance, a function or an .npz file"
        )


def compare(
    file: SpecFile, parameters: Parameters, signature: Signature, subject: Subject, progress: Progress
) -> Comparison:
    """Raises `CheckError` on a mismatch, naming any single change to the spec that removes it."""
    progress("Comparing with your model", 0, 1)
    if isinstance(subject, str | os.PathLike):
        return compare_recordings(file, parameters, [read_golden(Path(subject), signature)], progress)
    require_subject(subject)
    spec = file.spec
    # Short rows come first, because trying every alternative on a long row would take minutes.
    goldens = record(subject, comparable_rows(spec, short_probes(spec, signature)), signature)
    short = compare_recordings(file, parameters, goldens, progress)
    longer = comparable_rows(spec, variant_probes(spec, signature) + longest_probes(spec, signature))
    if not longer:
        return short
    try:
        goldens = record(subject, longer, signature)
    except InputError as error:
        remedy = "shorter inputs work, so set `limits.sequence` to the longest that your model takes"
        raise InputError(error.problems[0].cause, remedy, file.place("limits.sequence")) from error
    long = compare_recordings(file, parameters, goldens, progress, only="window")
    return short.model_copy(update={"longest": max(short.longest, long.longest)})


def comparable_rows(spec: Spec, probes: list[Probe]) -> list[Row]:
    """The rows without the id `offset - 1`, which a model with offset positions takes for padding."""
    rows = rows_of(probes)
    offset = spec.positions.offset if isinstance(spec.positions, LearnedPositions) else 0
    for ids in (row.inputs["input_ids"] for row in rows if offset > 1 and "input_ids" in row.inputs):
        ids[ids == offset - 1] = 0
    return rows


def compare_recordings(
    file: SpecFile,
    parameters: Parameters,
    goldens: list[Golden],
    progress: Progress,
    only: str = "",
    fp32_angles: bool = False,
) -> Comparison:
    """On a mismatch, looks for a change to the spec that removes it, among the keys that end with `only`."""
    golden, measures, all_tied = _nearest_golden(Reference(file.spec, parameters, fp32_angles), goldens)
    if _matches(measures):
        return Comparison(subject=golden.subject, longest=golden.longest, outputs=dict(measures))
    if not all(np.isfinite(row).all() for rows in golden.outputs.values() for row in rows):
        raise CheckError(f"the output of {golden.subject} is not finite", "check its weights and masks")
    if all_tied or all(result.passed for result in measures.values()):
        doubt = (
            "every row holds a near-tie in a router, and your model may take either side"
            if all_tied
            else "the model amplifies rounding too much"
        )
        raise Inconclusive(
            f"the comparison with {golden.subject} is inconclusive: {doubt}",
            "record inputs like those that the model was trained on, and pass them as an .npz file",
        )
    changes = alternatives(file, golden.longest)
    candidates = [(change, other) for change, other in changes if next(iter(change)).endswith(only)]
    trials = [
        (change, _nearest_golden(Reference(other.spec, parameters, fp32_angles), goldens)[1])
        for change, other in track(candidates, "Looking for the cause", progress)
    ]
    trials.sort(key=lambda trial: (not _matches(trial[1]), _error(trial[1])))
    mismatch = Mismatch(_explain(file, golden, measures, trials))
    mismatch.cure = trials[0][0] if trials and _matches(trials[0][1]) else None
    raise mismatch


def _nearest_golden(reference: Reference, goldens: list[Golden]) -> tuple[Golden, _Measures, bool]:
    """The golden nearest to the reference, its measures, and whether every row holds a near-tie."""
    rows = goldens[0].rows
    answers = answer(reference, rows)
    # The user's model may take either side of a router's near-tie, and does not say which.
    ties = near_ties(answers, "fp32")
    untied = [at for at, close in enumerate(ties) if not close.any()]
    kept = untied or list(range(len(rows)))
    answers = answers.of_rows(kept)
    rows = [rows[at] for at in kept]
    results = []
    for golden in goldens:
        outputs = select_rows(golden.outputs, kept)
        if golden.is_last_token_only:
            own = answers.of_tokens(
                {name: [np.arange(len(x)) == len(x) - 1 for x in answers.truth[name]] for name in outputs}
            )
        else:
            own = answers
            note_amplification(outputs, answers, "fp32", model_rerun(reference, rows, answers))
        results.append((golden, measure(outputs, own, rows)))
    return *min(results, key=lambda result: _error(result[1])), bool(ties) and not untied


def _error(measures: _Measures) -> float:
    return max(result.overall.error for result in measures.values())


def _matches(measures: _Measures) -> bool:
    return all(result.passed and conclusive(result) for result in measures.values())


def _explain(
    file: SpecFile, golden: Golden, measures: _Measures, trials: list[tuple[Change, _Measures]]
) -> list[Problem]:
    """The best trial comes first."""
    name = max(measures, key=lambda name: measures[name].overall.error)
    subject = f"{golden.subject} on up to {golden.longest} tokens"
    cause = f"the spec does not describe {subject}: `{name}` has {describe(measures[name])}"
    if not trials or not _matches(trials[0][1]):
        remedy = f"no single change to the spec removes the difference; {_OTHER_CAUSES}"
        if file.spec.adapters:
            remedy += ". Give the base model, or compare an adapter with `lora.mode: merged`"
        if trials and _error(trials[0][1]) < _error(measures) / 2:
            remedy += f". The nearest is {format_change(trials[0][0])}, with error {_error(trials[0][1]):.1e}"
        return [Problem(cause, remedy)]
    change = trials[0][0]
    remedy = f"{THEY_MATCH} {format_change(change)}"
    if list(change.items()) == [("block.attention.causal", False)]:
        remedy += "; if your code passes the model a causal mask, give `against` a function that does so"
    return [Problem(cause, remedy, file.place(next(iter(change))))]
