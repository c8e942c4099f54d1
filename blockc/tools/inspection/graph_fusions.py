"""What anyone's graph fuses in each sublayer, as its file stores it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import onnx_ir

from blockc.tools.inspection.sublayers import Became, counted, grouped
from blockc.verify.external.activations import Stages, with_bodies
from blockc.verify.external.lint import unfused_attentions

# By the end of an operator's name. The first match counts.
_PATTERNS = {
    "Attention": "attention",
    "EmbedLayerNormalization": "embeddings+norm",
    "SkipLayerNormalization": "add+norm",
    "SkipSimplifiedLayerNormalization": "add+norm",
    "Normalization": "norm",
    "BiasGelu": "bias+activation",
    "GemmFastGelu": "product+activation",
    "FusedGemm": "product+activation",
    "Gelu": "activation",
    "RotaryEmbedding": "rotary",
    "MoE": "experts",
}


def what_graph_fused(model: onnx_ir.Model, stages: Stages, expected: Sequence[str]) -> list[Became]:
    """`expected` names all of the spec's stages, in order."""
    softmaxes = unfused_attentions(model)
    groups = stages.nodes | {"not located": stages.unlocated, "masks, positions and shapes": stages.support}
    operators = {}
    decisions = {}
    for stage, outer in groups.items():
        if nodes := with_bodies(outer):
            operators[stage] = counted(Counter(node.op_type for node in nodes))
            decisions[stage] = list(_decisions(nodes, softmaxes))
    for earlier, stage in pairwise(expected):
        if stage in decisions and earlier not in stages.nodes:
            decisions[stage].append("includes the stage before, whose result is no value of the graph")
    return grouped(operators, decisions)


def _decisions(nodes: Sequence[onnx_ir.Node], softmaxes: Collection[onnx_ir.Node]) -> Iterator[str]:
    for node in nodes:
        if node in softmaxes:
            yield "attention: not fused; separate products and a softmax"
        elif node.op_type == "Sqrt" and _follows_a_mean(node):
            yield "norm: not fused; a mean and a square root"
        elif node.op_type == "Erf":
            yield "activation: not fused; Erf and elementwise operators"
        elif pattern := next((each for end, each in _PATTERNS.items() if node.op_type.endswith(end)), None):
            yield f"{pattern}: fused as {node.op_type}"


def _follows_a_mean(root: onnx_ir.Node) -> bool:
    """A norm adds its epsilon between the mean and the root."""
    return any(node.op_type == "ReduceMean" for add in root.predecessors() for node in add.predecessors())
