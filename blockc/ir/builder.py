"""From a Spec to the IR. Norm placement and gating are only wiring, and end here."""

from collections.abc import Callable

from blockc.ir import ops
from blockc.ir.graph import Graph, Node
from blockc.spec import model
from blockc.weights import Parameters


def build_graph(spec: model.Spec, parameters: Parameters) -> Graph:
    return _Builder(spec, parameters).graph()


class _Builder:
    def __init__(self, spec: model.Spec, parameters: Parameters) -> None:
        self.spec, self.parameters = spec, parameters
        self.inputs: dict[str, ops.Type] = {}
        self.nodes: list[Node] = []
        self.arrangement = self.emit("padding", ops.Arrange(), "attention_mask")

    def graph(self) -> Graph:
        spec, taps = self.spec, {}
        x = taps["embeddings"] = self.embeddings()
        for index, layer in enumerate(spec.layers):
            for name, branch in (("attention", self.attention), ("ffn", self.ffn)):
                scope = f"layers.{index}.{name}"
                x = taps[scope] = self.residual(scope, layer, branch, x)
        if spec.final_norm:
            x = taps["final_norm"] = self.norm("final_norm", spec.final_norm, x)
        outputs = [self.emit("last_hidden_state", ops.Unpack(), x, self.arrangement)]
        if spec.head:
            outputs.append(self.head(spec.head, x))
        return Graph(spec.name, self.inputs, tuple(self.nodes), tuple(outputs), taps)

    def emit(self, scope: str, op: ops.Op, *inputs: str) -> str:
        self.nodes.append(Node(scope, op, inputs, (scope,)))
        return scope

    def declare(self, name: str, element: ops.Element, *width: int) -> None:
        self.inputs[name] = ops.Type(element, (ops.BATCH, ops.SEQUENCE, *width))

    def packed_input(self, name: str, element: ops.Element, *width: int) -> str:
        self.declare(name, element, *width)
        return self.emit(f"embeddings.{name}", ops.Pack(), name, self.arrangement)

    def embeddings(self) -> str:
        tokens = self.spec.embeddings
        if tokens:
            x = self.lookup("token", self.packed_input("input_ids", ops.Element.INDEX))
        else:
            x = self.packed_input("hidden_states", ops.Element.FLOAT, self.spec.width)
        self.declare("attention_mask", ops.Element.INDEX)
        if tokens and tokens.scale != 1:
            x = self.emit("embeddings.scale", ops.Scale(tokens.scale), x)
        if tokens and tokens.token_types:
            types = self.lookup("token_type", self.packed_input("token_type_ids", ops.Element.INDEX))
            x = self.emit("embeddings.add_token_type", ops.Add(), x, types)
        if self.spec.positions:
            positions = self.emit("embeddings.position_ids", ops.Positions(), self.arrangement)
            x = self.emit("embeddings.add_position", ops.Add(), x, self.lookup("position", positions))
        return self.norm("embeddings.norm", tokens.norm, x) if tokens and tokens.norm else x

    def residual(
        self, scope: str, layer: model.Layer, branch: Callable[[str, model.Layer, str], str], x: str
    ) -> str:
        def add(update: str) -> str:
            return self.emit(f"{scope}.residual", ops.Add(), x, update)

        def norm(value: str) -> str:
            return self.norm(f"{scope}.norm", layer.norm, value)

        match layer.placement:
            case model.Placement.PRE:
                return add(branch(scope, layer, norm(x)))
            case model.Placement.POST:
                return norm(add(branch(scope, layer, x)))

    def attention(self, scope: str, layer: model.Layer, x: str) -> str:
        spec = layer.attention
        # A window that no accepted input outgrows hides nothing, and would only cost a mask.
        window = spec.window if spec.window and spec.window < self.spec.limits.sequence else None
        op = ops.Attention(spec.heads, spec.kv_heads, spec.head_size, spec.scale, spec.causal, window)
        projections = [self.linear(f"{scope}.{name}", x) for name in ("query", "key", "value")]
        return self.linear(f"{scope}.output", self.emit(scope, op, self.arrangement, *projections))

    def ffn(self, scope: str, layer: model.Layer, x: str) -> str:
        activation = layer.ffn.activation
        first = self.linear(f"{scope}.gate" if activation.gated else f"{scope}.up", x)
        hidden = self.emit(f"{scope}.activation", ops.Activate(activation.nonlinearity), first)
        if activation.gated:
            hidden = self.emit(f"{scope}.gated", ops.Multiply(), hidden, self.linear(f"{scope}.up", x))
        return self.linear(f"{scope}.down", hidden)

    def head(self, head: model.Head, x: str) -> str:
        name = "sentence_embedding"
        pooled = self.emit("head.pool" if head.normalize else name, ops.Pool(head.pool), x, self.arrangement)
        return self.emit(name, ops.UnitLength(), pooled) if head.normalize else pooled

    def lookup(self, table: str, ids: str) -> str:
        return self.emit(
            f"embeddings.{table}", ops.Lookup(self.parameters[f"embeddings.{table}.weight"]), ids
        )

    def linear(self, scope: str, x: str) -> str:
        weight, bias = self.parameters[f"{scope}.weight"], self.parameters.get(f"{scope}.bias")
        return self.emit(scope, ops.Linear(weight, bias), x)

    def norm(self, scope: str, norm: model.Norm, x: str) -> str:
        gain, bias = self.parameters[f"{scope}.weight"], self.parameters.get(f"{scope}.bias")
        return self.emit(scope, ops.Norm(norm.kind, norm.eps, gain, bias), x)
