"""From a decoder's whole graph, the graphs that generation runs. They use the same weights."""

from dataclasses import replace

from blockc.engines import MEMORY_LENGTHS, PAST_LENGTHS, READ, TOKENS
from blockc.ir import ops
from blockc.ir.graph import Graph, Node
from blockc.ir.passes import drop_unused


def step_graph(graph: Graph, capacity: int | None) -> Graph:
    """New tokens in, the caches updated, chosen logits out. `capacity` fixes the caches' length."""
    numbers = ops.Type(ops.Element.INDEX, (ops.BATCH,))
    inputs = {
        TOKENS: ops.Type(ops.Element.INDEX, (ops.BATCH, ops.SEQUENCE)),
        PAST_LENGTHS: numbers,
        READ: ops.Type(ops.Element.INDEX, (ops.READS,)),
        MEMORY_LENGTHS: numbers,
    }
    nodes = [node for node in graph.nodes if not node.scope.startswith("encoder.")]
    end = 1 + max(at for at, node in enumerate(nodes) if isinstance(node.op, ops.Mixer))

    def resumed(node: Node) -> Node:
        match node.op:
            case ops.Arrange():
                return replace(node, op=ops.Resume(), inputs=(TOKENS, PAST_LENGTHS))
            case ops.Pack():
                return replace(node, inputs=(TOKENS, *node.inputs[1:]))
            case ops.Attach():
                return replace(node, inputs=(node.inputs[0], MEMORY_LENGTHS))
            case ops.Mixer():
                op = replace(node.op, cache=ops.Cache(_layer(node), capacity))
                return replace(node, op=op, inputs=node.inputs[: 2 if _reads_memory(node) else None])
            case ops.Unpack():
                return replace(node, op=ops.Output(), inputs=node.inputs[:1])
        return node

    body, tail = [*map(resumed, nodes[:end])], [*map(resumed, nodes[end:])]
    # No token affects another after the last attention, so only those that are read go on from there.
    body += [node for node in tail if isinstance(node.op, ops.Spread)]
    tail = [node for node in tail if not isinstance(node.op, ops.Spread)]
    used = {name for node in tail for name in node.inputs}
    selected = {name: f"{name}.read" for node in body for name in node.outputs if name in used}
    selects = [Node(new, ops.Select(), (name, READ), (new,)) for name, new in selected.items()]
    tail = [replace(node, inputs=tuple(selected.get(name, name) for name in node.inputs)) for node in tail]
    taps = {stage: name for stage, name in graph.taps.items() if not stage.startswith("encoder.")}
    return drop_unused(
        Graph(graph.name, {**inputs, **graph.inputs}, (*body, *selects, *tail), graph.outputs, taps)
    )


def encoder_graph(graph: Graph) -> Graph:
    """The encoder, and the keys and values that each layer of the decoder makes of its result."""
    unpacked = [
        Node(name, ops.Unpack(), (projection, "encoder.padding"), (name,))
        for node in filter(_reads_memory, graph.nodes)
        for part, projection in zip(("key", "value"), node.inputs[2:], strict=True)
        for name in [f"memory.{_layer(node)}.{part}"]
    ]
    taps = {stage: name for stage, name in graph.taps.items() if stage.startswith("encoder.")}
    outputs = tuple(node.scope for node in unpacked)
    return drop_unused(Graph(graph.name, graph.inputs, (*graph.nodes, *unpacked), outputs, taps))


def _reads_memory(node: Node) -> bool:
    return isinstance(node.op, ops.Attention) and node.op.keys is ops.Keys.MEMORY


def _layer(node: Node) -> int:
    return int(node.scope.split(".")[1])
