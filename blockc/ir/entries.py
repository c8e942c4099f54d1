"""From a model's whole graph, the graphs that an engine runs. They use the same weights."""

from dataclasses import replace

from blockc.backends.runner import MEMORY_LENGTHS, PAST_LENGTHS, READ, READ_ALL, TOKENS
from blockc.ir import ops
from blockc.ir.graph import Graph, Node
from blockc.ir.passes import drop_unused
from blockc.spec.model import Pooling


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

    def resumed(node: Node) -> Node:
        match node.op:
            case ops.LayoutFromMask():
                return replace(node, op=ops.DecodeLayout(), inputs=(TOKENS, PAST_LENGTHS))
            case ops.Pack():
                return replace(node, inputs=(TOKENS, *node.inputs[1:]))
            case ops.Attach():
                return replace(node, inputs=(node.inputs[0], MEMORY_LENGTHS))
            case ops.TokenMixer():
                op = replace(node.op, cache=ops.Cache(_layer(node), capacity))
                return replace(node, op=op, inputs=node.inputs[: 2 if _reads_memory(node) else None])
            case ops.Unpack():
                return replace(node, op=ops.Output(), inputs=node.inputs[:1])
        return node

    taps = {stage: name for stage, name in graph.taps.items() if not stage.startswith("encoder.")}
    selected = _only_where_read([*map(resumed, nodes)], READ)
    return drop_unused(Graph(graph.name, {**inputs, **graph.inputs}, selected, graph.outputs, taps))


def reading_graph(graph: Graph) -> Graph | None:
    """For a head that reads one token of a row: the graph, with a switch to compute its end there only."""
    pool = next((node for node in graph.nodes if isinstance(node.op, ops.Pool)), None)
    if not (pool and isinstance(pool.op, ops.Pool)) or pool.op.kind is Pooling.MEAN:
        return None
    if any(isinstance(node.op, ops.MoE) for node in graph.nodes):
        return None  # their choices are an output at every token
    whole, names = pool.inputs[1], ("padding.read", "padding.slots")
    narrow = Node("padding", ops.Narrow(last=pool.op.kind is Pooling.LAST), (whole, READ_ALL), names)
    nodes = [
        replace(node, inputs=(node.inputs[0], names[0]))
        if isinstance(node.op, ops.Unpack | ops.Pool | ops.ClearEmpty)
        else node
        for node in graph.nodes
    ]
    nodes.insert(1 + next(at for at, node in enumerate(nodes) if whole in node.outputs), narrow)
    inputs = {**graph.inputs, READ_ALL: ops.Type(ops.Element.INDEX, (1,))}
    return replace(graph, inputs=inputs, nodes=_only_where_read(nodes, names[1]))


def _only_where_read(nodes: list[Node], slots: str) -> tuple[Node, ...]:
    """No token affects another after the last attention, so only those that are read go on from there."""
    end = 1 + max(at for at, node in enumerate(nodes) if isinstance(node.op, ops.TokenMixer))
    body = nodes[:end] + [node for node in nodes[end:] if isinstance(node.op, ops.RowsToTokens)]
    tail = [node for node in nodes[end:] if not isinstance(node.op, ops.RowsToTokens)]
    used = {name for node in tail for name in node.inputs}
    made = (name for node in body if not isinstance(node.op, ops.Narrow) for name in node.outputs)
    selected = {name: f"{name}.read" for name in made if name in used}
    selects = [Node(new, ops.Select(), (name, slots), (new,)) for name, new in selected.items()]
    tail = [replace(node, inputs=tuple(selected.get(name, name) for name in node.inputs)) for node in tail]
    return *body, *selects, *tail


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
