"""Judges each stage of a graph on the engine's own input to it, so that no error is inherited."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from blockc.backends.runner import Tensors
from blockc.bundle.manifest import Measure
from blockc.bundle.signature import EXPERT_IDS
from blockc.runtime.decoder import Decoder
from blockc.verify.amplification import note_amplification, stage_rerun
from blockc.verify.expectation import Expectation
from blockc.verify.reference_runner import Values, first_states, joined, updated
from blockc.verify.routing import choices, measure_routing
from blockc.verify.rows import Probe
from blockc.verify.runners import OnCpu
from blockc.verify.tolerance import measure


@dataclass(frozen=True)
class Judged:
    stage: str
    measure: Measure
    value: str | None = None
    """The graph's value that was taken for the stage's result."""
    states: Sequence[Tensors] = ()
    """What the stage was given, for each row."""
    found: Values = field(default_factory=dict)
    coarser: str | None = None
    """The precision that it was held to, if not the setup's own."""


def judge_sublayers(on_cpu: OnCpu, expected: Expectation, precision: str) -> Iterator[Judged]:
    """Each stage in order, and then each output."""
    manifest = on_cpu.bundle.manifest
    traced = _trace(on_cpu, expected.probes)
    rows = expected.rows
    states = first_states(expected.file.spec, rows, choices(traced.pop(EXPERT_IDS, []), manifest.routers))
    *inner, last = expected.reference.stages()
    for stage in inner:
        tap = manifest.taps[stage.name]
        stream = {stage.stream: traced[tap]}
        answers = stage.answer(states, {precision: states})
        for result in measure_routing(answers, rows, precision).values():
            yield Judged(f"{answers.routers[0]}.router", result)
        note_amplification(stream, answers, precision, stage_rerun(stage, states))
        yield Judged(stage.name, measure(stream, answers, rows, precision)[stage.stream], tap, states, stream)
        states = updated(states, stream)
    answers = last.answer(states, {precision: states})
    note_amplification(traced, answers, precision, stage_rerun(last, states))
    for name in answers.outputs:
        found = {name: traced[name]}
        yield Judged(name, measure(found, answers, rows, precision)[name], name, states, found)


def _trace(on_cpu: OnCpu, probes: Sequence[Probe]) -> Values:
    taps = sorted(set(on_cpu.bundle.manifest.taps.values()))
    model = on_cpu.engine(taps).model
    traced = []
    for probe in probes:
        if not probe.real.any():  # it has no rows, and `decode` would not run at all
            continue
        found = (
            model.run(probe.inputs, in_pieces=True) if isinstance(model, Decoder) else model.run(probe.inputs)
        )
        rows = probe.outputs_by_row(found)
        for tap in taps:
            if tap.startswith("encoder."):
                rows[tap] = probe.memory_rows(found[tap], is_unpadded=isinstance(model, Decoder))
            else:
                rows[tap] = probe.real_rows(found[tap])
        traced.append(rows)
    return joined(traced)
