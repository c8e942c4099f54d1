"""Judges each stage of a saved graph on the engine's own input to it, so that no error is inherited."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from blockc.check.budget import measure
from blockc.check.probes import Probe, rows_of
from blockc.check.truth import STREAM, Values, as_inputs, stages
from blockc.engines import Tensors, open_runner
from blockc.runtime.bundle import GRAPH, Bundle
from blockc.runtime.manifest import Measure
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
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(taps))
    runner = open_runner(bundle.manifest.target, path, edited=model.SerializeToString())
    traced: Values = {}
    for probe in probes:
        for name, tensor in runner.run(probe.inputs).items():
            traced.setdefault(name, []).extend(
                _slot_rows(tensor, probe) if name in taps else probe.real_rows(tensor)
            )
    return traced


def _slot_rows(slots: np.ndarray, probe: Probe) -> list[np.ndarray]:
    """Each row's real tokens. A graph gives a row its padded length, or else its own and at least 1."""
    counts = probe.real.sum(axis=1)
    spans = (
        np.full_like(counts, probe.real.shape[1]) if len(slots) == probe.real.size else np.maximum(counts, 1)
    )
    return [
        slots[start : start + count]
        for start, count in zip(np.cumsum(spans) - spans, counts, strict=True)
        if count
    ]
