"""The IR graph, its verifier and its printer. A value is a name, and its type is always derived."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace

from blockc.errors import CompilerBug
from blockc.ir.ops import Bias, Op, Pattern, Type


@dataclass(frozen=True)
class Scope:
    """Where in the model a node lies. Values and ONNX nodes are named after it, as `layers.3.ffn.up`."""

    path: str = ""
    layer: int | None = None
    in_encoder: bool = False

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, path=f"{self.path}.{name}" if self.path else name)

    def __str__(self) -> str:
        stack = "encoder" if self.in_encoder else ""
        layer = "" if self.layer is None else f"layers.{self.layer}"
        return ".".join(filter(None, [stack, layer, self.path]))


@dataclass(frozen=True)
class Node:
    scope: Scope
    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    function: Scope | None = None
    """The layer whose function the node joins, once `group_layers` has run."""


@dataclass(frozen=True)
class Graph:
    name: str
    inputs: Mapping[str, Type]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    taps: Mapping[str, str]
    """The residual stream after each stage of the model. Passes keep these values, for the check to read."""

    def verify(self) -> dict[str, Type]:
        """The type of every value. Raises `CompilerBug` on a graph that is not well formed."""
        types = dict(self.inputs)
        for node in self.nodes:
            try:
                results = node.op.infer(*(types[name] for name in node.inputs))
                defined = dict(zip(node.outputs, results, strict=True))
            except KeyError as error:
                raise CompilerBug(f"{node.scope}: {error} is used before it is defined") from None
            except (CompilerBug, TypeError, ValueError) as error:
                raise CompilerBug(f"{node.scope}: {error}") from error
            if repeated := defined.keys() & types.keys():
                raise CompilerBug(f"{node.scope}: {sorted(repeated)} defined twice")
            types |= defined
        if lost := {*self.outputs, *self.taps.values()} - types.keys():
            raise CompilerBug(f"{sorted(lost)} never defined")
        return types

    def __str__(self) -> str:
        types = self.verify()

        def declare(names: tuple[str, ...]) -> str:
            return ", ".join(f"%{name}: {types[name]}" for name in names)

        def use(names: tuple[str, ...]) -> str:
            return ", ".join(f"%{name}" for name in names)

        body = [f"  {declare(node.outputs)} = {_show(node.op)}({use(node.inputs)})" for node in self.nodes]
        return "\n".join(
            [f"{self.name}({declare(tuple(self.inputs))}):", *body, f"  return {use(self.outputs)}"]
        )


def _show(value: object) -> str:
    if isinstance(value, Op | Pattern | Bias) and is_dataclass(value):
        settings = ((field.name, getattr(value, field.name)) for field in fields(value))
        shown = ", ".join(f"{name}={_show(setting)}" for name, setting in settings if setting)
        return type(value).__name__ + (f"<{shown}>" if shown else "")
    if isinstance(value, tuple):
        return f"{len(value)} x {_show(value[0])}"
    return str(list(value.shape)) if hasattr(value, "shape") else str(value)
