"""From a decoder's graph, the graph of one step: new tokens in, the cache updated, chosen logits out."""

from dataclasses import replace

from blockc.engines import PAST_LENGTHS, READ, TOKENS
from blockc.ir import ops
from blockc.ir.graph import Graph, Node


def step_graph(graph: Graph, capacity: int | None) -> Graph:
    """It uses the same weights. `capacity` fixes the caches' length, for a runtime that needs that."""
    inputs = {
        TOKENS: graph.inputs["input_ids"],
        PAST_LENGTHS: ops.Type(ops.Element.INDEX, (ops.BATCH,)),
        READ: ops.Type(ops.Element.INDEX, (ops.READS,)),
    }
    attentions = [node for node in graph.nodes if isinstance(node.op, ops.Attention)]
    end = graph.nodes.index(attentions[-1]) + 1

    def resumed(node: Node) -> Node:
        match node.op:
            case ops.Arrange():
                return replace(node, op=ops.Resume(), inputs=(TOKENS, PAST_LENGTHS))
            case ops.Pack():
                return replace(node, inputs=(TOKENS, *node.inputs[1:]))
            case ops.Attention():
                return replace(node, op=replace(node.op, cache=ops.Cache(attentions.index(node), capacity)))
            case ops.Unpack():
                return replace(node, op=ops.Output(), inputs=node.inputs[:1])
        return node

    body, tail = [*map(resumed, graph.nodes[:end])], [*map(resumed, graph.nodes[end:])]
    # No token affects another after the last attention, so only those that are read go on from there.
    used = {name for node in tail for name in node.inputs}
    selected = {name: f"{name}.read" for node in body for name in node.outputs if name in used}
    selects = [Node(new, ops.Select(), (name, READ), (new,)) for name, new in selected.items()]
    tail = [replace(node, inputs=tuple(selected.get(name, name) for name in node.inputs)) for node in tail]
    return replace(graph, inputs=inputs, nodes=(*body, *selects, *tail))
