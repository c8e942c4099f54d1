"""Anyone's ONNX graph, as text or a page. No view here shows what blockc would compile from the spec."""

import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import onnx_ir

from blockc.bundle.summary import labelled
from blockc.driver.capacity import require_capacity
from blockc.driver.graph_subject import GraphSubject
from blockc.errors import InputError, listing, one_line, reporting_lack_of_memory
from blockc.progress import Progress, silent
from blockc.spec import SpecFile
from blockc.tools.inspection import page
from blockc.tools.inspection.base import Files, Inspection, file_names
from blockc.tools.inspection.graph_run import GraphRun, run_graph
from blockc.tools.inspection.text import became_lines, table
from blockc.verify.external.file import constants, fed_inputs, nodes, read_graph
from blockc.verify.external.interface import Names
from blockc.verify.external.lint import Finding, find
from blockc.verify.external.precision import precision_of


class GraphInspection(Inspection):
    """A graph with no spec, which is read and never run."""

    def __init__(self, path: Path, target: str | None) -> None:
        self._path = path
        self._target = target
        self._model = read_graph(path)

    @property
    def findings(self) -> list[Finding]:
        return find(self._model, self._target)

    def summary(self) -> str:
        findings = [line for finding in self.findings for line in finding.lines()]
        return labelled(str(self._path), self._facts() | {"findings": findings or ["none"]})

    def ir(self) -> str:
        raise InputError(
            "the IR is what blockc compiles from a spec, and an ONNX graph has none",
            "remove --ir; for blockc's own IR, inspect the spec alone",
        )

    def kernels(self) -> str:
        raise InputError(
            "only a built engine has kernels, and a runtime chooses a graph's when it loads the file",
            "remove --kernels; for blockc's own kernels, compile the spec and inspect its bundle",
        )

    def svg(self, layer: int = 0) -> str:
        raise _no_diagram("--svg")

    def html(self, layer: int = 0, *, inputs: Files = (), progress: Progress = silent) -> str:
        raise InputError(
            f"the page compares {self._path} with a spec, and none is given",
            "give --spec; `blockc import` writes one for a Hugging Face model or a checkpoint",
        )

    def _facts(self) -> dict[str, list[str]]:
        model = self._model

        def ports(values: Iterable[onnx_ir.Value]) -> list[str]:
            lines = [f"{value.name}: {str(value.dtype).lower()}{value.shape or ''}" for value in values]
            return lines if len(lines) <= 8 else [*lines[:7], f"and {len(lines) - 7} more"]

        size = sum(value.const_value.nbytes for value in constants(model) if value.const_value is not None)
        counts = Counter(node.op_type for node in nodes(model))
        return {
            "producer": [f"{model.producer_name or 'not stated'}, opset {model.opset_imports.get('')}"],
            "weights": [f"{size / 1e6:,.1f} MB, computed in {precision_of(model)}"],
            "inputs": ports(fed_inputs(model)),
            "outputs": ports(model.graph.outputs),
            "operators": [listing((f"{count} {name}" for name, count in counts.most_common()), 40)],
        }


class CheckedGraphInspection(GraphInspection):
    """A graph with its spec. It is run when a view first needs that, once for each set of inputs."""

    def __init__(
        self, path: Path, target: str | None, file: SpecFile, names: Names, inputs: Files, progress: Progress
    ) -> None:
        super().__init__(path, target)
        self._file = file
        self._names = names
        self._inputs = file_names(inputs)
        self._progress = progress
        self._runs: dict[tuple[str, ...], GraphRun] = {}

    @property
    def run(self) -> GraphRun:
        return self._run_on(self._inputs, self._progress)

    @property
    def findings(self) -> list[Finding]:
        return list(self.run.report.findings)

    def summary(self) -> str:
        run = self.run
        lines = []
        for name, errors in run.errors.items():
            rows = [["", "error", "budget", "used", ""]]
            for stage, each in errors.items():
                numbers = f"{each.overall.error:.1e}", f"{each.overall.budget:.1e}", f"{each.share:.0%}"
                rows.append([stage, *numbers, "" if each.passed else "FAILED"])
            lines += ["", f"Error against budget, {name}:", *table(rows, ends_in_text=True)]
        if run.unlocated:
            lines.append(f"  not located among the graph's values: {listing(run.unlocated, 6)}")
        if run.ranges:
            rows = [["", "stream", "peak", "at"]]
            for x in run.ranges:
                rows.append(
                    [x.stage, "" if x.stream is None else f"{x.stream:.3g}", f"{x.peak:.3g}", x.where]
                )
            lines += ["", "Activation range in this graph:", *table(rows, ends_in_text=True)]
        lines += ["", "What each sublayer is in this graph:", *became_lines(run.became)]
        facts = labelled(str(self._path), self._facts())
        return "\n".join([facts, *map(one_line, lines), "", run.report.summary()])

    def html(self, layer: int = 0, *, inputs: Files = (), progress: Progress = silent) -> str:
        """A self-contained page of the graph's verdict, findings, errors, ranges and operators."""
        if layer:
            raise _no_diagram("--layer")
        files = file_names(inputs) or self._inputs
        run = self._run_on(files, self._progress if progress is silent else progress)
        return page.render(
            "graph.html",
            name=str(self._path),
            facts=self._facts(),
            run=run,
            report=run.report,
            inputs=listing(files) or "the check's probes",
        )

    @reporting_lack_of_memory
    def _run_on(self, files: tuple[str, ...], progress: Progress) -> GraphRun:
        if files not in self._runs:
            with tempfile.TemporaryDirectory(prefix="blockc-") as scratch:
                progress("Reading the graph and the weights", 0, 1)
                require_capacity(self._file, Path(scratch))
                subject = GraphSubject(self._path, self._file, self._names, self._target, Path(scratch))
                self._runs[files] = run_graph(subject, self._model, files, progress)
        return self._runs[files]


def _no_diagram(option: str) -> InputError:
    return InputError(
        "the diagram shows a layer as blockc compiles it, which is not this graph",
        f"remove {option}; with --spec, the summary and the page list this graph's operators by sublayer",
    )
