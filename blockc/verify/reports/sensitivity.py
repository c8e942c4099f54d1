"""Which faults the check would catch in this model: the same probes and budgets, on a faulty reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from blockc.bundle.manifest import Measure
from blockc.bundle.signature import SEQUENCE
from blockc.progress import Progress, track
from blockc.verify.comparison import SHOWN, Setup, allowed_noise, comparable, rows_found
from blockc.verify.expectation import Expectation
from blockc.verify.reference_runner import CHOSEN, Values, first_states, joined, updated
from blockc.verify.reports.faults import Fault, faults_in
from blockc.verify.reports.report import Sensitivity
from blockc.verify.rows import Probe, rows_of
from blockc.verify.tolerance import conclusive, measure, tight


def measure_sensitivity(
    setups: Sequence[Setup], expected: Expectation, progress: Progress
) -> Iterator[Sensitivity]:
    """`setups` has one for each precision."""
    engine = {setup.precision: _engines(setup, expected) for setup in setups}
    for fault in track(list(faults_in(expected.reference)), "Planting faults", progress):
        results = {precision: _judge(fault, expected, precision, *engine[precision]) for precision in engine}
        yield Sensitivity(
            fault=fault.name,
            stage=fault.stage,
            shares={
                precision: max((each.share for each in found), default=0.0)
                for precision, found in results.items()
            },
            caught_in=tuple(
                precision for precision, found in results.items() if not all(each.passed for each in found)
            ),
        )


def _engines(setup: Setup, expected: Expectation) -> tuple[Values, Expectation]:
    """The tokens that the real engine shows, and the noise that it is allowed."""
    run = setup.started()
    found = joined(rows_found(probe, run(probe.inputs)) for probe in expected.probes)
    shown = {name: rows for name, rows in found.items() if name.startswith(SHOWN)}
    return shown, replace(expected, answers=allowed_noise(setup, expected, found))


def _judge(
    fault: Fault, expected: Expectation, precision: str, shown: Values, noisy: Expectation
) -> list[Measure]:
    """The measures that decide."""
    rows, spec = expected.rows, expected.file.spec
    probes = [_misread(probe, fault) for probe in expected.probes]
    chosen = (
        {}
        if fault.mask
        else {name: ids for name, ids in expected.answers.truth.items() if name.startswith(CHOSEN)}
    )
    states, planted = first_states(spec, rows_of(probes), chosen), []
    for true, faulty in zip(expected.reference.stages(), fault.reference.stages(), strict=True):
        found = faulty.simulate(states, precision)
        if faulty.stream in found:
            stream = {faulty.stream: found[faulty.stream]}
            if faulty.name == fault.stage:
                planted = list(
                    measure(stream, true.answer(states, {precision: states}), rows, precision).values()
                )
            states = updated(states, stream)
    kept = [
        row
        for ours, theirs in zip(expected.probes, probes, strict=True)
        for row in theirs.real_rows(ours.real)
    ]
    outputs = {
        name: [row[marks] for row, marks in zip(found[name], kept, strict=True)]
        if output.per_token
        else found[name]
        for name, output in probes[0].signature.outputs.items()
        if name in found
    }
    results = list(
        measure(*comparable(outputs | shown, noisy.answers, None, expected.file), rows, precision).values()
    )
    if fault.mask or all(tight(each, precision) for each in results):
        return results
    return [each for each in results if conclusive(each, precision)] + planted


def _misread(probe: Probe, fault: Fault) -> Probe:
    if not fault.mask:
        return probe
    signature = probe.signature
    inputs = {
        name: np.nan_to_num(x, neginf=-np.inf)
        if x.dtype.kind == "f"
        else x % (signature.inputs[name].below or 2)
        for name, x in probe.inputs.items()
    }
    mask = fault.mask(probe.real) & probe.real.any(axis=1, keepdims=True)
    return Probe(probe.name, inputs | {signature.masks[SEQUENCE]: mask.astype(np.int64)}, signature)
