"""Lowers a whole IR graph, and writes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from blockc.ir import Graph, ops
from blockc.lowering import plain
from blockc.lowering.emitter import FLOAT, INT64, Emitter, Value
from blockc.lowering.rules import Choice, Lowering
from blockc.lowering.targets import Target
from blockc.progress import Progress
from blockc.runtime.manifest import Fusion
from blockc.version import __version__

# The oldest IR version that each opset allows, so that the oldest runtimes load the file.
_IR_VERSIONS = {17: 8, 23: 11, 24: 12}
_ELEMENTS = {ops.Element.FLOAT: FLOAT, ops.Element.INDEX: INT64}
_FUSIBLE: dict[type[ops.Op], str] = {
    ops.Attention: "attention",
    ops.AddNorm: "add+norm",
    ops.LinearActivate: "bias+activation",
}
# Runtimes need shape constants inside the graph file.
_SMALLEST_EXTERNAL_BYTES = 1024


@dataclass(frozen=True)
class Lowered:
    model: ir.Model
    fusions: list[Fusion]

    def save(self, path: Path, progress: Progress) -> None:
        """Write the graph, evaluating one weight at a time into its external data file."""
        ir.save(
            self.model,
            path,
            external_data=f"{path.name}.data",
            size_threshold_bytes=_SMALLEST_EXTERNAL_BYTES,
            callback=lambda _, info: progress("Writing the graph", info.index, info.total),
        )


def lower(graph: Graph, target: Target) -> Lowered:
    """Each IR value keeps its name in the ONNX graph."""
    types = graph.verify()
    emit = Emitter(graph.name, target.opset)
    lowering = Lowering(emit, target.rules + plain.RULES)
    values: dict[str, Any] = {name: _typed(ir.Value(name=name), types[name]) for name in graph.inputs}
    emit.graph.inputs.extend(values.values())
    for node in graph.nodes:
        emit.scope, lowering.types = node.scope, [types[name] for name in node.inputs]
        results = lowering.lower(node.op, *(values[name] for name in node.inputs))
        for name, result in zip(
            node.outputs, results if isinstance(results, tuple) else [results], strict=True
        ):
            values[name] = result
            if isinstance(result, Value):
                result.name = name
    emit.graph.outputs.extend(_typed(values[name], types[name]) for name in graph.outputs)
    model = ir.Model(
        emit.graph,
        ir_version=_IR_VERSIONS[target.opset],
        producer_name="blockc",
        producer_version=__version__,
    )
    return Lowered(
        model, [_report(choice, target) for choice in lowering.choices if type(choice.op) in _FUSIBLE]
    )


def _typed(value: Value, kind: ops.Type) -> Value:
    value.type, value.shape = ir.TensorType(_ELEMENTS[kind.element]), ir.Shape(kind.shape)
    return value


def _report(choice: Choice, target: Target) -> Fusion:
    reasons = choice.reasons or (() if choice.kernel else (target.why_unfused,))
    return Fusion(
        scope=choice.scope, pattern=_FUSIBLE[type(choice.op)], kernel=choice.kernel, reasons=reasons
    )
