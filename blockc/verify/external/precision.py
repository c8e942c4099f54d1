"""Runs a half-precision graph in fp32: upcasts its types, and rounds each value as its real type would.

No CPU runtime computes in fp16 or bf16 faithfully. This works for any operator with an fp32 kernel.
"""

from functools import partial

import onnx_ir as ir

from blockc.backends.onnxruntime.support import schemas
from blockc.dtypes import DType
from blockc.verify.external.file import constants, float32, label, nodes

FLOAT = ir.DataType.FLOAT
HALVES = {ir.DataType(dtype.onnx_type): dtype.value for dtype in DType if dtype is not DType.FP32}
PEAK = "peak:"
"""The prefix of the extra outputs that hold each value's largest element before rounding."""

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_RESHAPES = {"Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# These operators compute nothing, so their results need no rounding.
_DATA_MOVEMENT = _RESHAPES | {"Concat", "Gather", "Slice", "Split"}


def half_values(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Few files state their inner types, and ONNX's own inference stops at ONNX Runtime's operators."""
    found = {x: x.dtype for x in model.graph.inputs if x.dtype is not None and x.dtype in HALVES}
    for value in constants(model):
        if value.const_value is not None and value.const_value.dtype in HALVES:
            found[value] = value.const_value.dtype
    _propagate(model.graph, found)
    return found


def precision_of(model: ir.Model) -> str:
    names = {HALVES[dtype] for x, dtype in half_values(model).items() if x.uses() or x.is_graph_output()}
    return next((name for name in ("bf16", "fp16") if name in names), "fp32")


def widen(model: ir.Model) -> dict[str, ir.DataType]:
    """Makes every half-precision type fp32. Returns the names of those values, with their real types."""
    halves = {str(value.name): dtype for value, dtype in half_values(model).items()}
    for value in constants(model):
        if (tensor := value.const_value) is not None and tensor.dtype in HALVES:
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.LazyTensor(partial(_upcast, tensor), FLOAT, shape, name=value.name)
    for node in nodes(model):
        for name, attribute in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attribute.value in HALVES:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
            elif attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype in HALVES:
                node.attributes[name] = ir.AttrTensor(name, _upcast(attribute.value))
    inputs = (value for graph in model.graphs() for value in graph.inputs)
    for value in [*inputs, *constants(model), *(value for node in nodes(model) for value in node.outputs)]:
        if value.dtype in HALVES:
            value.dtype = FLOAT
    return halves


def round_values(model: ir.Model, halves: dict[str, ir.DataType], peaks: bool = False) -> None:
    """In a widened graph, casts each of the values to its real type and back."""
    for graph in list(model.graphs()):
        made = [value for node in graph if node.op_type not in _DATA_MOVEMENT for value in node.outputs]
        for value in [*graph.inputs, *made]:
            if value.name not in halves or value.is_initializer():
                continue
            name = value.name
            uses, producer = list(value.uses()), value.producer()
            downcast = ir.node("Cast", [value], {"to": int(halves[name])})
            added = [downcast, ir.node("Cast", downcast.outputs, {"to": int(FLOAT)})]
            downcast.outputs[0].name = f"{name}:narrow"
            rounded = added[1].outputs[0]
            rounded.type, rounded.shape = value.type, value.shape
            for user, index in uses:
                user.replace_input_with(index, rounded)
            if producer is None:
                rounded.name = f"{name}:rounded"
                graph.insert_before(graph[0], added)
                continue
            value.name, rounded.name = f"{name}:wide", name
            if value.is_graph_output():
                graph.outputs[graph.outputs.index(value)] = rounded
            if peaks and graph is model.graph:
                added.append(ir.node("ReduceMax", [value], {"keepdims": 0}))
                added[-1].outputs[0].name = PEAK + label(producer) + f":{value.index()}"
                graph.outputs.append(added[-1].outputs[0])
            graph.insert_after(producer, added)


def _upcast(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(float32(tensor))


def _propagate(graph: ir.Graph, found: dict[ir.Value, ir.DataType]) -> None:
    for node in graph:
        stated = [
            each.value.dtype if each.type is ir.AttributeType.TENSOR else each.value
            for name, each in node.attributes.items()
            if name in _TYPE_ATTRIBUTES or each.type is ir.AttributeType.TENSOR
        ]
        bodies = [each.value for each in node.attributes.values() if each.type is ir.AttributeType.GRAPH]
        for body in bodies:
            _propagate(body, found)
        input_types, output_types = schemas().get((node.domain, node.op_type), ([], []))
        bound = {kind: found[x] for kind, x in zip(input_types, node.inputs, strict=False) if x in found}
        for at, value in enumerate(node.outputs):
            if node.op_type == "If" and bodies and at < len(bodies[0].outputs):
                dtype = found.get(bodies[0].outputs[at])
            elif stated and stated[0]:
                dtype = stated[0]
            else:
                dtype = bound.get(output_types[min(at, len(output_types) - 1)]) if output_types else None
            if half := next((each for each in (dtype, value.dtype) if each in HALVES), None):
                found[value] = ir.DataType(half)
