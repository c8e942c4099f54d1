"""The intermediate representation: what a model computes, free of any runtime."""

from blockc.ir.builder import build_graph
from blockc.ir.entries import encoder_graph, reading_graph, step_graph
from blockc.ir.graph import Graph, Node
from blockc.ir.packing import packed_graph, part_layers
from blockc.ir.passes import run_passes

__all__ = [
    "Graph",
    "Node",
    "build_graph",
    "encoder_graph",
    "packed_graph",
    "part_layers",
    "reading_graph",
    "run_passes",
    "step_graph",
]
