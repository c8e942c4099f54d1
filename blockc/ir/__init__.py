"""The intermediate representation: what a model computes, free of any runtime."""

from blockc.ir.builder import build_graph
from blockc.ir.entries import Program, make_program
from blockc.ir.graph import Graph, Node, Scope
from blockc.ir.passes import run_passes

__all__ = ["Graph", "Node", "Program", "Scope", "build_graph", "make_program", "run_passes"]
