"""The intermediate representation: what a model computes, free of any runtime."""

from blockc.ir.graph import Graph, Node, Scope

__all__ = ["Graph", "Node", "Scope"]
