"""Rules for a mixture of experts. All route alike, in fp32, so the graph can report the chosen experts."""

from collections.abc import Sequence

from blockc.frontend.weights import Weight
from blockc.frontend.weights.tensors import Interleaved, Reshaped, Stacked, Transposed, side_by_side
from blockc.ir import ops
from blockc.kinds import Nonlinearity
from blockc.onnx.builder import INT64, GraphBuilder, Value
from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.outlining import call
from blockc.onnx.quantized import format_of
from blockc.onnx.rules import Lowering, rule

# The fused kernel's name for each nonlinearity, plain or gated. The kernel's GELU is the tanh approximation.
KERNEL_ACTIVATIONS = {
    (Nonlinearity.RELU, False): "relu",
    (Nonlinearity.GELU_TANH, False): "gelu",
    (Nonlinearity.SILU, False): "silu",
    (Nonlinearity.SILU, True): "swiglu",
}
_UNCHOSEN_SCORE = -3e4


def kernel_activation(op: ops.MoE) -> str | None:
    return KERNEL_ACTIVATIONS.get((op.experts[0].activate.kind, op.experts[0].gate is not None))


class _Routing:
    def __init__(self, to: Lowering, op: ops.MoE, x: Value) -> None:
        self._emit = to.emit
        self._op = op
        self._scores = to.lower(op.router, to.emit.upcast(x))
        self.best, self.chosen = to.emit.node("TopK", self._scores, [op.top_k], axis=1, outputs=2)
        self.chosen.dtype = INT64

    def weights(self) -> Value:
        """[tokens, top k]"""
        if self._op.renormalize:
            return self._emit.Softmax(self.best, axis=1)
        return self._emit.GatherElements(self._emit.Softmax(self._scores, axis=1), self.chosen, axis=1)

    def mixed(self, results: Value, places: Value) -> Value:
        """The weighted sums. `places` says which row of the results each of the flattened choices has."""
        emit = self._emit
        shares = emit.Gather(results, emit.Reshape(places, [-1, self._op.top_k]))
        weighted = emit.Mul(emit.upcast(shares), emit.Unsqueeze(self.weights(), [2]))
        return emit.downcast(emit.reduce("ReduceSum", weighted, 1, keepdims=False))

    def by_expert(self, values: Value, others: float) -> Value:
        """From [tokens, top k] to [tokens, experts], in the graph's type."""
        emit = self._emit
        background = emit.Add(emit.Mul(self._scores, 0.0), others)
        return emit.downcast(emit.ScatterElements(background, self.chosen, values, axis=1))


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
    linears = (linear for each in op.experts for linear in (each.gate, each.up, each.down) if linear)
    return "takes no quantised weights" if any(format_of(each.weight) for each in linears) else None


@rule("MoE", lambda op: None if kernel_activation(op) else "has no such activation", _is_quantized)
def fused(to: Lowering, op: ops.MoE, x: Value) -> tuple[Value, Value]:
    """The kernel routes again, from scores in which only the chosen experts have a chance."""
    emit = to.emit
    routing = _Routing(to, op, x)
    activation = kernel_activation(op)
    shifted = emit.Sub(routing.best, emit.Gather(routing.best, [0], axis=1))
    firsts = [_interleaved(each.gate, each.up) if each.gate else each.up for each in op.experts]
    operands = [
        _by_expert([getattr(linear, part) for linear in linears])
        for linears in (firsts, [each.down for each in op.experts])
        for part in ("weight", "bias")
    ]
    swiglu = {"swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}
    mixed = emit.MoE(
        x,
        routing.by_expert(shifted, _UNCHOSEN_SCORE),
        *operands,
        domain=MICROSOFT,
        k=op.top_k,
        activation_type=activation,
        normalize_routing_weights=1,
        **(swiglu if activation == "swiglu" else {}),
    )
    if not op.renormalize:
        mixed = emit.Mul(mixed, emit.downcast(emit.reduce("ReduceSum", routing.weights(), 1, keepdims=True)))
    return mixed, routing.chosen


def _interleaved(gate: ops.Linear, up: ops.Linear) -> ops.Linear:
    return ops.Linear(
        Interleaved(gate.weight, up.weight),
        Interleaved(gate.bias, up.bias) if gate.bias and up.bias else None,
    )


def _hidden(to: Lowering, mlp: ops.MLP, x: Value) -> Value:
    hidden: Value = to.lower(mlp.activate, to.lower(mlp.gate or mlp.up, x))
    return to.emit.Mul(hidden, to.lower(mlp.up, x)) if mlp.gate else hidden


@rule(note="sparse: each expert gathers its own tokens")
def gathered(to: Lowering, op: ops.MoE, x: Value) -> tuple[Value, Value]:
    emit = to.emit
    routing = _Routing(to, op, x)
    choices = emit.Reshape(routing.chosen, [-1])
    picks, results = [], []
    for number, mlp in enumerate(op.experts):
        picks.append(emit.Reshape(emit.NonZero(emit.Equal(choices, number)), [-1]))
        tokens = emit.Gather(x, emit.Div(picks[-1], op.top_k))
        results.append(to.lower(mlp.down, _hidden(to, mlp, tokens)))
    counted = emit.arange(emit.Size(choices))
    places = emit.ScatterElements(counted, emit.Concat(*picks, axis=0), counted)
    return routing.mixed(emit.Concat(*results, axis=0), places), routing.chosen


def _grouped_product(emit: GraphBuilder, x: Value, counts: Value, matrices: Value) -> Value:
    """Each run of rows times its own transposed matrix. `counts` are the runs' lengths."""

    def body() -> Value:
        assert matrices.shape
        runs = emit.node("Split", x, counts, axis=0, outputs=matrices.shape.numpy()[0])
        products = (emit.Gemm(run, emit.Gather(matrices, at), transB=1) for at, run in enumerate(runs))
        return emit.Concat(*products, axis=0)

    return call(emit, "GroupedExperts", [x, counts, matrices], body)


@rule("GroupedExperts")
def grouped(to: Lowering, op: ops.MoE, x: Value) -> tuple[Value, Value]:
    """Sparse, and yet no shape depends on the data: a counting sort brings each expert's tokens together."""
    emit = to.emit
    routing = _Routing(to, op, x)
    choices = emit.Reshape(routing.chosen, [-1])
    numbers = emit.Unsqueeze(emit.arange(len(op.experts)), [1])
    hits = emit.Cast(emit.Equal(numbers, choices), to=INT64)
    counts = emit.reduce("ReduceSum", hits, 1, keepdims=False)
    ranks = emit.GatherElements(emit.CumSum(hits, 1), emit.Unsqueeze(choices, [0]), axis=0)
    firsts = emit.Gather(emit.CumSum(counts, 0, exclusive=1), choices)
    places = emit.Add(firsts, emit.Sub(emit.Reshape(ranks, [-1]), 1))
    counted = emit.arange(emit.Size(choices))
    order = emit.ScatterElements(counted, places, counted)

    def linear(rows: Value, linears: Sequence[ops.Linear]) -> Value:
        matrices = _by_expert([each.weight for each in linears])
        biases = _by_expert([each.bias for each in linears])
        assert matrices
        product = _grouped_product(emit, rows, counts, emit.weight(matrices, emit.dtype))
        return emit.Add(product, emit.Gather(biases, emit.Gather(choices, order))) if biases else product

    inward = [_stacked_linear([each.gate, each.up]) if each.gate else each.up for each in op.experts]
    hidden = linear(emit.Gather(x, emit.Div(order, op.top_k)), inward)
    halves = [op.experts[0].up.weight.shape[0]] * 2
    first, *gated = emit.split(hidden, halves) if op.experts[0].gate else [hidden]
    hidden = to.lower(op.experts[0].activate, first)
    results = linear(emit.Mul(hidden, *gated) if gated else hidden, [each.down for each in op.experts])
    return routing.mixed(results, places), routing.chosen


@rule(note="DENSE: every expert runs on every token, since no shape may depend on the data")
def dense(to: Lowering, op: ops.MoE, x: Value) -> tuple[Value, Value]:
    """As one wide mlp, whose hidden values are weighted by their expert's share."""
    emit = to.emit
    routing = _Routing(to, op, x)
    gates = [each.gate for each in op.experts if each.gate]
    down = ops.Linear(side_by_side(each.down.weight for each in op.experts), None)
    whole = ops.MLP(
        op.experts[0].activate,
        _stacked_linear(gates) if gates else None,
        _stacked_linear([each.up for each in op.experts]),
        down,
    )
    shares = routing.by_expert(routing.weights(), 0.0)
    hidden = emit.Reshape(_hidden(to, whole, x), [0, len(op.experts), -1])
    mixed = to.lower(down, emit.Flatten(emit.Mul(hidden, emit.Unsqueeze(shares, [2])), axis=1))
    if biases := _by_expert([each.down.bias for each in op.experts]):
        mixed = emit.Add(mixed, to.lower(ops.Linear(Transposed(biases), None), shares))
    return mixed, routing.chosen
