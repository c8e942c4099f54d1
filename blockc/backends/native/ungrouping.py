"""The one rewrite of the stored IR before it is scheduled."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from blockc.ir import Node, ops


def ungrouped(nodes: tuple[Node, ...]) -> Iterator[Node]:
    """Undoes the groups that were made for ONNX Runtime's kernels, and puts the layouts first."""
    splits = {node.inputs[0]: node for node in nodes if isinstance(node.op, ops.Split)}
    for node in sorted(nodes, key=lambda node: not isinstance(node.op, ops.PackedLayout)):
        op = node.op
        if isinstance(op, ops.AddNorm):
            yield replace(node, op=ops.Add(), outputs=node.outputs[:1])
            yield replace(node, op=op.norm, inputs=node.outputs[:1], outputs=node.outputs[1:])
        elif isinstance(op, ops.LinearActivate):
            product = (f"{node.outputs[0]}.product",)
            yield replace(node, op=op.linear, outputs=product)
            yield replace(node, op=op.activate, inputs=product)
        elif isinstance(op, ops.Linear) and (split := splits.get(node.outputs[0])):
            half = op.weight.shape[0] // 2
            weight: Any = op.weight
            bias: Any = op.bias
            for start, name in zip((0, half), split.outputs, strict=True):
                part = ops.Linear(weight.rows(start, start + half), bias and bias.rows(start, start + half))
                yield replace(node, op=part, outputs=(name,))
        elif not isinstance(op, ops.Split):
            yield node
