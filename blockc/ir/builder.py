"""From a Spec to the IR: the inputs, each stack, and the head."""

import math

from blockc.bundle.signature import ADAPTER_IDS, EXPERT_IDS
from blockc.frontend.weights import Parameters, Weight
from blockc.frontend.weights.tensors import Reshaped, Rows
from blockc.ir import ops
from blockc.ir.graph import Graph
from blockc.ir.layers import Layers
from blockc.ir.tables import Sinusoids
from blockc.ir.wiring import GraphBuilder
from blockc.spec import model


def build_graph(spec: model.Spec, parameters: Parameters) -> Graph:
    wire, taps, memory = GraphBuilder(parameters, len(spec.adapters)), dict[str, str](), None
    if spec.encoder:
        memory = _embeddings(wire, spec.encoder, "encoder.", ops.MEMORY)
        encoder = Layers(wire, spec.encoder, memory[1], None, taps)
        memory = _stack(encoder, "encoder.", memory[0]), memory[1]
    x, layout = _embeddings(wire, spec, "", ops.SEQUENCE)
    if not memory and (names := spec.memory_input_and_mask):
        states = wire.declare(names[0], ops.Element.FLOAT, ops.MEMORY, spec.width)
        theirs = wire.emit(
            "memory.padding",
            ops.LayoutFromMask(),
            wire.declare(names[1], ops.Element.INDEX, ops.MEMORY),
        )
        memory = wire.emit("memory", ops.Pack(), states, theirs), theirs
    layers = Layers(wire, spec, layout, memory, taps)
    x = _stack(layers, "", x)
    outputs = [wire.emit("last_hidden_state", ops.Unpack(), x, layout)]
    if layers.expert_ids:
        numbers = wire.emit("routing", ops.ConcatIds(), *layers.expert_ids)
        outputs.append(wire.emit(EXPERT_IDS, ops.Unpack(), numbers, layout))
    if spec.head:
        outputs.append(_head(wire, spec.head, x, layout))
    if spec.adapters:
        wire.declare(ADAPTER_IDS, ops.Element.INDEX)
    return Graph(spec.name, wire.inputs, tuple(wire.nodes), tuple(outputs), taps)


def _stack(layers: Layers, prefix: str, x: str) -> str:
    layers.taps[f"{prefix}embeddings"] = x
    for index, layer in enumerate(layers.spec.layers):
        x = layers.layer(f"{prefix}layers.{index}", layer, x)
    if norm := layers.spec.final_norm:
        x = layers.taps[f"{prefix}final_norm"] = layers.wire.norm(f"{prefix}final_norm", norm, x)
    return x


def _embeddings(wire: GraphBuilder, spec: model.Spec, prefix: str, axis: str) -> tuple[str, str]:
    """The first residual stream, and its arrangement."""
    scope, tokens, index = f"{prefix}embeddings", spec.embeddings, ops.Element.INDEX

    def lookup(table: str, ids: str) -> str:
        weight = wire.parameters[f"{scope}.{table}.weight"]
        vectors = wire.emit(f"{scope}.{table}", ops.Embedding(weight), ids)
        return wire.emit(f"{scope}.{table}.checked", ops.CheckIds(weight.shape[0]), vectors, ids)

    if spec.patches:
        given, mask = _patches(wire, spec.patches)
    else:
        name = spec.main_input
        given = (
            wire.declare(name, index, axis)
            if tokens
            else wire.declare(name, ops.Element.FLOAT, axis, spec.width)
        )
        mask = wire.declare(spec.main_mask, index, axis)
    layout = wire.emit(f"{prefix}padding", ops.LayoutFromMask(), mask)
    x = wire.emit(f"{scope}.{spec.main_input}", ops.Pack(), given, layout)
    if tokens:
        x = wire.scaled(f"{scope}.scale", tokens.scale, lookup("token", x))
    if tokens and tokens.token_types:
        types = wire.emit(
            f"{scope}.token_type_ids", ops.Pack(), wire.declare("token_type_ids", index, axis), layout
        )
        x = wire.emit(f"{scope}.add_token_type", ops.Add(), x, lookup("token_type", types))
    if encoding := spec.positions:
        table: Weight
        if isinstance(encoding, model.RopeFrequencies):
            table = Sinusoids(encoding, spec.limits.sequence)
        else:
            table = wire.parameters[f"{scope}.position.weight"]
            table = Rows(table, encoding.offset, encoding.size) if encoding.offset else table
        positions = wire.emit(f"{scope}.position_ids", ops.Positions(), layout)
        x = wire.emit(
            f"{scope}.add_position",
            ops.Add(),
            x,
            wire.emit(f"{scope}.position", ops.Embedding(table), positions),
        )
    return wire.norm(f"{scope}.norm", tokens.norm if tokens else None, x), layout


def _patches(wire: GraphBuilder, patches: model.Patches) -> tuple[str, str]:
    pixels = wire.declare("pixel_values", ops.Element.FLOAT, patches.channels, *patches.image)
    kernel = wire.linear_op("embeddings.patch")
    width, *rest = kernel.weight.shape
    projection = ops.Linear(Reshaped(kernel.weight, (width, math.prod(rest))), kernel.bias)
    op = ops.Patches(patches.size, projection, wire.parameters.get("embeddings.class_token.weight"))
    return wire.emit_two("embeddings.patch", "mask", op, pixels)


def _head(wire: GraphBuilder, head: model.Head, x: str, layout: str) -> str:
    rows = None if head.pool else layout
    if head.pool:
        x = wire.emit("head.pool", ops.Pool(head.pool), x, layout)
    if head.dense:
        x = wire.emit(
            "head.activation", ops.Activate(head.dense.activation), wire.linear("head.dense", x, rows)
        )
        x = wire.norm("head.norm", head.dense.norm, x)
    if head.normalize:
        x = wire.emit("head.normalize", ops.L2Normalize(), x)
    if head.output:
        x = wire.linear("head.output", x, rows)
        x = wire.emit("head.softcap", ops.SoftCap(head.output.softcap), x) if head.output.softcap else x
    return wire.emit(head.result, ops.ClearEmpty() if head.pool else ops.Unpack(), x, layout)
