"""Passes: plain functions from a graph to an equivalent graph."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from blockc.errors import CompilerBug
from blockc.frontend.weights.tensors import PaddedBlocks, Stacked
from blockc.ir import ops
from blockc.ir.graph import Graph, Node, Scope
from blockc.quantization.matrix import Quantized, can_stack

Pass = Callable[[Graph], Graph]


def drop_padding(graph: Graph) -> Graph:
    """Let a masked graph drop its padding. Per-token operators see a shorter matrix and need no change."""
    op = ops.LayoutFromMask(drops_padding=True)
    nodes = (
        replace(node, op=op) if isinstance(node.op, ops.LayoutFromMask) else node for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def drop_unused(graph: Graph) -> Graph:
    needed = {*graph.outputs, *graph.taps.values()}
    kept = []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    inputs = {name: kind for name, kind in graph.inputs.items() if name in needed}
    return replace(graph, inputs=inputs, nodes=tuple(reversed(kept)))


def fuse_qkv(graph: Graph) -> Graph:
    """Compute query, key and value in one product, which saves short inputs two kernel launches.

    Only where splitting them again is free: the causal kernel takes them side by side, and if they are
    equally wide, the copy that lays tokens out in rows splits them too.
    """
    uses = _use_counts(graph)
    producers = {name: node for node in graph.nodes for name in node.outputs}
    replacements: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        op = node.op
        if not (isinstance(op, ops.Attention) and not op.pattern and (op.causal or op.heads == op.kv_heads)):
            continue
        layout, *names = node.inputs
        parts = [producers[name] for name in names]
        if all(uses[name] == 1 for name in names) and (fused := _one_product(node.scope / "qkv", parts)):
            replacements |= {part: [] for part in parts}
            replacements[node] = [fused, replace(node, inputs=(layout, *fused.outputs))]
    return _replaced(graph, replacements)


def fuse_gate_up(graph: Graph) -> Graph:
    """In a causal model, one product for gate and up. Steps gain more than a prompt loses by the split."""
    if not any(ops.Feature.CAUSAL in node.op.features for node in graph.nodes):
        return graph
    by_scope = {node.scope: node for node in graph.nodes}
    replacements: dict[Node, list[Node]] = {}
    for gate in (node for node in graph.nodes if node.scope.path == "ffn.gate"):
        up = by_scope[replace(gate.scope, path="ffn.up")]
        if fused := _one_product(replace(gate.scope, path="ffn.gate_up"), [gate, up]):
            split = Node(fused.scope, ops.Split(), fused.outputs, gate.outputs + up.outputs)
            replacements |= {gate: [fused, split], up: []}
    return _replaced(graph, replacements)


def _one_product(scope: Scope, parts: Sequence[Node]) -> Node | None:
    linears = [part.op for part in parts if isinstance(part.op, ops.Linear)]
    weights = tuple(each.weight for each in linears)
    biases = tuple(each.bias for each in linears if each.bias)
    are_alike = len(linears) == len(parts) and len(biases) in (0, len(parts))
    if not (are_alike and len({part.inputs for part in parts}) == 1 and can_stack(weights)):
        return None
    op = ops.Linear(Stacked(weights), Stacked(biases) if biases else None)
    return Node(scope, op, parts[0].inputs, (str(scope),))


def _replaced(graph: Graph, replacements: Mapping[Node, list[Node]]) -> Graph:
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in replacements.get(node, [node])))


def pad_heads(smallest: int, largest: int) -> Pass:
    """Bring head sizes up to a multiple of 8 within these bounds, where fused kernels need that.

    Zeros change neither scores nor results, and they go into the weights, so no copy is added.
    """

    def pad_heads(graph: Graph) -> Graph:
        replacements: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            if not isinstance(op := node.op, ops.Attention) or isinstance(op.bias, ops.Disentangled):
                continue
            size = max(smallest, -(-op.head_size // 8) * 8)
            feeders = [other for other in graph.nodes if other.outputs[0] in node.inputs[1:]]
            readers = [other for other in graph.nodes if node.outputs[0] in other.inputs]
            # Zeros would change a head's norm, and a switchable adapter's sum has no weights to hold them.
            linears = {
                other: other.op
                for other in feeders + readers
                if isinstance(other.op, ops.Linear) and not isinstance(other.op.weight, Quantized)
            }
            if op.head_size < size <= largest and len(linears) == len(feeders + readers):
                replacements[node] = [replace(node, op=replace(op, head_size=size, padded_from=op.head_size))]
                for other, linear in linears.items():
                    padded = _padded(linear, op.head_size, size, feeds=other in feeders)
                    replacements[other] = [replace(other, op=padded)]
        return _replaced(graph, replacements)

    return pad_heads


def _padded(linear: ops.Linear, old: int, new: int, feeds: bool) -> ops.Linear:
    if not feeds:
        return ops.Linear(PaddedBlocks(linear.weight, 1, old, new), linear.bias)
    bias = PaddedBlocks(linear.bias, 0, old, new) if linear.bias else None
    return ops.Linear(PaddedBlocks(linear.weight, 0, old, new), bias)


def fuse_add_norm(graph: Graph) -> Graph:
    def fuse(first: Node, second: Node) -> Node | None:
        if isinstance(first.op, ops.Add) and isinstance(second.op, ops.Norm):
            return Node(second.scope, ops.AddNorm(second.op), first.inputs, first.outputs + second.outputs)
        return None

    return _fuse_pairs(graph, fuse)


def fuse_linear_activation(graph: Graph) -> Graph:
    uses = _use_counts(graph)

    def fuse(first: Node, second: Node) -> Node | None:
        is_only_use = uses[second.inputs[0]] == 1
        if isinstance(first.op, ops.Linear) and isinstance(second.op, ops.Activate) and is_only_use:
            return Node(first.scope, ops.LinearActivate(first.op, second.op), first.inputs, second.outputs)
        return None

    return _fuse_pairs(graph, fuse)


def _use_counts(graph: Graph) -> Counter[str]:
    operands = [name for node in graph.nodes for name in node.inputs]
    return Counter([*operands, *graph.outputs, *graph.taps.values()])


def _fuse_pairs(graph: Graph, fuse: Callable[[Node, Node], Node | None]) -> Graph:
    """Offer `fuse` each one-input node with the node that feeds it. The result takes the feeder's place."""
    nodes: list[Node] = []
    producers: dict[str, int] = {}
    for node in graph.nodes:
        at = producers.get(node.inputs[0]) if len(node.inputs) == 1 else None
        if at is not None and (fused := fuse(nodes[at], node)):
            nodes[at] = fused
        else:
            producers |= dict.fromkeys(node.outputs, len(nodes))
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def run_passes(graph: Graph, passes: Iterable[Pass]) -> Graph:
    graph.verify()
    for transform in passes:
        graph = transform(graph)
        try:
            graph.verify()
        except CompilerBug as error:
            raise CompilerBug(f"after the pass {transform.__name__}: {error}") from error
    return graph
