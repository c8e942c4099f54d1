"""Cuts a graph into what is compiled by itself: each layer that recurs, and the stretches between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import onnx_ir as ir

from blockc.onnx.conventions import LAYER, function_kind


@dataclass(frozen=True)
class Piece:
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    """Weights among them, so that a package holds none."""
    outputs: Sequence[ir.Value]
    identity: object
    """Pieces with the same one compute the same function."""


def is_weight(value: ir.Value) -> bool:
    return isinstance(value.const_value, ir.ExternalTensor)


def cut(graph: ir.Graph) -> list[Piece]:
    needed: set[ir.Value | None] = set(graph.outputs)
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
    nodes = [node for node in graph if needed.intersection(node.outputs)]
    calls = Counter(node.op_identifier() for node in nodes if function_kind(node.op_type) == LAYER)
    # Every call of a layer gives all that any of them must.
    given = {(node.op_identifier(), at) for node in nodes for at, x in enumerate(node.outputs) if x in needed}

    pieces = []
    for layer, group in groupby(nodes, lambda node: node if calls[node.op_identifier()] > 1 else None):
        own = list(group)
        made = [x for node in own for x in node.outputs]
        inputs = [x for node in own for x in node.inputs if x and (x.const_value is None or is_weight(x))]
        read_later = {*graph.outputs, *(x for node in nodes[nodes.index(own[-1]) + 1 :] for x in node.inputs)}
        outputs = [
            x
            for at, x in enumerate(made)
            if ((layer.op_identifier(), at) in given if layer else x in read_later)
        ]
        inside = set(made)
        inputs = [x for x in dict.fromkeys(inputs) if x not in inside]
        pieces.append(Piece(own, inputs, outputs, layer.op_identifier() if layer else own[0]))
    return pieces
