"""What can be said of a graph without running it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
from pydantic import Field

from blockc.backends import get_backend
from blockc.bundle.signature import MEMORY, SEQUENCE, Record, token_axis
from blockc.errors import listing
from blockc.verify.external import remedies
from blockc.verify.external.file import fed_inputs, float32, float_constants, label, nodes, varying
from blockc.verify.external.precision import half_values
from blockc.verify.external.weight_matching import fingerprint

KINDS = {
    "unfused-attention": "attention is written as separate products and a softmax",
    "baked-shapes": "a batch size or length is fixed",
    "fp16-reductions": "a sum or a mean is computed in fp16",
    "duplicate-weights": "the same weights are stored more than once",
    "unsupported-operators": "the target lacks an operator",
    "ignored-operators": "the target ignores part of an operator, with no error",
    "unused-inputs": "an input has no effect",
    "no-mask": "there is no mask, so the graph cannot take padding",
}
NEED_A_TARGET = ("unsupported-operators", "ignored-operators")

_PRODUCTS = {"MatMul", "FusedMatMul", "Einsum", "Gemm"}
_ARITHMETIC = {"Add", "Clip", "Div", "Max", "Mul", "Sub", "Tanh", "Where"}
# What may stand between the scores and their softmax.
_BETWEEN = {"Cast", "Dropout", "Identity", "Reshape"} | _ARITHMETIC
_SUMS = {"CumSum", "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_SMALLEST_WEIGHT = 4096


class Finding(Record):
    kind: str
    message: str
    remedy: str = Field(pattern=r"\S")
    """How to remove the finding. It cannot be left out or blank."""
    sites: tuple[str, ...] = ()
    """The graph's nodes, inputs or weights."""
    fails: bool = False
    """Whether it was named in `fail_on`."""

    def __str__(self) -> str:
        sites = f" ({listing(self.sites, 2)})" if self.sites else ""
        return f"{'FAILED ' if self.fails else ''}{self.kind}: {self.message}{sites}"

    def lines(self) -> list[str]:
        return [str(self), f"  to remove it: {self.remedy}"]


NO_MASK = Finding(kind="no-mask", message=KINDS["no-mask"], remedy=remedies.NO_MASK)


def find(model: ir.Model, target: str | None) -> list[Finding]:
    backend = get_backend(target) if target else None
    config = backend.lowering(backend.dtypes[0]) if backend else None
    takes_ort_operators = not (
        config and config.unsupported(ir.node("Attention", [], domain="com.microsoft"))
    )
    found = [*_unfused(model, takes_ort_operators), *_baked(model), *_reductions(model), *_duplicates(model)]
    if unused := tuple(str(x.name) for x in fed_inputs(model) if not (x.uses() or x.is_graph_output())):
        message = "the graph never reads these inputs"
        found.append(
            Finding(kind="unused-inputs", message=message, remedy=remedies.UNUSED_INPUTS, sites=unused)
        )
    if not (target and config):
        return found
    for kind, gap_in in zip(NEED_A_TARGET, (config.unsupported, config.ignored), strict=True):
        sites = defaultdict(list)
        for node in nodes(model):
            if gap := gap_in(node):
                sites[gap].append(label(node))
        for gap, labels in sites.items():
            remedy = remedies.for_own_gap(target) if _is_own(model) else gap.remedy
            message = f"on `{target}`, {gap.reason}"
            found.append(Finding(kind=kind, message=message, remedy=remedy, sites=tuple(labels)))
    return found


def unfused_attentions(model: ir.Model) -> dict[ir.Node, set[ir.Node]]:
    """Each softmax over a product of two activations, with the nodes that scale and mask its scores."""
    live = varying(model)
    found = {}
    for softmax in (node for node in nodes(model) if node.op_type in ("Softmax", "BiasSoftmax")):
        pending = [softmax]
        between: set[ir.Node] = set()
        while pending:
            for node in set(pending.pop().predecessors()) - between:
                if node.op_type in _PRODUCTS and live.issuperset(node.inputs[:2]):
                    found[softmax] = between
                elif node.op_type in _BETWEEN:
                    between.add(node)
                    pending.append(node)
    return found


def _unfused(model: ir.Model, takes_ort_operators: bool) -> Iterator[Finding]:
    if sites := tuple(map(label, unfused_attentions(model))):
        total = len(sites) + len(_labels(model, lambda node: node.op_type.endswith("Attention")))
        message = f"{len(sites)} of {total} attentions are separate products and a softmax"
        remedy = remedies.OWN_UNFUSED if _is_own(model) else remedies.for_unfused(takes_ort_operators)
        yield Finding(kind="unfused-attention", message=message, remedy=remedy, sites=sites)


def _baked(model: ir.Model) -> Iterator[Finding]:
    def fixed(value: ir.Value) -> bool:
        shape: Sequence[object] = list(value.shape or ())
        if len(shape) < 2 or str(shape[0]) in map(token_axis, (SEQUENCE, MEMORY)):
            return False
        has_length = len(shape) == 2 or (len(shape) == 3 and shape[1] != 1)  # a mask's axis of 1 broadcasts
        return any(isinstance(size, int) for size in shape[: 2 if has_length else 1])

    if inputs := [f"{value.name} {value.shape}" for value in fed_inputs(model) if fixed(value)]:
        message = "these inputs have a fixed batch size or length"
        yield Finding(kind="baked-shapes", message=message, remedy=remedies.FIXED_INPUTS, sites=tuple(inputs))
        return
    live = varying(model)

    def is_constant(node: ir.Node) -> bool:
        if node.op_type != "Reshape" or node.inputs[0] not in live or node.inputs[-1] is None:
            return False
        shape = node.inputs[-1].const_value
        return shape is not None and bool((shape.numpy() > 0).all()) and shape.size > 1

    if sites := _labels(model, is_constant):
        message = "the inputs' shapes may vary, and these nodes reshape to a constant one"
        yield Finding(kind="baked-shapes", message=message, remedy=remedies.CONSTANT_RESHAPE, sites=sites)


def _reductions(model: ir.Model) -> Iterator[Finding]:
    narrow = {value for value, dtype in half_values(model).items() if dtype is ir.DataType.FLOAT16}

    def sums(node: ir.Node) -> bool:
        is_stashed = node.op_type.endswith("Normalization") and node.attributes.get_int("stash_type", 1) != 1
        return (node.op_type in _SUMS or is_stashed) and node.inputs[0] in narrow

    if sites := _labels(model, sums):
        message = "these nodes sum in fp16, which ends at 65,504 and counts exactly only to 2,048"
        kinds = (node.op_type for node in nodes(model) if sums(node))
        ways = (remedies.FP16_REDUCTIONS if kind in _SUMS else remedies.FP16_STASH for kind in kinds)
        remedy = remedies.OWN_FP16_REDUCTIONS if _is_own(model) else _joined(ways)
        yield Finding(kind="fp16-reductions", message=message, remedy=remedy, sites=sites)


def _duplicates(model: ir.Model) -> Iterator[Finding]:
    by_size, copies = defaultdict(list), defaultdict(list)
    for value in float_constants(model):
        if value.const_value is not None and value.const_value.size >= _SMALLEST_WEIGHT:
            by_size[value.const_value.size].append(value.const_value)
            value.const_value.name = value.name
    for size, tensors in by_size.items():
        for tensor in tensors if len(tensors) > 1 else ():
            if np.ptp(values := float32(tensor)):
                copies[size, fingerprint(values)].append(tensor)
    if repeated := [each for each in copies.values() if len(each) > 1]:
        wasted = sum(tensor.nbytes for each in repeated for tensor in each[1:])
        sites = tuple(" = ".join(str(tensor.name) for tensor in each) for each in repeated)
        ways = (
            remedies.EQUAL_WEIGHTS if _are_equal(first, copy) else remedies.TRANSPOSED_WEIGHTS
            for first, *others in repeated
            for copy in others
        )
        remedy = remedies.OWN_DUPLICATES if _is_own(model) else _joined(ways)
        message = f"{wasted / 1e6:,.2f} MB of weights repeat others"
        yield Finding(kind="duplicate-weights", message=message, remedy=remedy, sites=sites)


def _are_equal(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    return first.shape == second.shape and np.array_equal(float32(first), float32(second))


def _is_own(model: ir.Model) -> bool:
    return model.producer_name == "blockc"


def _joined(ways: Iterable[str]) -> str:
    return "; and for the others, ".join(dict.fromkeys(ways))


def _labels(model: ir.Model, test: Callable[[ir.Node], bool]) -> tuple[str, ...]:
    return tuple(label(node) for node in nodes(model) if test(node))
