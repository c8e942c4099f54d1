"""A spec or a bundle, as text, a diagram or a page."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx_ir
from markupsafe import Markup

from blockc.backends import backend_of
from blockc.bundle.folder import PROGRAM, Bundle
from blockc.bundle.signature import FORWARD
from blockc.driver.compile import optimized_program
from blockc.driver.describe import Choices, signature_of
from blockc.driver.pinned import pinned_weights
from blockc.driver.text import save_text
from blockc.errors import CheckError, InputError, listing, one_line, printable
from blockc.frontend.weights import Weights, load_weights
from blockc.frontend.weights.seeded import seeded_weights
from blockc.ir.builder import build_graph
from blockc.ir.graph import Scope
from blockc.ir.storage import read_program
from blockc.onnx.lowering import lower
from blockc.progress import Progress, silent
from blockc.quantization.stage import stored_matrices
from blockc.runtime.arguments import whole_number
from blockc.runtime.text import Tokenizer
from blockc.spec import SpecFile
from blockc.spec.costs import Cost, costs
from blockc.tools.inspection import page
from blockc.tools.inspection.base import Files, Inspection, file_names
from blockc.tools.inspection.diagram import draw
from blockc.tools.inspection.flow import flow_of
from blockc.tools.inspection.running import stage_errors, stage_ranges
from blockc.tools.inspection.sublayers import what_became
from blockc.tools.inspection.text import became_lines, table
from blockc.verify import Reference, make_probes
from blockc.verify.own_inputs import read_inputs

Compile = Callable[..., Bundle]


class ModelInspection(Inspection):
    def __init__(
        self, file: SpecFile, engine: Bundle | Compile, choices: Choices, length: int | None
    ) -> None:
        self._file = file
        self._engine = engine
        self._backend = choices.backend
        self.target, self.dtype = choices.backend.name, choices.dtype
        spec = file.spec
        self.length = spec.limits.sequence if length is None else whole_number("length", length)
        if self.length > spec.limits.sequence or (spec.patches and self.length != spec.patches.tokens):
            takes = f"{'' if spec.patches else 'up to '}{spec.limits.sequence}"
            cause = f"`length` is {self.length}, and this model takes {takes}"
            raise InputError(cause, "correct it")
        done = engine.manifest.quantization if isinstance(engine, Bundle) else None
        rounded = f" and {done.activations} activations" if done and done.rounds_activations else ""
        self._quantization = f" with {done.kind} weights{rounded}" if done else ""
        self.costs = costs(spec, self.dtype, self.length)
        totals = (
            sum(getattr(x, name) for x in self.costs) for name in ("parameters", "flops", "cache_bytes")
        )
        self.total = Cost("total", *totals)
        # Only shapes are read. A switchable adapter's are in its checkpoint.
        parameters = self._weights().parameters if spec.adapters else seeded_weights(spec, 0)
        self._graph = build_graph(spec, parameters)
        if isinstance(engine, Bundle) and PROGRAM in engine.manifest.files:
            self._program = read_program(engine.path / PROGRAM)
        else:
            self._program = optimized_program(spec, parameters, choices.config)
        if isinstance(engine, Bundle):
            models = [onnx_ir.load(engine.path / entry.graph) for entry in engine.manifest.entries.values()]
            self._fusions = list(engine.manifest.fusions)
        else:
            lowered = [lower(graph, choices.config) for graph in self._program.entries.values()]
            models = [each.model for each in lowered]
            self._fusions = [fusion for each in lowered for fusion in each.fusions]
        self.became = what_became(models, () if self._backend.runs_the_ir else self._fusions)

    def summary(self) -> str:
        rows = [["", "parameters", "FLOPs", "cache bytes"]]
        rows += [
            [x.scope, f"{x.parameters:,}", f"{x.flops:,}", f"{x.cache_bytes:,}"]
            for x in [*self.costs, self.total]
        ]
        lines = [
            f"{self._file.spec.name} on {self.target}, {self.dtype}{self._quantization}",
            "",
            f"For one row of {self.length:,} tokens:",
        ]
        lines += table(rows)
        where = f" in the ONNX graph (for what `{self.target}` runs, see --kernels)"
        lines += ["", f"What each sublayer became{where if self._backend.runs_the_ir else ''}:"]
        lines += became_lines(self.became)
        return "\n".join(map(one_line, lines))

    def ir(self) -> str:
        """The entries that the engine runs."""
        return printable(str(self._program))

    def kernels(self) -> str:
        """Each entry's kernels and scratch memory, as the builder reported them."""
        if not isinstance(self._engine, Bundle):
            raise InputError("only a built engine has kernels", "compile the spec, and inspect its bundle")
        lists = self._backend.kernels(self._engine)
        return "\n\n".join("\n".join(map(one_line, each.lines())) for each in lists)

    def svg(self, layer: int = 0) -> str:
        """The data flow through one layer."""
        count = len(self._file.spec.layers)
        if whole_number("layer", layer, least=0) >= count:
            raise InputError(f"there is no layer {layer}", f"layers run from 0 to {count - 1}")
        flow = flow_of(self._graph, self._program.exports[FORWARD], self._fusions, Scope(layer=layer))
        return draw(flow, self._file.spec.name, f"layer {layer} of {count}, on {self.target} in {self.dtype}")

    def html(self, layer: int = 0, *, inputs: Files = (), progress: Progress = silent) -> str:
        """A self-contained page. It runs the `inputs`, or else the probes. A spec is compiled first."""
        diagram = self.svg(layer)
        file = self._file
        weights = self._weights()
        signature = signature_of(file.spec, self._graph)
        files = file_names(inputs)
        with tempfile.TemporaryDirectory(prefix="blockc-") as scratch:

            def tokenizer() -> Tokenizer | None:
                if isinstance(self._engine, Bundle):
                    folder, text = self._engine.path, self._engine.manifest.text
                else:
                    folder, text = Path(scratch), save_text(Path(scratch), file, weights)
                return Tokenizer(folder, text, signature) if text else None

            given = (read_inputs(Path(each), file.spec, signature, tokenizer) for each in files)
            probes = [part for each in given for part in each.batches()] or make_probes(file.spec, signature)
            ranges = stage_ranges(Reference(file.spec, weights.parameters), probes, progress)
            errors, failure = {}, ""
            try:  # the ranges matter most when fp16 fails
                bundle = self._bundle(Path(scratch, "bundle"), progress)
                rounded = weights.rounded(self.dtype, backend_of(self.target).rounds_only_matrices)
                reference = Reference(file.spec, {**rounded, **stored_matrices(bundle)})
                errors = stage_errors(bundle, file, reference, probes, progress)
            except CheckError as error:
                failure = error.render("The check fails: ")
        return page.render(
            "model.html",
            diagram=Markup(diagram),
            name=file.spec.name,
            target=self.target,
            dtype=self.dtype + self._quantization,
            origin=f"weights from {weights.source.repository.name}" if weights.source else "RANDOM weights",
            inputs=listing(files) or "the check's probes",
            length=self.length,
            costs=self.costs,
            total=self.total,
            became=self.became,
            errors=errors,
            failure=failure,
            ranges=ranges,
            ir=self.ir(),
        )

    def _weights(self) -> Weights:
        if isinstance(self._engine, Bundle):
            return pinned_weights(self._engine, self._file)
        return load_weights(self._file)

    def _bundle(self, folder: Path, progress: Progress) -> Bundle:
        if isinstance(self._engine, Bundle):
            return self._engine
        return self._engine(folder, graph_only=self._backend.builds_plans, progress=progress)
