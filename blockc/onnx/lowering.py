"""Lowers a whole IR graph, and writes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from blockc.bundle.manifest import CacheSpec, Fusion, StoredMatrix
from blockc.dtypes import DType
from blockc.errors import CompilerBug
from blockc.frontend.weights import Weight
from blockc.ir import Graph, ops, part_layers, run_passes
from blockc.onnx.builder import FLOAT, INT64, GraphBuilder, Value, is_float
from blockc.onnx.conventions import INDEX_NODES, MIN_EXTERNAL_BYTES
from blockc.onnx.outlining import outline_layer
from blockc.onnx.rules import Choice, Lowering
from blockc.onnx.targets import Target
from blockc.progress import Progress
from blockc.version import __version__

# The oldest IR version that each opset allows, so that the oldest runtimes load the file.
_IR_VERSIONS = {17: 8, 23: 11, 24: 12}
_ELEMENTS = {ops.Element.FLOAT: FLOAT, ops.Element.INDEX: INT64}
_FUSIBLE: dict[type[ops.Op], str] = {
    ops.Attention: "attention",
    ops.LinearAttention: "linear attention",
    ops.MoE: "experts",
    ops.AddNorm: "add+norm",
    ops.LinearActivate: "bias+activation",
}


@dataclass(frozen=True)
class Lowered:
    model: ir.Model
    fusions: list[Fusion]
    caches: list[CacheSpec]
    states: list[CacheSpec]
    memories: list[CacheSpec]
    weights: Mapping[Any, Value]
    matrices: Mapping[Weight, StoredMatrix]

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(str(value.name) for value in self.model.graph.inputs)


def save(graphs: Mapping[str, Lowered], folder: Path, data_file: str, progress: Progress) -> None:
    """Write the graphs under their file names. They share one data file, written a weight at a time."""
    tensors = {
        key: value.const_value
        for lowered in graphs.values()
        for key, value in lowered.weights.items()
        if value.const_value is not None
        # A plan reads all its weights from that file, without the graph.
        and (lowered.model.functions or value.const_value.nbytes >= MIN_EXTERNAL_BYTES)
    }
    written = ir.external_data.convert_tensors_to_external(
        list(tensors.values()),
        folder,
        data_file,
        callback=lambda _, info: progress("Writing the graph", info.index, info.total),
    )
    external = dict(zip(tensors, written, strict=True))
    for name, lowered in graphs.items():
        for key, value in lowered.weights.items():
            value.const_value = external.get(key, value.const_value)
        ir.save(lowered.model, folder / name)


def lower(graph: Graph, target: Target, dtype: str) -> Lowered:
    """Inputs and outputs are float32 whatever the dtype. Each IR value keeps its name in the ONNX graph."""
    graph = run_passes(graph, [part_layers] if target.compiles_kernels else [])
    types, layers = graph.verify(), dict[str, list[ir.Node]]()
    emit = GraphBuilder(graph.name, target.opset, ir.DataType(DType(dtype).onnx_type))
    lowering = Lowering(emit, target.all_rules())
    values: dict[str, Any] = {name: _typed(ir.Value(name=name), types[name]) for name in graph.inputs}
    emit.graph.inputs.extend(values.values())
    for node in graph.nodes:
        emit.scope, lowering.types = node.scope, [types[name] for name in node.inputs]
        first = len(emit.graph)
        results = lowering.lower(node.op, *(values[name] for name in node.inputs))
        if node.layer:
            layers.setdefault(node.layer, []).extend(
                emit.graph[at] for at in range(first - len(emit.graph), 0)
            )
        for name, result in zip(
            node.outputs, results if isinstance(results, tuple) else [results], strict=True
        ):
            values[name] = result
            if isinstance(result, Value):
                result.name = name
                if target.compiles_kernels:
                    result.shape = ir.Shape(types[name].shape)
    emit.graph.outputs.extend(_typed(values[name], types[name]) for name in graph.outputs)
    emit.graph.outputs.extend(present for _, present in emit.caches + emit.states)
    indexing = "\n".join(str(node.name) for node in emit.graph if not is_float(node.outputs[0]))
    for layer, nodes in layers.items():
        outline_layer(emit, layer, nodes, {values[name] for name in graph.taps.values()})
    for value in [value for value in emit.graph.inputs if not value.uses()]:
        emit.graph.inputs.remove(value)  # TensorRT would warn of it, as it does of one that it ignores
    for value in [value for value in emit.constants.values() if not value.uses()]:
        del emit.graph.initializers[str(value.name)]
    model = ir.Model(
        emit.graph,
        functions=list(emit.functions.values()),
        ir_version=_IR_VERSIONS[target.opset],
        producer_name="blockc",
        producer_version=__version__,
        metadata_props={INDEX_NODES: indexing},
    )
    sites: dict[tuple[str, type[ops.Op]], list[Choice]] = {}
    for choice in lowering.choices:
        if type(choice.op) in _FUSIBLE:
            sites.setdefault((choice.scope, type(choice.op)), []).append(choice)
    caches, states = (
        [
            CacheSpec(past=str(past.name), present=str(present.name), shape=_axes(past))
            for past, present in pairs
        ]
        for pairs in (emit.caches, emit.states)
    )
    memories = [CacheSpec(past=str(each.name), present=None, shape=_axes(each)) for each in emit.memories]
    fusions = [_report(choices, target) for choices in sites.values()]
    return Lowered(model, fusions, caches, states, memories, emit.weights, emit.matrices)


def _axes(value: Value) -> tuple[int | str, ...]:
    return tuple(axis if isinstance(axis, int) else str(axis) for axis in value.shape or ())


def _typed(value: Value, kind: ops.Type) -> Value:
    if value.dtype not in (None, _ELEMENTS[kind.element]):
        raise CompilerBug(f"{value.name} is {value.dtype}")
    value.type, value.shape = ir.TensorType(_ELEMENTS[kind.element]), ir.Shape(kind.shape)
    return value


def _report(choices: list[Choice], target: Target) -> Fusion:
    """A rule that lays out blocks comes first, and the one that picks their kernel last."""
    op, kernel = choices[0].op, choices[-1].kernel
    reasons = tuple(dict.fromkeys(reason for choice in choices for reason in choice.reasons))
    notes = [choice.note for choice in choices if choice.note]
    if isinstance(op, ops.Attention) and op.padded_from:
        notes.append(f"heads padded from {op.padded_from} to {op.head_size}")
    return Fusion(
        scope=choices[0].scope,
        pattern=_FUSIBLE[type(op)],
        kernel=kernel,
        reasons=reasons or (() if kernel else (target.why_unfused,)),
        note=", ".join(notes) or None,
    )
