"""From a Spec to the IR. Norm placement and gating are only wiring, and end here."""

from blockc.ir import ops
from blockc.ir.graph import Graph, Node
from blockc.ir.tables import AlibiSlopes, Sinusoids, WaveTable
from blockc.spec import model
from blockc.weights import Parameters, Weight
from blockc.weights.tensors import Rows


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
            scope = f"layers.{index}"
            if layer.placement.is_parallel:
                x = taps[scope] = self.parallel(scope, layer, x)
            else:
                for sublayer in (f"{scope}.attention", f"{scope}.ffn"):
                    x = taps[sublayer] = self.residual(sublayer, layer, x)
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
        if encoding := self.spec.positions:
            positions = self.emit("embeddings.position_ids", ops.Positions(), self.arrangement)
            x = self.emit(
                "embeddings.add_position",
                ops.Add(),
                x,
                self.emit("embeddings.position", ops.Lookup(self.position_table(encoding)), positions),
            )
        return self.norm("embeddings.norm", tokens.norm, x) if tokens and tokens.norm else x

    def position_table(self, encoding: model.LearnedPositions | model.Waves) -> Weight:
        if isinstance(encoding, model.Waves):
            return Sinusoids(encoding, self.spec.limits.sequence)
        table = self.parameters["embeddings.position.weight"]
        return Rows(table, encoding.offset, encoding.size) if encoding.offset else table

    def residual(self, scope: str, layer: model.Layer, x: str) -> str:
        is_attention = scope.endswith("attention")
        branch = self.attention if is_attention else self.ffn
        if layer.placement is model.Placement.POST:
            return self.norm(f"{scope}.norm", layer.norm, self.add(scope, x, branch(scope, layer, x)))
        has_norm = layer.attention.input_norm or not is_attention
        update = branch(scope, layer, self.norm(f"{scope}.norm", layer.norm, x) if has_norm else x)
        if layer.placement is model.Placement.SANDWICH:
            update = self.norm(f"{scope}.output_norm", layer.norm, update)
        return self.add(scope, x, update)

    def parallel(self, scope: str, layer: model.Layer, x: str) -> str:
        attention, ffn = f"{scope}.attention", f"{scope}.ffn"
        normed = self.norm(f"{attention}.norm", layer.norm, x)
        attended = self.add(attention, x, self.attention(attention, layer, normed))
        if layer.placement is model.Placement.PARALLEL:
            normed = self.norm(f"{ffn}.norm", layer.norm, x)
        return self.add(ffn, attended, self.ffn(ffn, layer, normed))

    def add(self, scope: str, x: str, update: str) -> str:
        return self.emit(f"{scope}.residual", ops.Add(), x, update)

    def attention(self, scope: str, layer: model.Layer, x: str) -> str:
        spec, limit = layer.attention, self.spec.limits.sequence
        op = ops.Attention(
            spec.heads,
            spec.kv_heads,
            spec.head_size,
            spec.scale,
            spec.causal,
            # A window that no accepted input outgrows hides nothing, and would only cost a mask.
            window=spec.window if spec.window and spec.window < limit else None,
            softcap=spec.softcap,
            slopes=AlibiSlopes(spec.heads) if spec.alibi else None,
            rotate=self.rotation(spec.rotary) if spec.rotary else None,
        )
        query, key, value = (self.linear(f"{scope}.{name}", x) for name in ("query", "key", "value"))
        if spec.qk_norm:
            query, key = (
                self.emit(f"{name}_norm", ops.HeadNorm(self.norm_op(f"{name}_norm", layer.norm)), name)
                for name in (query, key)
            )
        return self.linear(f"{scope}.output", self.emit(scope, op, self.arrangement, query, key, value))

    def rotation(self, waves: model.Waves) -> ops.Rotate:
        limit = self.spec.limits.sequence
        return ops.Rotate(WaveTable(waves, limit, "cos"), WaveTable(waves, limit, "sin"), waves.pairs)

    def ffn(self, scope: str, layer: model.Layer, x: str) -> str:
        activation = layer.ffn.activation
        first = self.linear(f"{scope}.gate" if activation.gated else f"{scope}.up", x)
        hidden = self.emit(f"{scope}.activation", ops.Activate(activation.nonlinearity), first)
        if activation.gated:
            hidden = self.emit(f"{scope}.gated", ops.Multiply(), hidden, self.linear(f"{scope}.up", x))
        return self.linear(f"{scope}.down", hidden)

    def head(self, head: model.Head, x: str) -> str:
        if head.pool:
            x = self.emit("head.pool", ops.Pool(head.pool), x, self.arrangement)
        if head.dense:
            x = self.emit(
                "head.activation", ops.Activate(head.dense.activation), self.linear("head.dense", x)
            )
            x = self.norm("head.norm", head.dense.norm, x) if head.dense.norm else x
        if head.normalize:
            x = self.emit("head.normalize", ops.UnitLength(), x)
        if head.output:
            x = self.linear("head.output", x)
            x = self.emit("head.softcap", ops.SoftCap(head.output.softcap), x) if head.output.softcap else x
        return self.emit(head.result, ops.ClearEmpty() if head.pool else ops.Unpack(), x, self.arrangement)

    def lookup(self, table: str, ids: str) -> str:
        return self.emit(
            f"embeddings.{table}", ops.Lookup(self.parameters[f"embeddings.{table}.weight"]), ids
        )

    def linear(self, scope: str, x: str) -> str:
        weight, bias = self.parameters[f"{scope}.weight"], self.parameters.get(f"{scope}.bias")
        return self.emit(scope, ops.Linear(weight, bias), x)

    def norm(self, scope: str, norm: model.Norm, x: str) -> str:
        return self.emit(scope, self.norm_op(scope, norm), x)

    def norm_op(self, scope: str, norm: model.Norm) -> ops.Norm:
        gain, bias = self.parameters[f"{scope}.weight"], self.parameters.get(f"{scope}.bias")
        return ops.Norm(norm.kind, norm.eps, gain, bias)
