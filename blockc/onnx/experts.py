"""Rules for a mixture of experts. All route alike, in fp32, so the graph can say whom it picked."""

from collections.abc import Sequence

from blockc.backends.inductor.lowering import grouped_experts
from blockc.frontend.weights import Weight
from blockc.frontend.weights.tensors import Interleaved, Reshaped, Stacked, Transposed, side_by_side
from blockc.ir import ops
from blockc.onnx.builder import INT64, Value
from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.quantized import format_of
from blockc.onnx.rules import Lowering, rule
from blockc.spec.model import Nonlinearity

# By the nonlinearity and whether it gates. The kernel's GELU is the tanh approximation.
KERNEL_ACTIVATIONS = {
    (Nonlinearity.RELU, False): "relu",
    (Nonlinearity.GELU_TANH, False): "gelu",
    (Nonlinearity.SILU, False): "silu",
    (Nonlinearity.SILU, True): "swiglu",
}
_NEVER = -3e4


def kernel_activation(op: ops.MoE) -> str | None:
    return KERNEL_ACTIVATIONS.get((op.networks[0].activate.kind, op.networks[0].gate is not None))


class _Routing:
    def __init__(self, to: Lowering, op: ops.MoE, x: Value) -> None:
        self._emit, self._op = to.emit, op
        self._scores = to.lower(op.router, to.emit.upcast(x))
        self.best, self.chosen = to.emit.node("TopK", self._scores, [op.top_k], axis=1, outputs=2)
        self.chosen.dtype = INT64

    def weights(self) -> Value:
        """[slots, top k]"""
        if self._op.renormalize:
            return self._emit("Softmax", self.best, axis=1)
        return self._emit("GatherElements", self._emit("Softmax", self._scores, axis=1), self.chosen, axis=1)

    def mixed(self, results: Value, places: Value) -> Value:
        """The weighted sums. `places` says which row of the results each of the flattened choices has."""
        emit = self._emit
        shares = emit("Gather", results, emit("Reshape", places, [-1, self._op.top_k]))
        weighted = emit("Mul", emit.upcast(shares), emit("Unsqueeze", self.weights(), [2]))
        return emit.downcast(emit.reduce("ReduceSum", weighted, 1, keepdims=False))

    def by_expert(self, values: Value, others: float) -> Value:
        """From [slots, top k] to [slots, experts], in the graph's type."""
        emit = self._emit
        background = emit("Add", emit("Mul", self._scores, 0.0), others)
        return emit.downcast(emit("ScatterElements", background, self.chosen, values, axis=1))


def _stacked(parts: Sequence[Weight | None]) -> Weight | None:
    present = tuple(part for part in parts if part)
    return Stacked(present) if present else None


def _stacked_linear(linears: Sequence[ops.Linear]) -> ops.Linear:
    return ops.Linear(
        Stacked(tuple(each.weight for each in linears)), _stacked([each.bias for each in linears])
    )


def _by_expert(parts: Sequence[Weight | None]) -> Weight | None:
    whole = _stacked(parts)
    return Reshaped(whole, (len(parts), *parts[0].shape)) if whole and parts[0] else None


def _is_quantized(op: ops.MoE) -> str | None:
    linears = (linear for each in op.networks for linear in (each.gate, each.up, each.down) if linear)
    return "takes no quantised weights" if any(format_of(each.weight) for each in linears) else None


@rule("MoE", lambda op: None if kernel_activation(op) else "has no such activation", _is_quantized)
def fused(to: Lowering, op: ops.MoE, x: Value) -> tuple[Value, Value]:
    """The kernel routes again, from scores in which only the chosen experts have a chance."""
    emit, routing, activation = to.emit, _Routing(to, op, x), kernel_activation(op)
    shifted = emit("Sub", routing.best, emit("Gather", routing.best, [0], axis=1))
    firsts = [_interleaved(each.gate, each.up) if each.gate else each.up for each in op.networks]
    operands = [
        _by_expert([getattr(linear, part) for linear in linears])
        for linears in (firsts, [each.down for each in op.networks])
        for part in ("weight", "bias")
    ]
    gating = (
        {"swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}
        if activation == "swiglu"
        else {}
    )
    mixed = emit(
        "MoE",
        x,
        routing.by_expert(shifted, _NEVER),
        *operands,
        domain=MICROSOFT,
        k=op.top_k,
        activation_type=activation,
        normalize_routing_weights=1,
        **gating,
    )
    if not op.renormalize:
        mixed = emit(
            "Mul", mixed, emit.downcast(emit.reduce("ReduceSum", routing.weights(), 1, keepdims=True))
        )
    return mixed, routing.chosen


def _interleaved(gate: ops.Linear, up: ops.Linear) -> ops.Linear:
    return ops.Linear(
        Interleaved(gate.weight, up.weight),
        Interleaved(gate.bias, up.bias) if gate.bias and up.bias else None,
    )


def _hidden(to: Lowering, network: ops.MLP, x: Value) -> Value:
    hidden: Value = to.lower(network.activate, to.lower(network.gate or network.up, x))
    return to.emit("Mul", hidden, to.lower(network.up, x)) if network.gate else hidden


@rule(note="sparse: each expert gathers its own tokens")
def gathered(to: Lowering, op: ops.MoE, x: Value) -> tuple[Value, Value]:
    emit, routing = to.emit, _Routing(to, op, x)
    choices, picks, results = emit("Reshape", routing.chosen, [-1]), [], []
    for number, network in enumerate(op.networks):
        picks.append(emit("Reshape", emit("NonZero", emit("Equal", choices, number)), [-1]))
        tokens = emit("Gather", x, emit("Div", picks[-1], op.top_k))
        results.append(to.lower(network.down, _hidden(to, network, tokens)))
    counted = emit("Range", 0, emit("Size", choices), 1)
    places = emit("ScatterElements", counted, emit("Concat", *picks, axis=0), counted)
    return routing.mixed(emit("Concat", *results, axis=0), places), routing.chosen


@rule("GroupedExperts")
def grouped(to: Lowering, op: ops.MoE, x: Value) -> tuple[Value, Value]:
    """Sparse, and yet no shape depends on the data: a counting sort brings each expert's tokens together."""
    emit, routing, networks = to.emit, _Routing(to, op, x), op.networks
    choices = emit("Reshape", routing.chosen, [-1])
    experts = emit("Unsqueeze", emit("Range", 0, len(networks), 1), [1])
    hits = emit("Cast", emit("Equal", experts, choices), to=INT64)
    counts = emit.reduce("ReduceSum", hits, 1, keepdims=False)
    ranks = emit("GatherElements", emit("CumSum", hits, 1), emit("Unsqueeze", choices, [0]), axis=0)
    firsts = emit("Gather", emit("CumSum", counts, 0, exclusive=1), choices)
    places = emit("Add", firsts, emit("Sub", emit("Reshape", ranks, [-1]), 1))
    counted = emit("Range", 0, emit("Size", choices), 1)
    order = emit("ScatterElements", counted, places, counted)

    def linear(rows: Value, linears: Sequence[ops.Linear]) -> Value:
        matrices, biases = (
            _by_expert([getattr(each, part) for each in linears]) for part in ("weight", "bias")
        )
        assert matrices
        product = grouped_experts(to, rows, counts, emit.weight(matrices))
        return (
            emit("Add", product, emit("Gather", biases, emit("Gather", choices, order)))
            if biases
            else product
        )

    inward = [_stacked_linear([each.gate, each.up]) if each.gate else each.up for each in networks]
    hidden = linear(emit("Gather", x, emit("Div", order, op.top_k)), inward)
    halves = [networks[0].up.weight.shape[0]] * 2
    first, *gated = emit.node("Split", hidden, halves, axis=1, outputs=2) if networks[0].gate else [hidden]
    hidden = to.lower(networks[0].activate, first)
    results = linear(emit("Mul", hidden, *gated) if gated else hidden, [each.down for each in networks])
    return routing.mixed(results, places), routing.chosen


@rule(note="DENSE: every expert runs on every token, since no shape may depend on the data")
def dense(to: Lowering, op: ops.MoE, x: Value) -> tuple[Value, Value]:
    """As one wide network, whose hidden values are weighted by their expert's share."""
    emit, routing, networks = to.emit, _Routing(to, op, x), op.networks
    gates, down = (
        [each.gate for each in networks if each.gate],
        ops.Linear(side_by_side(each.down.weight for each in networks), None),
    )
    whole = ops.MLP(
        networks[0].activate,
        _stacked_linear(gates) if gates else None,
        _stacked_linear([each.up for each in networks]),
        down,
    )
    shares = routing.by_expert(routing.weights(), 0.0)
    hidden = emit("Reshape", _hidden(to, whole, x), [0, len(networks), -1])
    mixed = to.lower(down, emit("Flatten", emit("Mul", hidden, emit("Unsqueeze", shares, [2])), axis=1))
    if biases := _by_expert([each.down.bias for each in networks]):
        mixed = emit("Add", mixed, to.lower(ops.Linear(Transposed(biases), None), shares))
    return mixed, routing.chosen
