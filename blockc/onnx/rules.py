"""Rules, and how one is chosen: the first in the backend's list that has no objection to the operator."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from blockc.errors import CompilerBug
from blockc.ir import ops
from blockc.onnx.builder import GraphBuilder, Value

Guard = Callable[[Any], str | None]
"""Given the operator, the reason why a rule cannot or should not take it."""

DELEGATES = None
"""In place of `supports`, for a rule that hands the operator on to another with all its features."""


@dataclass(frozen=True)
class Rule:
    op: type[ops.Op]
    emit: Callable[..., Any]
    """Takes the `Lowering`, the operator and its inputs; returns its result, or a tuple of several."""
    kernel: str | None = None
    """The fused ONNX operator that the rule emits, if any."""
    guards: tuple[Guard, ...] = ()
    supports: Collection[str] | None = ()
    """The features that the rule implements. It declines an operator that has any other."""
    when: Callable[[Any], object] | None = None
    """The variants of the operator that the rule is meant for. Passing over another needs no explanation."""
    note: str | None = None
    """What the fusion report says about the rule."""

    def unless(self, guard: Guard) -> "Rule":
        """The same rule with a further guard, for a limit of one backend's kernel."""
        return replace(self, guards=(guard, *self.guards))

    def never(self, reason: str) -> "Rule":
        """The same rule, listed only so that the fusion report can say why it is not used."""
        return self.unless(lambda _: reason)

    def objection(self, op: ops.Op) -> str | None:
        lacking = [] if self.supports is DELEGATES else sorted(op.features.difference(self.supports))
        guarded = next(filter(None, (guard(op) for guard in self.guards)), None)
        return guarded or (f"has no {' or '.join(lacking)}" if lacking else None)


def rule(kernel: str | None = None, *guards: Guard, **options: Any) -> Callable[[Callable[..., Any]], Rule]:
    """Make a function a rule for the operator that its parameter `op` is annotated with."""
    return lambda emit: Rule(inspect.get_annotations(emit)["op"], emit, kernel, guards, **options)


@dataclass(frozen=True)
class Choice:
    """The rule that took an operator, and why no earlier rule did."""

    scope: str
    op: ops.Op
    rule: Rule
    reasons: tuple[str, ...]


@dataclass
class Lowering:
    emit: GraphBuilder
    rules: Sequence[Rule]
    types: Sequence[ops.Type] = ()
    """The input types of the IR node being lowered."""
    past: Sequence[Value] = ()
    """That node's caches. Its rule puts their updated values in `present`."""
    present: Sequence[Value] = ()
    choices: list[Choice] = field(default_factory=list)
    shared: dict[object, Any] = field(default_factory=dict)
    """Values that a rule has emitted once, for several nodes to use."""
    for_the_check: dict[str, Value] = field(default_factory=dict)
    """Values that stay in the graph under these names, even if no output needs them."""

    def width(self) -> int:
        """The last axis of the node's first input."""
        return int(self.types[0].shape[-1])

    def lower(self, op: ops.Op, *inputs: Any) -> Any:
        """Emit the operator. A rule calls this too, for a part that it does not fuse."""
        reasons: list[str] = []
        for candidate in self.rules:
            if not isinstance(op, candidate.op) or (candidate.when and not candidate.when(op)):
                continue
            if (objection := candidate.objection(op)) is None:
                self.choices.append(Choice(self.emit.scope, op, candidate, tuple(reasons)))
                return candidate.emit(self, op, *inputs)
            reasons.append(f"{candidate.kernel or 'its decomposition'}: {objection}")
        raise CompilerBug("; ".join([f"{self.emit.scope}: no rule lowers {type(op).__name__}", *reasons]))
