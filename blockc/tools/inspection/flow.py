"""One layer's IR on a grid: a row for each step of the data flow, and a column for each parallel branch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from blockc.bundle.manifest import Fusion
from blockc.ir import Graph, Node, ops
from blockc.ir.graph import Scope

# A table that all projections share. Drawing its wires would hide the flow.
_ADAPTER_MASKS = ".lora.masks"
_TRAITS = {
    ops.Feature.CAUSAL: "causal",
    ops.Feature.ROPE: "rotary",
    ops.Feature.ALIBI: "ALiBi",
    ops.Feature.RELATIVE: "relative",
    ops.Feature.DISENTANGLED: "disentangled",
}


@dataclass(frozen=True)
class Box:
    title: str
    detail: str
    kind: str
    row: int
    column: int
    width: int
    """The width of the vector that the box gives for each token."""


@dataclass(frozen=True)
class Arrow:
    start: Box
    end: Box
    is_residual: bool


@dataclass(frozen=True)
class Region:
    """The boxes that one operator of the target computes, or could have."""

    boxes: tuple[Box, ...]
    label: str
    reasons: str
    is_fused: bool


@dataclass(frozen=True)
class Flow:
    boxes: list[Box]
    arrows: list[Arrow]
    regions: list[Region]


def flow_of(graph: Graph, optimised: Graph, fusions: Sequence[Fusion], layer: Scope) -> Flow:
    types = graph.verify()
    in_layer = (node for node in graph.nodes if replace(node.scope, path="") == layer)
    own = [node for node in in_layer if not node.scope.path.endswith(_ADAPTER_MASKS)]
    drawn = {name for name, kind in types.items() if kind.element is ops.Element.FLOAT}
    boxes: dict[str, Box] = {}
    arrows: list[Arrow] = []
    taken: set[tuple[int, int]] = set()

    def place(name: str, title: str, detail: str, kind: str, sources: Sequence[Box], row: int) -> Box:
        first = min((each.column for each in sources if each.row == row - 1), default=0)
        column = next(at for at in itertools.count(0 if kind == "sum" else first) if (row, at) not in taken)
        taken.add((row, column))
        boxes[name] = Box(title, detail, kind, row, column, int(types[name].shape[-1]))
        return boxes[name]

    stream = own[0].inputs[0]
    place(stream, "input", "", "end", [], 0)
    for node in own:
        names = [name for name in node.inputs if name in drawn and not name.endswith(_ADAPTER_MASKS)]
        row = 1 + max((boxes[name].row for name in names if name in boxes), default=0)
        for name in names:
            if name not in boxes:
                row = max(row, 1 + boxes[next(reversed(boxes))].row)
                place(name, "memory", "", "end", [], row - 1)
        sources = [boxes[name] for name in names]
        if node.scope.path.endswith(".skip"):  # DeepNorm's factor belongs to the residual path
            boxes[node.outputs[0]] = sources[0]
            continue
        is_sum = node.scope.path.endswith(".residual")
        box = place(node.outputs[0], *_describe(node, own), sources, row)
        for at, source in enumerate(sources):
            arrows.append(Arrow(source, box, is_residual=is_sum and at == 0))
            if not arrows[-1].is_residual:
                taken.update((between, source.column) for between in range(source.row + 1, row))
    last = boxes[own[-1].outputs[0]]
    arrows.append(Arrow(last, Box("output", "", "end", last.row + 1, 0, last.width), False))
    every = [*dict.fromkeys(boxes.values()), arrows[-1].end]
    return Flow(every, arrows, _regions(own, optimised, fusions, boxes))


def _describe(node: Node, own: Sequence[Node]) -> tuple[str, str, str]:
    name = node.scope.path.partition(".")[2].replace("_", " ").replace(".", " ")
    match op := node.op:
        case ops.Linear():
            rows, columns = op.weight.shape
            return name, f"{columns} → {rows}" + (" + bias" if op.bias else ""), "product"
        case ops.Norm() | ops.HeadNorm():
            norm = op.norm if isinstance(op, ops.HeadNorm) else op
            title = ("RMSNorm" if norm.kind == "rms" else "LayerNorm") + (
                " by head" if norm is not op else ""
            )
            return title, f"eps {norm.eps:g}", "norm"
        case ops.TokenMixer():
            heads = f"{op.heads}" + (f"/{op.kv_heads}" if op.kv_heads != op.heads else "")
            traits = [word for feature, word in _TRAITS.items() if feature in op.features]
            title = "linear attention"
            if isinstance(op, ops.Attention):
                title = "cross-attention" if isinstance(op.pattern, ops.Cross) else "attention"
                title += f", window {op.window}" if op.window else ""
                title += ", sparse" if isinstance(op.pattern, ops.BigBird) else ""
            return title, ", ".join([f"{heads} heads of {op.head_size}", *traits]), "mixer"
        case ops.MoE():
            detail = f"{op.top_k} of {len(op.experts)}, {op.experts[0].up.weight.shape[0]} wide"
            return "experts", detail, "product"
        case ops.Activate():
            return str(op.kind), "", "pointwise"
        case ops.ScaleChannels():
            return "LayerScale", "", "pointwise"
        case ops.Unfold():
            return "neighbours", f"{op.size} tokens side by side", "mixer"
        case ops.Scale():
            return f"scale by {op.factor:g}", "", "pointwise"
        case ops.Add():
            feeders = (x.op for x in own if x.outputs[0] in node.inputs and x.scope.path.endswith(".skip"))
            detail = "".join(
                f"residual scaled by {x.factor:.3g}" for x in feeders if isinstance(x, ops.Scale)
            )
            return "add", detail, "sum" if name == "residual" else "pointwise"
    return "the row's adapter only" if name.endswith("chosen") else "multiply", "", "pointwise"


def _regions(
    own: Sequence[Node], optimised: Graph, fusions: Sequence[Fusion], boxes: dict[str, Box]
) -> list[Region]:
    """A node of the optimised graph stands for those that made its results, and the ones they absorbed."""
    producers = {node.outputs[0]: node for node in own}
    surviving = optimised.verify()
    by_scope = {fusion.scope: fusion for fusion in fusions}
    regions = []
    for node in optimised.nodes:
        names = [name for name in node.outputs if name in producers]
        operands = (each for name in names for each in producers[name].inputs)
        absorbed = [each for each in operands if each in producers and each not in surviving]
        if isinstance(node.op, ops.TokenMixer) and absorbed:
            regions.append(Region(tuple(boxes[name] for name in absorbed), "one product", "", True))
        elif absorbed:
            names = absorbed + names
        if names and (fusion := by_scope.get(str(node.scope))):
            label = fusion.kernel or "not fused"
            if isinstance(node.op, ops.AddNorm) and len(names) == 1:
                is_sum = boxes[names[0]].kind == "sum"
                label += " with the next norm" if is_sum else " with the add before"
            reasons = "; ".join(filter(None, [fusion.note, *fusion.reasons]))
            regions.append(Region(tuple(boxes[name] for name in names), label, reasons, bool(fusion.kernel)))
    return regions
