"""Prepares a graph for a compiler of kernels, so that equal layers become equal functions."""

from dataclasses import replace

from blockc.ir import ops
from blockc.ir.graph import Graph, Node, Scope

_INDEXING = (ops.LayoutFromMask, ops.DecodeLayout, ops.PackedLayout, ops.Attach, ops.RowsToTokens)


def group_layers(graph: Graph) -> Graph:
    """Mark each layer's nodes, and give each layer its own copy of the index arithmetic that it needs.

    Only activations then pass between layers, and indices are computed inside the kernels that use them.
    """
    indexing: dict[str, Node] = {}
    nodes: list[Node] = []
    copies: dict[tuple[int, str], str] = {}
    layer: Scope | None = None
    group = 0

    def local(name: str) -> str:
        if name in indexing and (group, name) not in copies:
            original = indexing[name]
            scope = original.scope
            if layer or name in copies.values():
                scope = (layer or Scope(f"part.{group}")) / f"indices.{name}"
            copies[group, name] = str(scope)
            nodes.append(Node(scope, original.op, tuple(map(local, original.inputs)), (str(scope),), layer))
        return copies.get((group, name), name)

    for node in graph.nodes:
        is_adapter_mask = isinstance(node.op, ops.Embedding) and node.inputs[0] in indexing
        if is_adapter_mask or isinstance(node.op, _INDEXING):
            indexing[node.outputs[0]] = node
            continue
        owner = None if node.scope.layer is None else replace(node.scope, path="")
        # A layer's first norm stays with the layer before, whose last addition it fuses with.
        if owner != layer and not isinstance(node.op, ops.Norm | ops.AddNorm | ops.Select | ops.Pack):
            layer = owner
            group += 1
        nodes.append(replace(node, inputs=tuple(map(local, node.inputs)), function=layer))
    return replace(graph, nodes=tuple(nodes))
