"""Judges each stage of a saved graph on the engine's own input to it, so that no error is inherited."""

from collections.abc import Iterator, Sequence

import onnx

from blockc.check.budget import measure
from blockc.check.probes import Probe, rows_of
from blockc.check.truth import STREAM, Values, as_inputs, stages
from blockc.engines import Tensors, open_runner
from blockc.runtime.bundle import GRAPH, Bundle
from blockc.runtime.manifest import SLOTS, Measure
from blockc.spec import Spec
from blockc.weights import Parameters


def judge_sublayers(
    bundle: Bundle, spec: Spec, parameters: Parameters, probes: Sequence[Probe]
) -> Iterator[tuple[str, Measure]]:
    """Each stage in order, and then each output."""
    traced, rows, taps = _trace(bundle, probes), rows_of(probes), bundle.manifest.taps
    inputs: list[Tensors] = [row.inputs for row in rows]
    *inner, last = stages(spec, parameters)
    for stage in inner:
        stream = {STREAM: traced[taps[stage.name]]}
        yield stage.name, measure(stream, stage.answer(inputs, inputs), rows)[STREAM]
        inputs = as_inputs(stream)
    outputs = {name: traced[name] for name in bundle.manifest.signature.outputs}
    yield from measure(outputs, last.answer(inputs, inputs), rows).items()


def _trace(bundle: Bundle, probes: Sequence[Probe]) -> Values:
    path, taps = bundle.path / GRAPH, set(bundle.manifest.taps.values())
    model = onnx.load(path, load_external_data=False)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in [*sorted(taps), SLOTS])
    runner = open_runner(bundle.manifest.target, path, edited=model.SerializeToString())
    traced: Values = {}
    for probe in probes:
        found = runner.run(probe.inputs)
        for name in taps:
            traced.setdefault(name, []).extend(
                found[name][slots - 1] for slots in probe.real_rows(found[SLOTS])
            )
        for name, output in bundle.manifest.signature.outputs.items():
            traced.setdefault(name, []).extend(probe.real_rows(found[name], output.per_token))
    return traced
