"""From a stack's input to the tokens that its first layer reads."""

import math

from blockc.frontend.weights import Weight
from blockc.frontend.weights.tensors import Filled, Reshaped, Rows, Stacked
from blockc.ir import ops
from blockc.ir.folded import ResizedGrid
from blockc.ir.graph import Scope
from blockc.ir.layers import Stream
from blockc.ir.nodes import NodeBuilder
from blockc.ir.tables import Sinusoids
from blockc.spec import model

_FLOAT, _INDEX = ops.Element.FLOAT, ops.Element.INDEX


def packed_input(spec: model.Spec, stack: Scope) -> Scope:
    """The value that holds the real tokens of the main input."""
    return stack / "embeddings" / spec.main_input


def build_embeddings(nodes: NodeBuilder, spec: model.Spec, stack: Scope, axis: str) -> Stream:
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
    x = nodes.emit(packed_input(spec, stack), ops.Pack(), padded, layout)
    if tokens:
        x = nodes.scaled(scope / "scale", tokens.scale, embed("token", x))
    if tokens and tokens.token_types:
        types = nodes.input("token_type_ids", _INDEX, axis)
        types = nodes.emit(scope / types, ops.Pack(), types, layout)
        x = nodes.emit(scope / "add_token_type", ops.Add(), x, embed("token_type", types))
    if spec.positions:
        positions = nodes.emit(scope / "position_ids", ops.Positions(), layout)
        vectors = nodes.emit(
            scope / "position", ops.Embedding(_position_table(nodes, scope, spec)), positions
        )
        x = nodes.emit(scope / "add_position", ops.Add(), x, vectors)
    x = nodes.norm(scope / "norm", spec.embedding_norm, x)
    if spec.embedding_width != spec.width:
        x = nodes.linear(scope / "projection", x, layout)
    return Stream(nodes.tap(scope, x), layout)


def _position_table(nodes: NodeBuilder, scope: Scope, spec: model.Spec) -> Weight:
    """With a row for each token. A token of an image that has no position gets zeros."""
    encoding, patches = spec.positions, spec.patches
    table: Weight
    if isinstance(encoding, model.LearnedPositions):
        table = nodes.parameters[f"{scope}.position.weight"]
        table = Rows(table, encoding.offset, encoding.size) if encoding.offset else table
    else:
        assert encoding
        table = Sinusoids(encoding, spec.limits.sequence)
    resize = encoding.resize if isinstance(encoding, model.LearnedPositions) else None
    if not patches or (patches.leading == patches.leading_with_positions and not resize):
        return table
    first = patches.leading_with_positions
    grid: Weight = Rows(table, first, table.shape[0])
    if resize:
        grid = ResizedGrid(grid, patches.grid, resize is model.Resize.BICUBIC_ANTIALIASED)
    parts = Rows(table, 0, first), Filled((patches.leading - first, spec.width), 0.0), grid
    return Stacked(tuple(part for part in parts if part.shape[0]))


def _patches(nodes: NodeBuilder, scope: Scope, patches: model.Patches) -> tuple[str, str]:
    pixels = nodes.input("pixel_values", _FLOAT, patches.channels, *patches.image)
    kernel = nodes.linear_op(scope / "patch")
    width, *rest = kernel.weight.shape
    projection = ops.Linear(Reshaped(kernel.weight, (width, math.prod(rest))), kernel.bias)
    names = (f"{scope}.class_token.weight", f"{scope}.registers.weight")
    learned = tuple(nodes.parameters[name] for name in names if name in nodes.parameters)
    op = ops.Patches(patches.size, projection, Stacked(learned) if learned else None)
    return nodes.emit_two(scope / "patch", "mask", op, pixels)
