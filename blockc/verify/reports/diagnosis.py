"""Says what a failure suggests, by running the experiments that an engineer would."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from blockc.bundle.summary import describe
from blockc.errors import listing
from blockc.progress import Progress, silent, track
from blockc.spec import Spec
from blockc.verify.alternatives import alternatives, format_change
from blockc.verify.comparison import Outcome, Setup, judge_outputs, place_of
from blockc.verify.expectation import Expectation
from blockc.verify.external.file import read_graph
from blockc.verify.external.weight_matching import match_weights
from blockc.verify.reports.report import Failure
from blockc.verify.reports.subject import Subject
from blockc.verify.rows import Probe, Row, rows_of
from blockc.verify.sublayers import Judged
from blockc.verify.tolerance import conclusive, measure

_MAX_ROWS = 48


def diagnose(
    subject: Subject, setup: Setup, outcome: Outcome, progress: Progress
) -> tuple[Failure, Probe | None]:
    """Also returns the smallest probe that shows the failure."""
    progress("Looking for the cause", 0, 1)
    first = outcome.problems[0]
    culprit = outcome.culprit
    if not outcome.faults:
        return Failure(cause=first.cause, suggests=(first.remedy,), place=first.place), None
    failing = [probe for probe in outcome.expected.probes if probe.name in outcome.faults]
    name = min(failing, key=lambda probe: probe.real.size).name
    probe = _worst_batch(setup, outcome.expected, name)
    # The experiments compare outputs, so they say nothing if only an inner stage shows the fault.
    in_outputs = bool(outcome.refused) or not all(each.passed for each in outcome.outputs.values())
    if in_outputs and (hint := _mask_hint(subject, setup, outcome)):
        return Failure(cause=first.cause, probe=probe.name, suggests=(hint,)), probe
    hints = list(_circumstances(subject, setup, outcome, probe, in_outputs)) or subject.hints()
    if not (hints or outcome.refused):
        hints = [_cause(subject, setup, outcome, progress)]
    if culprit:
        where = f", at the graph's `{culprit.value}`" if culprit.value not in (None, culprit.stage) else ""
        hint = f"the first stage that is wrong is `{culprit.stage}`{where}: {describe(culprit.measure)}"
        hints.insert(0, hint)
    elif not outcome.refused:
        hints.append("no inner value of the graph shows where it starts")
    if first.remedy and first.remedy != setup.remedy:
        hints.append(first.remedy)
    failure = Failure(
        cause=first.cause,
        probe=probe.name,
        suggests=tuple(hints),
        stage=culprit.stage if culprit else None,
        value=culprit.value if culprit else None,
        place=place_of(subject.file, culprit.stage) if culprit else first.place,
    )
    return failure, probe


def _worst_batch(setup: Setup, expected: Expectation, name: str) -> Probe:
    """The worst batch of the named probe, which may have been split into several."""
    own = expected.only({name})
    if len(own.probes) == 1 or not own.rows:
        return own.probes[0]
    parts = [replace(probe, name=str(at)) for at, probe in enumerate(own.probes)]
    outcome = judge_outputs(setup, setup.start().run, replace(own, probes=parts, rows=rows_of(parts)), silent)
    worst = max(outcome.by_probe, key=lambda at: outcome.by_probe[at].share, default="0")
    return own.probes[int(min(outcome.refused, default=worst))]


def _circumstances(
    subject: Subject, setup: Setup, outcome: Outcome, probe: Probe, in_outputs: bool
) -> Iterator[str]:
    """The conditions under which the graph fails, unless it always does. Every earlier setup has passed."""
    if setup.on_device:
        yield f"it fails only on {outcome.device}: on the CPU, the graph is right"
    elif setup.on_cache:
        yield "it fails only with a cache: look at the new tokens' positions and mask, and at what is cached"
    elif setup.precision != "fp32":
        yield f"it fails only in {setup.precision}: widened to fp32, the graph is right"
        if subject.precision == "fp16" and not outcome.refused and (node := subject.overflowing(probe)):
            yield f"the node `{node}` overflows fp16, which ends at 65,504; keep it in fp32, or use bf16"
    elif in_outputs:
        yield from _rows_alone(subject, setup, outcome)


def _mask_hint(subject: Subject, setup: Setup, outcome: Outcome) -> str | None:
    """A hint, if the graph passes with its mask in another form."""
    for hint, other in subject.other_masks(setup) if setup is subject.setups[0] else ():
        retried = judge_outputs(replace(other, sublayers=None), other.start().run, outcome.expected, silent)
        if not retried.problems:
            return hint
    return None


def _rows_alone(subject: Subject, setup: Setup, outcome: Outcome) -> Iterator[str]:
    """Runs each row in a batch of its own, to tell faults of padding, batching and length apart."""
    expected = outcome.expected
    contract = subject.contract
    order = sorted(range(len(expected.rows)), key=lambda at: expected.rows[at].probe not in outcome.faults)
    chosen = order if len(order) <= 2 * _MAX_ROWS else order[:_MAX_ROWS] + order[-_MAX_ROWS:]
    rows = [Row(str(at), expected.rows[at].inputs) for at in chosen]
    probes = [contract.batched(row.probe, [row], contract.sides[0])[0] for row in rows]
    by_row = replace(expected, probes=probes, rows=rows, answers=expected.answers.of_rows(chosen))
    alone = judge_outputs(replace(setup, sublayers=None), setup.start().run, by_row, silent)
    failing = [probe for probe in expected.probes if probe.name in outcome.faults]
    if not alone.faults:
        padded_fails = any(not probe.real.all() for probe in failing)
        unpadded_batch_fails = any(len(probe.real) > 1 and probe.real.all() for probe in failing)
        if padded_fails and not unpadded_batch_fails and not outcome.refused:
            yield "it fails only with padding: each row is right alone, so the mask is lost or misread"
        elif any(len(probe.real) > 1 for probe in failing):
            yield "it fails only at another shape: each row is right alone, and not in a batch"
        return
    lengths = {probe.name: int(probe.real.sum()) for probe in probes}
    bad = {lengths[name] for name in alone.faults}
    unpadded = {probe.name for probe in probes if probe.real.all()}
    if contract.lengths and unpadded and unpadded.isdisjoint(alone.faults):
        yield "it fails only with padding: rows that fill the graph's length are right"
        return
    # One token passes almost any fault in attention, and a slight fault passes some rows by chance.
    shares = {name: each.share for name, each in alone.by_probe.items()}
    least = min((shares[name] for name in alone.faults if name in shares), default=np.inf)
    good = {lengths[name] for name in shares if name not in alone.faults and shares[name] < least / 8}
    if not outcome.refused:
        good.discard(1)
    windows = {layer.attention.window for layer in subject.file.spec.layers if layer.attention.window}
    if past := [
        size for size in windows if good and max(good) <= size + 1 and min(bad) > max(*good, size - 2)
    ]:
        yield f"it fails only past the window of {min(past)}: at {min(bad)} tokens, and not at {max(good)}"
    elif good and not good & bad:
        right, wrong = (listing(map(str, sorted(each)), 6) for each in (good, bad))
        yield f"it fails only at another shape: it is right at the lengths {right}, and not at {wrong}"
    elif outcome.refused and len(outcome.refused) < len({probe.name for probe in expected.probes}):
        yield "it fails only at another shape: a size of the example seems to be baked in"
    elif outcome.refused:
        yield "it runs at no shape that was tried: the example's may be baked in, or an input mapped wrongly"


def _cause(subject: Subject, setup: Setup, outcome: Outcome, progress: Progress) -> str:
    reference = subject.reference
    culprit = outcome.culprit
    if culprit and (change := _explaining_change(subject, setup.precision, culprit, progress)):
        return f"different arithmetic: there the graph computes what {change} would"
    (match,) = match_weights(read_graph(subject.graph), reference.spec, reference.parameters)
    tensors = f"the checkpoint's {len(reference.parameters)} tensors"
    if not culprit:
        return f"the graph lacks {len(match.missing)} of {tensors}"
    stage = "head." if culprit.stage in outcome.outputs else f"{culprit.stage}."
    if missing := [name for name in match.missing if name.startswith(stage)]:
        others = len(match.missing) - len(missing)
        lacking = listing(missing, 4) + (f", nor {others} more of {tensors}" if others else "")
        return f"different weights rather than different arithmetic: the graph lacks {lacking}"
    return "the graph holds the right weights for it, so the arithmetic or the wiring differs"


def _explaining_change(subject: Subject, precision: str, culprit: Judged, progress: Progress) -> str | None:
    """One change to the spec with which the stage, on the graph's own input to it, would pass."""
    if not culprit.found or culprit.coarser:
        return None
    ((name, found),) = culprit.found.items()
    rows = [at for at, row in enumerate(found) if len(row) > 1][:4] or [0]
    rows = sorted({*rows, max(range(len(found)), key=lambda at: len(found[at]) * (len(found[at]) <= 512))})
    states = [culprit.states[at] for at in rows]
    found = [found[at] for at in rows]

    def passes(spec: Spec) -> bool:
        *inner, last = replace(subject.reference, spec=spec).stages()
        stage = last if culprit.stage == name else {each.name: each for each in inner}.get(culprit.stage)
        if stage is None:
            return False
        answers = stage.answer(states, {precision: states})
        result = measure({name: found}, answers, [Row("", {})] * len(rows), precision)[name]
        return result.passed and conclusive(result, precision)

    if passes(subject.file.spec):
        return None
    changes = list(alternatives(subject.file, max(map(len, found)) + 1))
    for change, other in track(changes, "Looking for the cause", progress):
        if passes(other.spec):
            return format_change(change)
    return None
