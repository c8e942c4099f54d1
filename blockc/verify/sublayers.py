"""Judges each stage of a graph on the engine's own input to it, so that no error is inherited."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from blockc.backends.runner import Runner, Tensors
from blockc.bundle.manifest import Manifest, Measure
from blockc.bundle.signature import EXPERT_IDS
from blockc.onnx.conventions import MEMORY_SLOTS, TOKEN_SLOTS
from blockc.runtime.cache import Stepped
from blockc.verify.expectation import Expectation
from blockc.verify.reference_runner import Values, first_states, updated
from blockc.verify.routing import choices, measure_routing
from blockc.verify.rows import Probe
from blockc.verify.runners import Host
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


def judge_sublayers(
    host: Host, manifest: Manifest, stepped: bool, expected: Expectation, precision: str
) -> Iterator[Judged]:
    """Each stage in order, and then each output."""
    traced, rows, spec = _trace(host, manifest, expected.probes, stepped), expected.rows, expected.file.spec
    states = first_states(spec, rows, choices(traced.pop(EXPERT_IDS, []), manifest.routers))
    *inner, last = expected.reference.stages()
    for stage in inner:
        tap = manifest.taps[stage.name]
        stream, answers = {stage.stream: traced[tap]}, stage.answer(states, {precision: states})
        for result in measure_routing(answers, rows, precision).values():
            yield Judged(f"{answers.routers[0]}.router", result)
        yield Judged(stage.name, measure(stream, answers, rows, precision)[stage.stream], tap, states, stream)
        states = updated(states, stream)
    answers = last.answer(states, {precision: states})
    for name in answers.outputs:
        found = {name: traced[name]}
        yield Judged(name, measure(found, answers, rows, precision)[name], name, states, found)


def _trace(host: Host, manifest: Manifest, probes: Sequence[Probe], stepped: bool) -> Values:
    taps = sorted(set(manifest.taps.values()))
    encoders = [name for name in taps if name.startswith("encoder.")]
    wanted = [*taps, *([MEMORY_SLOTS] if encoders else [])]
    runner: Runner = (
        Stepped(host(wanted), manifest, in_pieces=True) if stepped else host([*wanted, TOKEN_SLOTS])
    )
    traced: Values = {}
    for probe in probes:
        if not probe.real.any():  # it has no rows, and a step graph would not run at all
            continue
        found = runner.run(probe.inputs)
        for name in taps:
            tokens = (
                found[name]
                if stepped
                else found[name][found[MEMORY_SLOTS if name in encoders else TOKEN_SLOTS] - 1]
            )
            rows = (
                probe.memory_rows(tokens, is_unpadded=stepped)
                if name in encoders
                else probe.real_rows(tokens)
            )
            traced.setdefault(name, []).extend(rows)
        for name, rows in probe.outputs_by_row(found).items():
            traced.setdefault(name, []).extend(rows)
    return traced
