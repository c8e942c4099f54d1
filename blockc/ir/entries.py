"""From the whole model's graph to a program: the entries that an engine runs, over the same weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from blockc.bundle import signature
from blockc.bundle.signature import (
    BATCH,
    DECODE,
    ENCODE,
    FORWARD,
    KEY_BLOCKS,
    MEMORY_LENGTHS,
    PAST_LENGTHS,
    READ,
    TOKENS,
)
from blockc.ir import ops
from blockc.ir.graph import Graph, Node, Scope
from blockc.ir.passes import drop_unused
from blockc.kinds import Pooling
from blockc.spec.model import Spec

_READ_TYPE = ops.indices(signature.READS)
_PARTS = ("key", "value")


@dataclass(frozen=True)
class Program:
    entries: Mapping[str, Graph]
    """What an engine runs. No entry sees padding."""
    exports: Mapping[str, Graph]
    """Graphs that take a padded batch and its mask, for runtimes that run without blockc."""

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.entries.values()))


def make_program(spec: Spec, graph: Graph, static_cache: bool, max_keys: int | None = None) -> Program:
    """With `static_cache`, every KV cache has room for `limits.sequence`. Otherwise each caller chooses.

    If a cache is longer than `max_keys`, each call says how much of it is in use.
    """
    if not spec.generates:
        return Program({FORWARD: _packed(_pooling_at_reads(graph))}, {FORWARD: graph})
    limit = spec.limits.sequence
    decode = _decode(graph, limit if static_cache else "capacity", limit > (max_keys or limit))
    if not spec.encoder:
        return Program({DECODE: decode}, {FORWARD: graph})
    encode = _encode(graph)
    return Program({ENCODE: _packed(encode), DECODE: decode}, {FORWARD: graph, ENCODE: encode})


def _packed(graph: Graph) -> Graph:
    """The caller drops the padding and states the layout, and gets results for real tokens only."""
    inputs = dict(graph.inputs)
    nodes: list[Node] = []
    renamed: dict[str, str] = {}
    for node in graph.nodes:
        source = node.inputs[0]
        if isinstance(node.op, ops.LayoutFromMask):
            axis = inputs[source].shape[1] if source in inputs else signature.SEQUENCE  # an image has no mask
            layout = {name: ops.indices(size) for name, size in signature.layout_inputs(axis).items()}
            inputs |= layout
            nodes.append(replace(node, op=ops.PackedLayout(), inputs=tuple(layout)))
        elif isinstance(node.op, ops.Pack) and source in inputs:
            _, axis, *width = inputs[source].shape
            inputs[source] = replace(inputs[source], shape=(signature.token_axis(axis), *width))
            if width:
                nodes.append(replace(node, op=ops.Input(), inputs=(source,)))
            else:
                renamed[node.outputs[0]] = source
        else:
            nodes.append(_as_output(node) if isinstance(node.op, ops.Unpack) else node)
    return drop_unused(replace(graph, inputs=inputs, nodes=_renamed(nodes, renamed)))


def _pooling_at_reads(graph: Graph) -> Graph:
    """A head that pools one token needs the end of the model only there, so the caller says what it reads."""
    ends = (ops.Pool(Pooling.FIRST), ops.Pool(Pooling.LAST))
    pool = next((node.op for node in graph.nodes if node.op in ends and len(node.inputs) == 2), None)
    has_experts = any(isinstance(node.op, ops.MoE) for node in graph.nodes)  # they report at every token
    if not isinstance(pool, ops.Pool) or has_experts:
        return graph
    pooled = signature.LAST_READS if pool.kind is Pooling.LAST else signature.FIRST_READS
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op is pool:
            token = node.scope / "token"
            nodes.append(Node(token, ops.Select(), (node.inputs[0], pooled), (str(token),)))
            nodes.append(replace(node, op=ops.Output(), inputs=(str(token),)))
        else:
            nodes.append(_as_output(node) if isinstance(node.op, ops.Unpack) else node)
    inputs = {**graph.inputs, READ: _READ_TYPE, pooled: ops.indices(BATCH)}
    return replace(graph, inputs=inputs, nodes=_only_where_read(nodes))


def _encode(graph: Graph) -> Graph:
    """The encoder, and the keys and values that each cross-attention makes of its result."""
    nodes = graph.nodes
    layout = next(n.outputs[0] for n in nodes if isinstance(n.op, ops.LayoutFromMask) and n.scope.in_encoder)
    results = [
        Node(Scope(name), ops.Unpack(), (projection, layout), (name,))
        for node in filter(_is_cross_attention, nodes)
        for name, projection in zip(_cache_names("memory", node), node.inputs[2:], strict=True)
    ]
    outputs = tuple(node.outputs[0] for node in results)
    return drop_unused(
        Graph(ENCODE, graph.inputs, (*nodes, *results), outputs, _taps(graph, in_encoder=True))
    )


def _decode(graph: Graph, capacity: int | str, is_long: bool) -> Graph:
    """New tokens and the caches go in. The logits that are read and the updated caches come out."""
    inputs = {
        TOKENS: ops.indices(BATCH, signature.SEQUENCE),
        PAST_LENGTHS: ops.indices(BATCH),
        READ: _READ_TYPE,
        MEMORY_LENGTHS: ops.indices(BATCH),
        KEY_BLOCKS: ops.indices(KEY_BLOCKS),
        **graph.inputs,
    }
    layout = (TOKENS, PAST_LENGTHS, KEY_BLOCKS) if is_long else (TOKENS, PAST_LENGTHS)
    outputs = list(graph.outputs)

    def for_decoding(node: Node) -> Node:
        match node.op:
            case ops.LayoutFromMask():
                return replace(node, op=ops.DecodeLayout(), inputs=layout)
            case ops.Pack():
                return replace(node, inputs=(TOKENS, *node.inputs[1:]))
            case ops.Attach():
                return replace(node, inputs=(node.inputs[0], MEMORY_LENGTHS))
            case ops.TokenMixer():
                pasts, presents = _caches(node, node.op, capacity)
                inputs.update(pasts)
                outputs.extend(presents)
                operands = node.inputs[:2] if _is_cross_attention(node) else node.inputs
                return Node(
                    node.scope, replace(node.op, cached=True), (*operands, *pasts), (*node.outputs, *presents)
                )
            case ops.Unpack():
                return _as_output(node)
        return node

    nodes = _only_where_read([for_decoding(node) for node in graph.nodes if not node.scope.in_encoder])
    return drop_unused(Graph(DECODE, inputs, nodes, tuple(outputs), _taps(graph, in_encoder=False)))


def _caches(node: Node, op: ops.TokenMixer, capacity: int | str) -> tuple[dict[str, ops.Type], list[str]]:
    """The caches that the node takes, and the names of those that it gives back."""
    if isinstance(op, ops.LinearAttention):
        state = ops.Type(ops.Element.FLOAT, (BATCH, op.kv_heads, op.head_size, op.head_size + 1))
        return {f"past_state.{node.scope.layer}": state}, [f"present_state.{node.scope.layer}"]
    length = signature.MEMORY if _is_cross_attention(node) else capacity
    cache = ops.Type(ops.Element.CACHE, (BATCH, op.kv_heads, length, op.head_size))
    if _is_cross_attention(node):
        return dict.fromkeys(_cache_names("memory", node), cache), []
    return dict.fromkeys(_cache_names("past_key_values", node), cache), _cache_names("present", node)


def _only_where_read(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """No token affects another after the last attention, so only those that are read go on from there."""
    end = 1 + max(at for at, node in enumerate(nodes) if isinstance(node.op, ops.TokenMixer))
    body = [*nodes[:end], *(node for node in nodes[end:] if isinstance(node.op, ops.RowsToTokens))]
    tail = [node for node in nodes[end:] if not isinstance(node.op, ops.RowsToTokens)]
    used = {name for node in tail for name in node.inputs}
    per_token = (
        name for node in body if not isinstance(node.op, ops.LayoutFromMask) for name in node.outputs
    )
    selected = {name: f"{name}.read" for name in per_token if name in used}
    selects = [Node(Scope(new), ops.Select(), (name, READ), (new,)) for name, new in selected.items()]
    return *body, *selects, *_renamed(tail, selected)


def _as_output(unpack: Node) -> Node:
    return replace(unpack, op=ops.Output(), inputs=unpack.inputs[:1])


def _renamed(nodes: Iterable[Node], names: Mapping[str, str]) -> tuple[Node, ...]:
    return tuple(replace(node, inputs=tuple(names.get(name, name) for name in node.inputs)) for node in nodes)


def _taps(graph: Graph, in_encoder: bool) -> dict[str, str]:
    own = {name for node in graph.nodes if node.scope.in_encoder == in_encoder for name in node.outputs}
    return {stage: name for stage, name in graph.taps.items() if name in own}


def _cache_names(prefix: str, node: Node) -> list[str]:
    return [f"{prefix}.{node.scope.layer}.{part}" for part in _PARTS]


def _is_cross_attention(node: Node) -> bool:
    return ops.Feature.CROSS in node.op.features
