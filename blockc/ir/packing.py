"""A graph as a compiler of kernels needs it: no shape depends on a value, and equal layers look alike."""

import re
from dataclasses import replace

from blockc.backends.runner import LAYOUT
from blockc.ir import ops
from blockc.ir.graph import Graph, Node
from blockc.ir.passes import drop_unused

_INDEXING = (ops.LayoutFromMask, ops.DecodeLayout, ops.PackedLayout, ops.Attach, ops.RowsToTokens)


def packed_graph(graph: Graph) -> Graph:
    """The caller says where the real tokens lie, and gets results for those alone."""
    types, inputs = graph.verify(), dict(graph.inputs)

    def packed(node: Node) -> Node:
        if isinstance(node.op, ops.Unpack):
            return replace(node, op=ops.Output(), inputs=node.inputs[:1])
        if not isinstance(node.op, ops.LayoutFromMask):
            return node
        axis = types[node.inputs[0]].shape[1]
        names = tuple(f"{axis}.{part}" for part in LAYOUT)
        sizes = *[ops.BATCH] * 2, *[f"{axis}_tokens"] * 3, axis
        inputs.update(
            {name: ops.Type(ops.Element.INDEX, (size,)) for name, size in zip(names, sizes, strict=True)}
        )
        return replace(node, op=ops.PackedLayout(), inputs=names)

    return drop_unused(replace(graph, nodes=tuple(map(packed, graph.nodes)), inputs=inputs))


def part_layers(graph: Graph) -> Graph:
    """Mark each layer's nodes, and give each its own copy of the index arithmetic that it needs.

    Only activations then pass between layers, and indices are computed inside the kernels that use them.
    """
    indexing: dict[str, Node] = {}
    nodes: list[Node] = []
    layer, part = None, 0
    copies: dict[tuple[int, str], str] = {}

    def local(name: str) -> str:
        if name in indexing and (part, name) not in copies:
            original, is_first = indexing[name], not layer and name not in copies.values()
            scope = original.scope if is_first else f"{layer or f'part.{part}'}.indices.{original.scope}"
            new = copies[part, name] = name if is_first else scope
            nodes.append(Node(scope, original.op, tuple(map(local, original.inputs)), (new,), layer))
        return copies.get((part, name), name)

    for node in graph.nodes:
        if isinstance(node.op, _INDEXING) or (
            isinstance(node.op, ops.Embedding) and node.inputs[0] in indexing
        ):
            indexing[node.outputs[0]] = node
            continue
        match = re.match(r"(encoder\.)?layers\.\d+", node.scope)
        owner = match[0] if match else None
        # A layer's first norm stays with the one before, whose last addition it fuses with.
        if owner != layer and not isinstance(node.op, ops.Norm | ops.AddNorm | ops.Select):
            layer, part = owner, part + 1
        nodes.append(replace(node, inputs=tuple(map(local, node.inputs)), layer=layer))
    return replace(graph, nodes=tuple(nodes))
