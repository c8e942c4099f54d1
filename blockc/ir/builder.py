"""From a Spec to the IR of the whole model on a padded batch: the inputs, each stack, and the head."""

import math

from blockc.bundle.signature import ADAPTER_IDS, EXPERT_IDS, FORWARD, MEMORY, SEQUENCE
from blockc.frontend.weights import Parameters, Weight
from blockc.frontend.weights.tensors import Reshaped, Rows
from blockc.ir import ops
from blockc.ir.graph import Graph, Scope
from blockc.ir.layers import StackBuilder, Stream
from blockc.ir.nodes import NodeBuilder
from blockc.ir.tables import Sinusoids
from blockc.spec import model

_FLOAT, _INDEX = ops.Element.FLOAT, ops.Element.INDEX


def build_graph(spec: model.Spec, parameters: Parameters) -> Graph:
    nodes = NodeBuilder(parameters, len(spec.adapters))
    memory = None
    if spec.encoder:
        encoder = Scope(in_encoder=True)
        x, layout = _embeddings(nodes, spec.encoder, encoder, MEMORY)
        memory = Stream(StackBuilder(nodes, spec.encoder, layout, None).build(encoder, x), layout)
    x, layout = _embeddings(nodes, spec, Scope(), SEQUENCE)
    if not memory and (names := spec.memory_input_and_mask):
        states = nodes.input(names[0], _FLOAT, MEMORY, spec.width)
        mask = nodes.input(names[1], _INDEX, MEMORY)
        memory_layout = nodes.emit(Scope("memory.padding"), ops.LayoutFromMask(), mask)
        memory = Stream(nodes.emit(Scope("memory"), ops.Pack(), states, memory_layout), memory_layout)
    stack = StackBuilder(nodes, spec, layout, memory)
    x = stack.build(Scope(), x)
    outputs = [nodes.emit(Scope("last_hidden_state"), ops.Unpack(), x, layout)]
    if stack.expert_ids:
        ids = nodes.emit(Scope("routing"), ops.ConcatIds(), *stack.expert_ids)
        outputs.append(nodes.emit(Scope(EXPERT_IDS), ops.Unpack(), ids, layout))
    if spec.head:
        outputs.append(_head(nodes, spec.head, x, layout))
    if spec.adapters:
        nodes.input(ADAPTER_IDS, _INDEX)
    return Graph(FORWARD, nodes.inputs, tuple(nodes.nodes), tuple(outputs), nodes.taps)


def _embeddings(nodes: NodeBuilder, spec: model.Spec, stack: Scope, axis: str) -> Stream:
    scope = stack / "embeddings"
    tokens = spec.embeddings

    def embed(table: str, ids: str) -> str:
        weight = nodes.parameters[f"{scope}.{table}.weight"]
        vectors = nodes.emit(scope / table, ops.Embedding(weight), ids)
        return nodes.emit(scope / table / "checked", ops.CheckIds(weight.shape[0]), vectors, ids)

    name = spec.main_input
    if spec.patches:
        padded, mask = _patches(nodes, scope, spec.patches)
    else:
        padded = nodes.input(name, _INDEX, axis) if tokens else nodes.input(name, _FLOAT, axis, spec.width)
        mask = nodes.input(spec.main_mask, _INDEX, axis)
    layout = nodes.emit(stack / "padding", ops.LayoutFromMask(), mask)
    x = nodes.emit(scope / name, ops.Pack(), padded, layout)
    if tokens:
        x = nodes.scaled(scope / "scale", tokens.scale, embed("token", x))
    if tokens and tokens.token_types:
        types = nodes.input("token_type_ids", _INDEX, axis)
        types = nodes.emit(scope / types, ops.Pack(), types, layout)
        x = nodes.emit(scope / "add_token_type", ops.Add(), x, embed("token_type", types))
    if encoding := spec.positions:
        table: Weight
        if isinstance(encoding, model.RopeFrequencies):
            table = Sinusoids(encoding, spec.limits.sequence)
        else:
            table = nodes.parameters[f"{scope}.position.weight"]
            table = Rows(table, encoding.offset, encoding.size) if encoding.offset else table
        positions = nodes.emit(scope / "position_ids", ops.Positions(), layout)
        vectors = nodes.emit(scope / "position", ops.Embedding(table), positions)
        x = nodes.emit(scope / "add_position", ops.Add(), x, vectors)
    return Stream(nodes.tap(scope, nodes.norm(scope / "norm", tokens.norm if tokens else None, x)), layout)


def _patches(nodes: NodeBuilder, scope: Scope, patches: model.Patches) -> tuple[str, str]:
    pixels = nodes.input("pixel_values", _FLOAT, patches.channels, *patches.image)
    kernel = nodes.linear_op(scope / "patch")
    width, *rest = kernel.weight.shape
    projection = ops.Linear(Reshaped(kernel.weight, (width, math.prod(rest))), kernel.bias)
    op = ops.Patches(patches.size, projection, nodes.parameters.get(f"{scope}.class_token.weight"))
    return nodes.emit_two(scope / "patch", "mask", op, pixels)


def _head(nodes: NodeBuilder, head: model.Head, x: str, layout: str) -> str:
    scope = Scope("head")
    token_layout = None if head.pool else layout
    if head.pool:
        x = nodes.emit(scope / "pool", ops.Pool(head.pool), x, layout)
    if head.dense:
        x = nodes.linear(scope / "dense", x, token_layout)
        x = nodes.emit(scope / "activation", ops.Activate(head.dense.activation), x)
        x = nodes.norm(scope / "norm", head.dense.norm, x)
    if head.normalize:
        x = nodes.emit(scope / "normalize", ops.L2Normalize(), x)
    if head.output:
        x = nodes.linear(scope / "output", x, token_layout)
        x = nodes.emit(scope / "softcap", ops.SoftCap(head.output.softcap), x) if head.output.softcap else x
    return nodes.emit(Scope(head.result), ops.ClearEmpty() if head.pool else ops.Unpack(), x, layout)
