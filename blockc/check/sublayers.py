"""Judges each stage of a graph on the engine's own input to it, so that no error is inherited."""

from collections.abc import Iterator, Sequence

from blockc.check.budget import measure
from blockc.check.expectation import Expectation
from blockc.check.hosts import Host
from blockc.check.probes import Probe
from blockc.check.truth import STREAM, Values, as_inputs, stages
from blockc.engines import Runner, Tensors
from blockc.runtime.budget import folded
from blockc.runtime.cache import Stepped
from blockc.runtime.manifest import SLOTS, Manifest, Measure


def judge_sublayers(
    host: Host, manifest: Manifest, expected: Expectation, precision: str, stepped: bool
) -> Iterator[tuple[str, Measure]]:
    """Each stage in order, and then each output."""
    traced, rows = _trace(host, manifest, expected.probes, stepped), expected.rows
    inputs: list[Tensors] = [row.inputs for row in rows]
    *inner, last = stages(expected.file.spec, expected.parameters)
    for stage in inner:
        stream = {STREAM: traced[manifest.taps[stage.name]]}
        yield stage.name, measure(stream, stage.answer(inputs, {precision: inputs}), rows, precision)[STREAM]
        inputs = as_inputs(stream)
    outputs = {name: traced[name] for name in manifest.signature.outputs}
    yield from measure(outputs, last.answer(inputs, {precision: inputs}), rows, precision).items()


def _trace(host: Host, manifest: Manifest, probes: Sequence[Probe], stepped: bool) -> Values:
    taps = sorted(set(manifest.taps.values()))
    runner: Runner = Stepped(host(taps), manifest, in_pieces=True) if stepped else host([*taps, SLOTS])
    traced: Values = {}
    for probe in probes:
        found = runner.run(probe.inputs)
        for name in taps:
            tokens = found[name] if stepped else found[name][found[SLOTS] - 1]
            traced.setdefault(name, []).extend(probe.real_rows(tokens))
        for name, output in manifest.signature.outputs.items():
            traced.setdefault(name, []).extend(map(folded, probe.real_rows(found[name], output.per_token)))
    return traced
