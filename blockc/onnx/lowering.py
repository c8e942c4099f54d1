"""Lowers an IR graph to an ONNX model, and writes a bundle's models."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from blockc.bundle.manifest import Fusion, StoredMatrix
from blockc.bundle.signature import DECODE
from blockc.errors import CompilerBug
from blockc.frontend.weights import Weight
from blockc.ir import Graph, Node, ops
from blockc.ir.outlining import group_layers
from blockc.ir.passes import run_passes
from blockc.onnx.builder import FLOAT, INT64, GraphBuilder, Value, is_float
from blockc.onnx.config import LoweringConfig
from blockc.onnx.conventions import INDEX_NODES, MIN_EXTERNAL_BYTES
from blockc.onnx.outlining import outline_layer
from blockc.onnx.rules import Choice, Lowering
from blockc.progress import Progress
from blockc.version import __version__

_TENSOR_SCATTER_OPSET = 24
FUSIBLE: dict[type[ops.Op], str] = {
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
    weights: Mapping[Any, Value]
    matrices: Mapping[Weight, StoredMatrix]

    @property
    def inputs(self) -> tuple[str, ...]:
        """The graph's inputs, less those that its rules had no use for."""
        return tuple(str(value.name) for value in self.model.graph.inputs)


def lower(graph: Graph, config: LoweringConfig) -> Lowered:
    """Each IR value keeps its name in the ONNX graph."""
    graph = run_passes(graph, [group_layers] if config.outlines_layers else [])
    types = graph.verify()
    opset = _TENSOR_SCATTER_OPSET if config.static_cache and graph.name == DECODE else config.opset
    emit = GraphBuilder(graph.name, opset, config.dtype)
    lowering = Lowering(emit, config.all_rules())
    values: dict[str, Any] = {name: _typed(emit, ir.Value(name=name), types[name]) for name in graph.inputs}
    emit.graph.inputs.extend(values.values())
    layers: dict[str, list[ir.Node]] = {}
    for node in graph.nodes:
        first = len(emit.graph)
        _lower_node(lowering, node, values, types, config.outlines_layers)
        if node.function:
            new = (emit.graph[at] for at in range(first - len(emit.graph), 0))
            layers.setdefault(str(node.function), []).extend(new)
    emit.graph.outputs.extend(_typed(emit, values[name], types[name]) for name in graph.outputs)

    # The check reads these inner values, so they count as outputs until the graph is final.
    inner = [*(values[name] for name in graph.taps.values()), *lowering.for_the_check.values()]
    emit.graph.outputs.extend(inner)
    # The oldest IR version that the opset allows, so that the oldest runtimes load the file.
    version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model = ir.Model(emit.graph, ir_version=version, producer_name="blockc", producer_version=__version__)
    RemoveUnusedNodesPass()(model)
    index_nodes = (str(node.name) for node in emit.graph if not is_float(node.outputs[0]))
    model.metadata_props[INDEX_NODES] = "\n".join(index_nodes)
    for layer, nodes in layers.items():
        outline_layer(emit, layer, [node for node in nodes if node.graph is not None])
    model.functions.update((each.identifier(), each) for each in emit.functions.values())
    RemoveUnusedNodesPass()(model)
    for _ in inner:
        emit.graph.outputs.pop()
    for value in [value for value in emit.graph.inputs if not value.uses()]:
        emit.graph.inputs.remove(value)  # TensorRT would warn of it, as it does of an input that it ignores
    return Lowered(model, _fusions(lowering.choices, config), emit.weights, emit.matrices)


def save(graphs: Mapping[str, Lowered], folder: Path, data_file: str, progress: Progress) -> None:
    """Write the graphs under their file names. They share one data file, written a weight at a time."""
    tensors = {
        key: value.const_value
        for lowered in graphs.values()
        for key, value in lowered.weights.items()
        if value.const_value is not None
        # A plan that is compiled from functions reads all its weights from that file, without the graph.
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


def _lower_node(
    to: Lowering, node: Node, values: dict[str, Any], types: Mapping[str, ops.Type], with_shapes: bool
) -> None:
    operands = [values[name] for name in node.inputs]
    first_cache = len(operands) - node.op.cache_count
    to.emit.scope = str(node.scope)
    to.types = [types[name] for name in node.inputs]
    to.past, to.present = operands[first_cache:], []
    results = to.lower(node.op, *operands[:first_cache])
    results = results if isinstance(results, tuple) else (results, *to.present)
    for name, result in zip(node.outputs, results, strict=True):
        values[name] = result
        if isinstance(result, Value):
            result.name = name
            result.shape = ir.Shape(types[name].shape) if with_shapes else None


def _typed(emit: GraphBuilder, value: Value, kind: ops.Type) -> Value:
    """An input or output is float32 or int64 whatever the dtype, unless it is a cache."""
    dtype = {ops.Element.FLOAT: FLOAT, ops.Element.INDEX: INT64, ops.Element.CACHE: emit.dtype}[kind.element]
    if value.dtype not in (None, dtype):
        raise CompilerBug(f"{value.name} is {value.dtype}")
    value.type, value.shape = ir.TensorType(dtype), ir.Shape(kind.shape)
    return value


def _fusions(choices: list[Choice], config: LoweringConfig) -> list[Fusion]:
    sites: dict[tuple[str, str], list[Choice]] = {}
    for choice in choices:
        if pattern := FUSIBLE.get(type(choice.op)):
            sites.setdefault((choice.scope, pattern), []).append(choice)
    fusions = []
    for (scope, pattern), own in sites.items():
        # A rule that lays out blocks comes before the rule that picks their kernel.
        kernel = own[-1].rule.kernel
        reasons = tuple(dict.fromkeys(reason for choice in own for reason in choice.reasons))
        reasons = reasons or (() if kernel else (config.why_unfused,))
        notes = [choice.rule.note for choice in own if choice.rule.note]
        if isinstance(op := own[0].op, ops.Attention) and op.padded_from:
            notes.append(f"heads padded from {op.padded_from} to {op.head_size}")
        note = ", ".join(notes) or None
        fusions.append(Fusion(scope=scope, pattern=pattern, kernel=kernel, reasons=reasons, note=note))
    return fusions
