"""Rules, and how one is chosen: the first in the target's list whose guards raise no objection."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from blockc.errors import CompilerBug
from blockc.ir import ops
from blockc.onnx.builder import GraphBuilder

Guard = Callable[[Any], str | None]
"""Given the operator, the reason why a rule cannot or should not take it."""


@dataclass(frozen=True)
class Rule:
    op: type[ops.Op]
    emit: Callable[..., Any]
    """Takes the `Lowering`, the operator and its inputs; returns its result, or a tuple of several."""
    kernel: str | None = None
    """The fused ONNX operator that it emits, if any."""
    when: Callable[[Any], object] | None = None
    """The variants of the operator that it is for. Passing over another needs no explanation."""
    guards: tuple[Guard, ...] = ()
    note: str | None = None
    """What the fusion report says about it."""

    def unless(self, guard: Guard) -> "Rule":
        """The same rule with a further guard, for a limit of one target's kernel."""
        return replace(self, guards=(guard, *self.guards))

    def never(self, reason: str) -> "Rule":
        """The same rule, listed only so that the fusion report can say why it is not used."""
        return self.unless(lambda _: reason)


def rule(
    kernel: str | None = None,
    *guards: Guard,
    when: Callable[[Any], object] | None = None,
    note: str | None = None,
) -> Callable[[Callable[..., Any]], Rule]:
    """Make a function a rule for the operator that its parameter `op` is annotated with."""
    return lambda emit: Rule(inspect.get_annotations(emit)["op"], emit, kernel, when, guards, note)


@dataclass(frozen=True)
class Choice:
    """What one IR operator became, and why no earlier rule took it."""

    scope: str
    op: ops.Op
    kernel: str | None
    reasons: tuple[str, ...]
    note: str | None


@dataclass
class Lowering:
    emit: GraphBuilder
    rules: Sequence[Rule]
    types: Sequence[ops.Type] = ()
    """The input types of the IR node being lowered."""
    choices: list[Choice] = field(default_factory=list)

    def width(self) -> int:
        """The last axis of the node's first input."""
        return int(self.types[0].shape[-1])

    def lower(self, op: ops.Op, *inputs: Any) -> Any:
        """Emit the operator. A rule calls this too, for a part that it does not fuse."""
        reasons: list[str] = []
        for candidate in self.rules:
            if candidate.op is not type(op) or (candidate.when and not candidate.when(op)):
                continue
            objection = next(filter(None, (guard(op) for guard in candidate.guards)), None)
            if objection is None:
                self.choices.append(
                    Choice(self.emit.scope, op, candidate.kernel, tuple(reasons), candidate.note)
                )
                return candidate.emit(self, op, *inputs)
            reasons.append(f"{candidate.kernel}: {objection}")
        raise CompilerBug(f"{self.emit.scope}: no rule lowers {type(op).__name__}")
