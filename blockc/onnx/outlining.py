"""Moves nodes that have been emitted into a local function, and calls that in their place."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from blockc.onnx.builder import GraphBuilder, Value
from blockc.onnx.conventions import FUNCTIONS, LAYER, function_kind


def call(
    emit: GraphBuilder, name: str, inputs: Sequence[Value | None], body: Callable[[], Value], **settings: Any
) -> Value:
    """A kernel as a function. Its body, in standard operators, says what it computes from the `inputs`."""
    first = len(emit.graph)
    result = body()
    node = ir.node(name, inputs, settings, domain=FUNCTIONS, name=emit.unique(name))
    _outline(emit, list(emit.graph)[first:], node, [result], emit.scope)
    return node.outputs[0]


def outline_layer(emit: GraphBuilder, layer: str, nodes: Sequence[ir.Node]) -> None:
    """The layer's weights are among the function's inputs, so equal layers share one function."""
    inside = set(nodes)
    constants = set(emit.constants.values())
    inputs = dict.fromkeys(
        x for node in nodes for x in node.inputs if x and x.producer() not in inside and x not in constants
    )
    outputs = [
        x
        for node in nodes
        for x in node.outputs
        if x.is_graph_output() or any(user not in inside for user in x.consumers())
    ]
    node = ir.node(LAYER, list(inputs), domain=FUNCTIONS, num_outputs=len(outputs), name=layer)
    _outline(emit, nodes, node, outputs, layer)


def _outline(
    emit: GraphBuilder, nodes: Sequence[ir.Node], caller: ir.Node, outputs: Sequence[Value], scope: str
) -> None:
    inputs = [x or Value() for x in caller.inputs]  # an omitted input keeps its place
    body = _body(nodes, inputs, outputs, scope, emit.opset)
    key = caller.op_type, _settings(caller.attributes), _content(body)
    if key not in emit.functions:
        # Not ONNX's overloads, which ONNX Runtime 1.32 does not find from inside another function.
        earlier = sum(function_kind(each.name) == caller.op_type for each in emit.functions.values())
        name = f"{caller.op_type}_{earlier + 1}" if earlier else caller.op_type
        declared = [ir.Attr(each.name, each.type, None) for each in caller.attributes.values()]
        emit.functions[key] = ir.Function(FUNCTIONS, name, graph=body, attributes=declared)
    caller.op_type = emit.functions[key].name
    for old, new in zip(outputs, caller.outputs, strict=True):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    emit.graph.insert_after(nodes[-1], caller)
    emit.graph.remove(nodes, safe=True)
    emit.graph.opset_imports[FUNCTIONS] = 1


def _body(
    nodes: Sequence[ir.Node], inputs: Sequence[Value], outputs: Sequence[Value], scope: str, opset: int
) -> ir.Graph:
    """Names are relative to the scope. A function has no initializers, so its constants are nodes."""
    own = {x: Value(name=f"input.{at}", type=x.type, shape=x.shape) for at, x in enumerate(inputs)}
    copies: list[ir.Node] = []
    names: Counter[str] = Counter()

    def add(node: ir.Node, name: str, originals: Sequence[Value]) -> None:
        names[name] += 1
        node.name = name if names[name] == 1 else f"{name}.{names[name]}"
        for at, (old, new) in enumerate(zip(originals, node.outputs, strict=True)):
            new.name, new.type = f"{node.name}:{at}", old.type
            own[old] = new
        copies.append(node)

    for node in nodes:
        for x in node.inputs:
            if x and x not in own:
                assert x.const_value is not None, f"{node.name} reads {x.name} from outside its function"
                add(ir.node("Constant", [], {"value": ir.tensor(x.const_value.numpy())}), "Constant", [x])
        operands = [own[x] if x else None for x in node.inputs]
        attributes = list(node.attributes.values())
        copy = ir.Node(node.domain, node.op_type, operands, attributes, num_outputs=len(node.outputs))
        name = str(node.name)
        is_own = name.startswith((f"{scope}.", f"{scope}/"))
        add(copy, name[len(scope) + 1 :] if is_own else f"next_norm/{node.op_type}", node.outputs)
    opsets = {"": opset} | {node.domain: 1 for node in copies if node.domain}
    return ir.Graph([own[x] for x in inputs], [own[x] for x in outputs], nodes=copies, opset_imports=opsets)


def _content(body: ir.Graph) -> object:
    """What makes two functions equal: everything but their names."""
    values = [*body.inputs, *(x for node in body for x in node.outputs)]
    numbers: dict[Value | None, int] = {x: at for at, x in enumerate(values)}
    return (
        tuple((x.dtype, str(x.shape)) for x in body.inputs),
        tuple(
            (node.op_identifier(), _settings(node.attributes), tuple(map(numbers.get, node.inputs)))
            for node in body
        ),
        tuple(map(numbers.get, body.outputs)),
    )


def _settings(attributes: Mapping[str, ir.Attr]) -> object:
    def plain(value: Any) -> object:
        is_tensor = isinstance(value, ir.TensorProtocol)
        return (value.dtype, str(value.shape), value.tobytes()) if is_tensor else repr(value)

    return tuple((name, plain(each.value)) for name, each in attributes.items())
