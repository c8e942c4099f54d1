"""Cuts a graph into what is compiled by itself: each layer that recurs, and the stretches between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from blockc.onnx.conventions import LAYER, function_kind


@dataclass(frozen=True)
class Piece:
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    """The weights are among them, so that a package holds no weights."""
    outputs: Sequence[ir.Value]
    identity: object
    """Pieces with equal identities compute the same function."""


def is_weight(value: ir.Value) -> bool:
    return isinstance(value.const_value, ir.ExternalTensor)


def cut(model: ir.Model) -> list[Piece]:
    RemoveUnusedNodesPass()(model)  # those that only the check reads
    graph = model.graph
    nodes = list(graph)
    calls = Counter(node.op_identifier() for node in nodes if function_kind(node.op_type) == LAYER)
    # Every call of a layer gives all that any of them must.
    needed = {*graph.outputs, *(x for node in nodes for x in node.inputs)}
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
