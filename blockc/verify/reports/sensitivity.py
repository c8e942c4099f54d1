"""Which faults the check would catch in this model: the same probes and budgets, on a faulty reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from blockc.bundle.manifest import Measure
from blockc.bundle.signature import SEQUENCE
from blockc.progress import Progress, track
from blockc.verify.comparison import SHOWN, Setup, allowed_noise, comparable, rows_found
from blockc.verify.expectation import Expectation
from blockc.verify.reference_runner import CHOSEN, Values, first_states, joined, marked, updated
from blockc.verify.reports.faults import Fault, faults_in
from blockc.verify.reports.report import Sensitivity
from blockc.verify.rows import Probe, rows_of
from blockc.verify.tolerance import conclusive, measure, tight


def measure_sensitivity(
    setups: Sequence[Setup], expected: Expectation, progress: Progress
) -> Iterator[Sensitivity]:
    """`setups` holds one setup for each precision."""
    baselines = {setup.precision: _baseline(setup, expected) for setup in setups}
    for fault in track(list(faults_in(expected.reference)), "Planting faults", progress):
        shares = {}
        caught_in = []
        for precision, baseline in baselines.items():
            results = _measure_fault(fault, expected, precision, *baseline)
            shares[precision] = max((each.share for each in results), default=0.0)
            if not all(each.passed for each in results):
                caught_in.append(precision)
        yield Sensitivity(fault=fault.name, stage=fault.stage, shares=shares, caught_in=tuple(caught_in))


def _baseline(setup: Setup, expected: Expectation) -> tuple[Values, Expectation]:
    """The tokens that the real engine outputs, and the expectation with that engine's allowed noise."""
    run = setup.start().run
    found = joined(rows_found(probe, run(probe.inputs)) for probe in expected.probes)
    shown = {name: rows for name, rows in found.items() if name.startswith(SHOWN)}
    return shown, replace(expected, answers=allowed_noise(setup, expected, found))


def _measure_fault(
    fault: Fault, expected: Expectation, precision: str, shown: Values, noisy: Expectation
) -> list[Measure]:
    """The measures that would decide the verdict on an engine with this fault."""
    rows = expected.rows
    probes = [_misread(probe, fault) for probe in expected.probes]
    chosen = {name: ids for name, ids in expected.answers.truth.items() if name.startswith(CHOSEN)}
    states = first_states(expected.file.spec, rows_of(probes), {} if fault.mask else chosen)
    planted = []
    for true, faulty in zip(expected.reference.stages(), fault.reference.stages(), strict=True):
        found = faulty.simulate(states, precision)
        if faulty.stream in found:
            stream = {faulty.stream: found[faulty.stream]}
            if faulty.name == fault.stage:
                answers = true.answer(states, {precision: states})
                planted = list(measure(stream, answers, rows, precision).values())
            states = updated(states, stream)
    pairs = zip(expected.probes, probes, strict=True)
    masks = [row for probe, misread in pairs for row in misread.real_rows(probe.real)]
    specs = probes[0].signature.outputs
    outputs = {name: found[name] for name in specs if name in found}
    outputs = marked(outputs, {name: masks for name in outputs if specs[name].per_token})
    outputs, answers = comparable(outputs | shown, noisy.answers, None, expected.file)
    results = list(measure(outputs, answers, rows, precision).values())
    if fault.mask or all(tight(each, precision) for each in results):
        return results
    return [each for each in results if conclusive(each, precision)] + planted


def _misread(probe: Probe, fault: Fault) -> Probe:
    """The probe under the fault's mask. The junk in its padding is made valid, since it now gets read."""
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
