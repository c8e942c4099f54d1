"""What each sublayer became on the target, and why."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import onnx_ir

from blockc.bundle.manifest import Fusion, stage_of
from blockc.onnx.conventions import INDEX_NODES, LAYER, function_kind


@dataclass(frozen=True)
class Became:
    scope: str
    """Such as `layers.0-5.attention`, where several layers became the same."""
    operators: str
    decisions: tuple[str, ...]


def what_became(models: Sequence[onnx_ir.Model], fusions: Sequence[Fusion]) -> list[Became]:
    operators: dict[str, Counter[str]] = defaultdict(Counter)
    for model in models:
        indexing = set(model.metadata_props.get(INDEX_NODES, "").splitlines())
        for name, kind in _operators(model):
            if name not in indexing and (stage := stage_of(name)):
                operators[stage][kind] += 1
    decisions = defaultdict(list)
    for fusion in fusions:
        if stage := stage_of(fusion.scope):
            decisions[stage].append(_decision(fusion))
    return grouped({scope: counted(counts) for scope, counts in operators.items()}, decisions)


def counted(counts: Counter[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.items())


def grouped(operators: Mapping[str, str], decisions: Mapping[str, Sequence[str]]) -> list[Became]:
    """Layers that became the same share one entry."""
    layers = defaultdict(list)
    for scope, listed in operators.items():
        number = re.search(r"\d+", scope)
        summary = re.sub(r"\d+", "{}", scope), listed, tuple(dict.fromkeys(decisions[scope]))
        layers[summary].append(int(number[0]) if number else 0)
    return [Became(scope.format(_ranges(ids)), listed, why) for (scope, listed, why), ids in layers.items()]


def _operators(model: onnx_ir.Model) -> Iterator[tuple[str, str]]:
    """Each node's name and kind. A layer's function is expanded, and a kernel's function counts as one."""
    for node in model.graph:
        if function_kind(node.op_type) != LAYER:
            yield str(node.name), node.op_type
            continue
        for inner in model.functions[node.op_identifier()]:
            if inner.op_type != "Constant":
                yield f"{node.name}.{inner.name}", function_kind(inner.op_type)


def _decision(fusion: Fusion) -> str:
    became = f"fused as {fusion.kernel}" if fusion.kernel else "not fused"
    return "; ".join(filter(None, [f"{fusion.pattern}: {became}", fusion.note, *fusion.reasons]))


def _ranges(numbers: list[int]) -> str:
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])  # constant along a consecutive run
    runs = [[number for _, number in run] for _, run in groups]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
