"""A graph's activations: which values they are, which stage computes each, and how large they get."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from blockc.backends.runner import Runner, Tensors
from blockc.verify.external.instrument import SUM, expose
from blockc.verify.external.lint import unfused_attentions
from blockc.verify.external.precision import PEAK

# What follows from these alone is a shape or a mask.
_NOT_ACTIVATIONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"}


@dataclass(frozen=True)
class Stages:
    nodes: dict[str, list[ir.Node]]
    """For each stage that was located, the nodes that compute its activations."""
    unlocated: list[ir.Node]
    """The other nodes that compute activations."""
    support: list[ir.Node]
    """The nodes that compute masks, positions, shapes and weights."""


def split_into_stages(model: ir.Model, inputs: Collection[str], results: Mapping[str, str | None]) -> Stages:
    """A stage is whatever its result needs and no earlier stage's does.

    Args:
        inputs: The graph's inputs that activations follow from.
        results: The name of each stage's result, in order. None if it is not known.
    """
    live = {value for value in model.graph.inputs if value.name in inputs}
    active = []
    for node in model.graph:
        has_body = any(each.type is ir.AttributeType.GRAPH for each in node.attributes.values())
        reads = {x for each in with_bodies([node]) for x in each.inputs} if has_body else node.inputs
        if node.op_type not in _NOT_ACTIVATIONS and not live.isdisjoint(reads):
            live.update(node.outputs)
            active.append(node)
    producers = {str(value.name): node for node in model.graph for value in node.outputs}
    left = set(active)
    stages = {}
    for stage, name in results.items():
        own = set()
        pending = [producers.get(name) or producers.get(name.removesuffix(SUM))] if name else []
        while pending:
            if (found := pending.pop()) is not None and found in left:
                left.remove(found)
                own.add(found)
                pending += found.predecessors()
        stages[stage] = [node for node in active if node in own]
    support = set(model.graph).difference(active)
    return Stages(stages, [x for x in active if x in left], [x for x in model.graph if x in support])


def with_bodies(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """The nodes, and those inside each `If` or `Loop`."""
    found = []
    for node in nodes:
        bodies = (each.value for each in node.attributes.values() if each.type is ir.AttributeType.GRAPH)
        found += [node, *with_bodies(inner for body in bodies for inner in body)]
    return found


def masked_scores(model: ir.Model) -> set[ir.Node]:
    """These nodes may hold a mask's huge negative fill, which says nothing of the model's range."""
    return set().union(*unfused_attentions(model).values())


def add_peaks(model: ir.Model, names: Collection[str]) -> None:
    """Outputs each value's largest magnitude. The values themselves would not fit in memory together."""
    expose(model, ())
    for node in list(model.graph):
        for value in (each for each in node.outputs if each.name in names):
            magnitude = ir.node("Abs", [value])
            peak = ir.node("ReduceMax", magnitude.outputs, {"keepdims": 0})
            magnitude.outputs[0].name = f"{value.name}:magnitude"
            peak.outputs[0].name = f"{PEAK}{value.name}"
            model.graph.insert_after(node, [magnitude, peak])
            model.graph.outputs.append(peak.outputs[0])


class Recorder:
    """A runner that notes, over all its calls, which outputs are floats and the peaks of `add_peaks`."""

    def __init__(self, graph: Runner) -> None:
        self._graph = graph
        self.device = graph.device
        self.floats: set[str] = set()
        self.peaks: dict[str, float] = {}

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        outputs = self._graph.run(inputs)
        for name, x in outputs.items():
            if name.startswith(PEAK):
                value = name.removeprefix(PEAK)
                self.peaks[value] = max(self.peaks.get(value, 0.0), largest_magnitude([x.clip(min=0)]))
            elif isinstance(x, np.ndarray) and x.dtype.kind == "f":
                self.floats.add(name)
        return outputs


def largest_magnitude(arrays: Iterable[np.ndarray]) -> float:
    """NaN counts as infinite, so that no comparison drops it."""
    peak = float(np.max([np.abs(x).max(initial=0) for x in arrays], initial=0))
    return float("inf") if np.isnan(peak) else peak
