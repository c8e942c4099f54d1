"""Nodes for a graph that is being built, with the parameters that their scopes name."""

from blockc.bundle.signature import ADAPTER_IDS
from blockc.frontend.weights import Parameters
from blockc.frontend.weights.tensors import Stacked, side_by_side
from blockc.ir import ops
from blockc.ir.graph import Node
from blockc.ir.tables import Switches
from blockc.spec import model
from blockc.spec.parameters import lora_names


class GraphBuilder:
    def __init__(self, parameters: Parameters, adapters: int) -> None:
        self.parameters, self._adapters = parameters, range(1, adapters + 1)
        self.inputs: dict[str, ops.Type] = {}
        self.nodes: list[Node] = []
        self._shared: dict[tuple[ops.Op, tuple[str, ...]], str] = {}

    def emit(self, scope: str, op: ops.Op, *inputs: str) -> str:
        self.nodes.append(Node(scope, op, inputs, (scope,)))
        return scope

    def emit_two(self, scope: str, second: str, op: ops.Op, *inputs: str) -> tuple[str, str]:
        self.nodes.append(Node(scope, op, inputs, (scope, f"{scope}.{second}")))
        return scope, f"{scope}.{second}"

    def shared(self, scope: str, op: ops.Op, *inputs: str) -> str:
        """Emitted at its first use only."""
        if (op, inputs) not in self._shared:
            self._shared[op, inputs] = self.emit(scope, op, *inputs)
        return self._shared[op, inputs]

    def declare(self, name: str, element: ops.Element, *axes: int | str) -> str:
        self.inputs[name] = ops.Type(element, (ops.BATCH, *axes))
        return name

    def linear(self, scope: str, x: str, layout: str | None) -> str:
        """Without an arrangement, `x` has one row for each of the batch."""
        result = self.emit(scope, self.linear_op(scope), x)
        pairs = [
            [self.parameters.get(name) for name in lora_names(scope, number)] for number in self._adapters
        ]
        downs, ups = tuple(down for down, _ in pairs if down), [up for _, up in pairs if up]
        if not downs:
            return result
        # All adapters share two thin products, and each row keeps the ranks of its own.
        ids = (
            self.shared(f"{layout}.adapters", ops.RowsToTokens(), ADAPTER_IDS, layout)
            if layout
            else ADAPTER_IDS
        )
        table = Switches(tuple(down.shape[0] if down else 0 for down, _ in pairs))
        switches = self.shared(f"{scope}.lora.switches", ops.Embedding(table), ids)
        ranks = self.emit(f"{scope}.lora.down", ops.Linear(Stacked(downs), None), x)
        ranks = self.emit(f"{scope}.lora.chosen", ops.Multiply(), ranks, switches)
        update = self.emit(f"{scope}.lora.up", ops.Linear(side_by_side(ups), None), ranks)
        return self.emit(f"{scope}.lora", ops.Add(), result, update)

    def linear_op(self, scope: str) -> ops.Linear:
        return ops.Linear(self.parameters[f"{scope}.weight"], self.parameters.get(f"{scope}.bias"))

    def norm(self, scope: str, norm: model.Norm | None, x: str) -> str:
        return self.emit(scope, self.norm_op(scope, norm), x) if norm else x

    def norm_op(self, scope: str, norm: model.Norm) -> ops.Norm:
        gain, bias = self.parameters[f"{scope}.weight"], self.parameters.get(f"{scope}.bias")
        return ops.Norm(norm.kind, norm.eps, gain, bias)

    def scaled(self, scope: str, factor: float, x: str) -> str:
        return x if factor == 1 else self.emit(scope, ops.Scale(factor), x)
