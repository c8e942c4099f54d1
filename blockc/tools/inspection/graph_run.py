"""Anyone's graph, run as `validate` runs it, and measured stage by stage."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir

from blockc.bundle.manifest import Measure
from blockc.bundle.signature import EXPERT_IDS
from blockc.driver.graph_subject import GraphSubject
from blockc.driver.validate import examine, own_probes
from blockc.progress import Progress
from blockc.tools.inspection.graph_fusions import what_graph_fused
from blockc.tools.inspection.running import Range
from blockc.tools.inspection.sublayers import Became
from blockc.verify.comparison import Outcome
from blockc.verify.external.activations import Stages, largest_magnitude, masked_scores, split_into_stages
from blockc.verify.external.file import label
from blockc.verify.reports.report import Report
from blockc.verify.sublayers import Judged


@dataclass(frozen=True)
class GraphRun:
    report: Report
    """What `validate` reports, less the file that reproduces a failure."""
    errors: dict[str, dict[str, Measure]]
    """For each run, such as `in fp32`, each located stage's error on the graph's own input to it."""
    values: dict[str, str | None]
    """The graph's name for each located stage's result. None for a wrong stage that no value comes near."""
    unlocated: list[str]
    """The spec's stages that have no result among the graph's values."""
    ranges: list[Range]
    became: list[Became]
    origin: str
    """Where the reference's weights are from."""


def run_graph(
    subject: GraphSubject, model: onnx_ir.Model, files: Sequence[str], progress: Progress
) -> GraphRun:
    """The verdict covers the probes and the `files`. The stages are measured on the files, if any."""
    own = own_probes(subject, files)
    report, outcomes = examine(subject, own, progress)
    probes = own or subject.probes
    names = {probe.name for probe in probes}
    progress("Checking each sublayer", 0, 1)
    errors = {}
    values: dict[str, str | None] = {}
    streams = {}
    for outcome in outcomes:
        if outcome.setup.on_cache and not outcome.problems:
            continue
        measures = {}
        for judged in _judge(outcome, names):
            measures[judged.stage] = judged.measure
            if outcome is outcomes[0]:  # whole rows in fp32, where a value is matched most surely
                values[judged.stage] = judged.value and subject.graph_name(judged.value)
                streams[judged.stage] = largest_magnitude(x for rows in judged.found.values() for x in rows)
        if measures:
            errors[outcome.setup.name] = measures
    stages = split_into_stages(model, subject.activation_inputs, values)
    *inner, _ = (stage.name for stage in subject.reference.stages())
    expected = [*inner, *subject.contract.signature.outputs]
    unlocated = [name for name in expected if name not in values and name != EXPERT_IDS]
    progress("Measuring the ranges", 0, 1)
    peaks = subject.peaks([probe for probe in probes if probe.name not in outcomes[0].refused])
    source = subject.weights.source
    return GraphRun(
        report,
        errors,
        values,
        unlocated,
        list(_ranges(model, stages, values, streams, peaks)),
        what_graph_fused(model, stages, expected),
        f"weights from {source.repository.name}" if source else "RANDOM weights",
    )


def _judge(outcome: Outcome, probes: Collection[str]) -> Iterator[Judged]:
    ran = outcome.expected.only(set(probes) - outcome.refused)
    return (
        outcome.setup.sublayers(ran, outcome.faults) if ran.probes and outcome.setup.sublayers else iter(())
    )


def _ranges(
    model: onnx_ir.Model,
    stages: Stages,
    values: dict[str, str | None],
    streams: dict[str, float],
    peaks: dict[str, float],
) -> Iterator[Range]:
    scores = masked_scores(model)

    def by_node(nodes: Sequence[onnx_ir.Node]) -> list[tuple[float, str]]:
        results = ((node, str(x.name)) for node in nodes if node not in scores for x in node.outputs)
        return [(peaks[name], label(node)) for node, name in results if name in peaks]

    for stage, nodes in stages.nodes.items():
        if not (value := values[stage]):
            continue
        stream = max(streams[stage], peaks.get(value, 0.0))
        peak, where = max([(stream, "the stage's result"), *by_node(nodes)], key=lambda pair: pair[0])
        yield Range(stage, stream, peak, where)
    if others := by_node(stages.unlocated):
        yield Range("not located", None, *max(others))
