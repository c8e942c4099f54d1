"""Adds nodes to a graph that is being built, with the parameters that their scopes name."""

from blockc.bundle.signature import ADAPTER_IDS, BATCH
from blockc.frontend.weights import Parameters, Weight
from blockc.frontend.weights.tensors import Rows, Stacked, side_by_side
from blockc.ir import ops
from blockc.ir.graph import Node, Scope
from blockc.ir.tables import AdapterMasks
from blockc.spec import model
from blockc.spec.parameters import lora_names


class NodeBuilder:
    def __init__(self, parameters: Parameters, adapters: int) -> None:
        self.parameters = parameters
        self.inputs: dict[str, ops.Type] = {}
        self.nodes: list[Node] = []
        self.taps: dict[str, str] = {}
        self._adapter_ids = range(1, adapters + 1)
        self._shared: dict[tuple[ops.Op, tuple[str, ...]], str] = {}

    def emit(self, scope: Scope, op: ops.Op, *inputs: str) -> str:
        self.nodes.append(Node(scope, op, inputs, (str(scope),)))
        return str(scope)

    def emit_two(self, scope: Scope, second: str, op: ops.Op, *inputs: str) -> tuple[str, str]:
        outputs = str(scope), str(scope / second)
        self.nodes.append(Node(scope, op, inputs, outputs))
        return outputs

    def shared(self, scope: Scope, op: ops.Op, *inputs: str) -> str:
        """Like `emit`, but an equal node that exists already is used again."""
        if (op, inputs) not in self._shared:
            self._shared[op, inputs] = self.emit(scope, op, *inputs)
        return self._shared[op, inputs]

    def tap(self, stage: Scope, x: str) -> str:
        self.taps[str(stage)] = x
        return x

    def input(self, name: str, element: ops.Element, *axes: int | str) -> str:
        self.inputs[name] = ops.Type(element, (BATCH, *axes))
        return name

    def linear(self, module: Scope, x: str, layout: str | None, only: int | None = None) -> str:
        """Without a layout, `x` has one row for each row of the batch. `only` picks a single output."""

        def outputs(weight: Weight) -> Weight:
            return weight if only is None else Rows(weight, only, only + 1)

        scope = module if only is None else module / str(only)
        whole = self.linear_op(module)
        result = self.emit(scope, ops.Linear(outputs(whole.weight), whole.bias and outputs(whole.bias)), x)
        pairs = [
            [self.parameters.get(name) for name in lora_names(str(module), n)] for n in self._adapter_ids
        ]
        downs = tuple(down for down, _ in pairs if down)
        if not downs:
            return result
        # All switchable adapters share two thin products, and a mask keeps the ranks of each row's own.
        ids = ADAPTER_IDS
        if layout:
            ids = self.shared(Scope(f"{layout}.adapters"), ops.RowsToTokens(), ids, layout)
        lora = scope / "lora"
        table = AdapterMasks(tuple(down.shape[0] if down else 0 for down, _ in pairs))
        masks = self.shared(lora / "masks", ops.Embedding(table), ids)
        ranks = self.emit(lora / "down", ops.Linear(Stacked(downs), None), x)
        ranks = self.emit(lora / "chosen", ops.Multiply(), ranks, masks)
        update = self.emit(
            lora / "up", ops.Linear(side_by_side(outputs(up) for _, up in pairs if up), None), ranks
        )
        return self.emit(lora, ops.Add(), result, update)

    def linear_op(self, scope: Scope) -> ops.Linear:
        return ops.Linear(self.parameters[f"{scope}.weight"], self.parameters.get(f"{scope}.bias"))

    def norm(self, scope: Scope, norm: model.Norm | None, x: str) -> str:
        return self.emit(scope, self.norm_op(scope, norm), x) if norm else x

    def norm_op(self, scope: Scope, norm: model.Norm) -> ops.Norm:
        gain, bias = self.parameters[f"{scope}.weight"], self.parameters.get(f"{scope}.bias")
        return ops.Norm(norm.kind, norm.eps, gain, bias)

    def scaled(self, scope: Scope, factor: float, x: str) -> str:
        return x if factor == 1 else self.emit(scope, ops.Scale(factor), x)
