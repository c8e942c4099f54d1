"""An ONNX file from any producer, as the subject of `validate`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir

from blockc.backends.runner import Runner, Tensors
from blockc.bundle.signature import EXPERT_IDS
from blockc.driver.describe import routers_of, signature_of
from blockc.driver.text import save_text
from blockc.dtypes import DType
from blockc.errors import InputError, listing
from blockc.frontend.weights import Parameters, load_weights
from blockc.frontend.weights.tensors import Rounded, Shifted
from blockc.ir.builder import build_graph
from blockc.runtime.text import Tokenizer
from blockc.spec import SpecFile
from blockc.verify import Reference
from blockc.verify.comparison import RunFailure, Setup
from blockc.verify.external.activations import Recorder, add_peaks
from blockc.verify.external.constants import perturb, restore_constants
from blockc.verify.external.file import nodes, read_graph
from blockc.verify.external.input_contract import contract_of
from blockc.verify.external.instrument import Edit, InstrumentedGraph, expose
from blockc.verify.external.interface import (
    CACHE_POSITIONS,
    CAUSAL_MASK,
    FORMS,
    POSITIONS,
    USES_CACHE,
    Interface,
    Names,
    infer_interface,
)
from blockc.verify.external.io_adapter import IOAdapter
from blockc.verify.external.lint import NO_MASK, find
from blockc.verify.external.matching import UncertainConstants, match_sublayers
from blockc.verify.external.precision import PEAK, precision_of, round_values
from blockc.verify.external.weight_matching import match_weights
from blockc.verify.probes import LEFT, STEPPED
from blockc.verify.reports.subject import Subject
from blockc.verify.rows import POSITION_IDS, Probe, rows_of

_FP16_ROUNDS_TO_INFINITY = 65520


class GraphSubject(Subject):
    def __init__(self, path: Path, file: SpecFile, names: Names, target: str | None, scratch: Path) -> None:
        self.graph = path
        self.file = file
        self.target = target
        self._scratch = scratch
        model = read_graph(path)
        if file.written.weights.source is None and not file.states("weights.seed"):
            raise InputError(
                f"{file.path} names no weights, so there is nothing to compare the graph with",
                "give the checkpoint that the graph was exported from, as `weights.source` or --weights; "
                "for a graph that blockc compiled with random weights, add --set weights.seed=0",
                file.place("weights"),
            )
        self.weights = load_weights(file)
        self.precision = precision_of(model)
        ir_graph = build_graph(file.spec, self.weights.parameters)
        self._interface = infer_interface(model, signature_of(file.spec, ir_graph), names)
        self._routers = routers_of(ir_graph) if EXPERT_IDS in self._interface.outputs else ()
        self.contract = contract_of(self._interface, file.spec)
        self.probes = self.contract.probes()
        self.findings = find(model, target)
        if self.contract.unmasked:
            self.findings.append(NO_MASK)
        self.score = file.written.head.score.value if file.written.head else "identity"
        self._is_quantised = any(
            sign in node.op_type for node in nodes(model) for sign in ("uantize", "Integer", "NBits")
        )
        self._instrumented = InstrumentedGraph(path, model, scratch)
        self._weight_constants: set[str] = set()
        self.reference = Reference(file.spec, self._stored_parameters(model), fp32_angles=True)
        self._uncertain = self._find_uncertain() if self.precision != "fp32" else None
        if self._gives_the_last_token_only():
            self._interface = replace(self._interface, is_last_only=True)
        self.setups = [
            self._setup(self._interface, precision, on_cache)
            for precision in dict.fromkeys(["fp32", self.precision])
            for on_cache in ((False, True) if self._interface.caches else (False,))
        ]
        self.limits = list(self._limits())
        self.cover_tables(model, self.precision)
        self.takes_positions = POSITIONS in self._interface.inputs and not file.spec.encoder
        if self.takes_positions:
            self._cover_position_ids()

    def tokenizer(self) -> Tokenizer | None:
        text = save_text(self._scratch, self.file, self.weights)
        return Tokenizer(self._scratch, text, self.contract.signature) if text else None

    def accept(self, probe: Probe) -> list[Probe]:
        return self.contract.accept(probe)

    def other_masks(self, setup: Setup) -> Iterator[tuple[str, Setup]]:
        for role in self._interface.signature.masks.values():
            port = self._interface.inputs.get(role)
            if not port or port.form == "lengths":
                continue
            for form in ("real", "padding", "additive") if port.dtype.kind == "f" else ("real", "padding"):
                if form != port.form:
                    how = "inverted" if "additive" not in (form, port.form) else "in another form"
                    yield (
                        f"the error is gone when the mask is {how}: `{port.name}` seems to take "
                        f"{FORMS[form]}. If that is meant, say so with --map '{port.name}={role}:{form}'",
                        self._setup(self._interface.with_form(role, form), setup.precision, setup.on_cache),
                    )

    def feed(self, setup: Setup, probe: Probe) -> Tensors:
        calls: list[Tensors] = []
        with suppress(RunFailure):
            graph = self._start(setup.precision)
            IOAdapter(graph, self._interface, self.file.spec, setup.on_cache, calls.append).run(probe.inputs)
        halves = self._instrumented.halves if self.precision == "fp16" else {}
        return {name: x.astype("float16") if name in halves else x for name, x in calls[-1].items()}

    def overflowing(self, probe: Probe) -> str | None:
        graph = self._instrumented.start(partial(round_values, halves=self._instrumented.halves, peaks=True))
        calls: list[Tensors] = []
        IOAdapter(graph, self._interface, self.file.spec, False, calls.append).run(probe.inputs)
        peaks = ((name, x) for call in calls for name, x in graph.run(call).items() if name.startswith(PEAK))
        name = next((name for name, x in peaks if _FP16_ROUNDS_TO_INFINITY <= x < float("inf")), None)
        return name and name.removeprefix(PEAK).rpartition(":")[0]

    def hints(self) -> list[str]:
        hint = "the graph is quantised, and this check allows only for rounding"
        return [hint] if self._is_quantised else []

    @property
    def activation_inputs(self) -> set[str]:
        """The graph's inputs that hold content, and not a mask or positions."""
        interface = self._interface
        others = {*interface.signature.masks.values(), POSITIONS, CACHE_POSITIONS, CAUSAL_MASK, USES_CACHE}
        ports = [port for role, port in interface.inputs.items() if role not in others]
        return {port.name for port in ports} | {port.name for port, _ in interface.caches}

    def graph_name(self, name: str) -> str:
        """A trace gives the outputs under the spec's names, and every other value under the graph's."""
        port = self._interface.outputs.get(name)
        return port.name if port else name

    def peaks(self, probes: Sequence[Probe]) -> dict[str, float]:
        """The largest magnitude of each of the graph's float values, in fp32."""
        if not probes:
            return {}

        def record(edit: Edit, batches: Sequence[Probe]) -> Recorder:
            recorder = Recorder(self._start("fp32", edit))
            for batch in batches:
                with suppress(RunFailure):  # a graph with a baked shape, whose report says so
                    IOAdapter(recorder, self._interface, self.file.spec, False).run(batch.inputs)
            return recorder

        # Few files state their inner types, so a first run shows which values are floats.
        floats = record(partial(expose, wanted=None), [min(probes, key=lambda x: x.real.size)]).floats
        # Padded positions may hold anything, so the rows of a padded batch run alone.
        batches = []
        for probe in probes:
            if all(probe.signature.mask(probe.inputs, axis).all() for axis in probe.signature.masks):
                batches.append(probe)
            else:
                for row in rows_of([probe]):
                    batches += self.contract.batched(probe.name, [row], self.contract.sides[0])
        return record(partial(add_peaks, names=floats), batches).peaks

    def _cover_position_ids(self) -> None:
        (probe,) = self.contract.uneven_positions()
        if self.contract.unmasked and self._heeds_positions(probe):
            # Without a mask, transformers takes each jump for the start of another text.
            limit = "`position_ids` has an effect, but with no mask only consecutive ones were compared"
            self.limits.append(limit)
        else:
            self.probes.append(probe)

    def _heeds_positions(self, probe: Probe) -> bool:
        run = self.setups[0].start().run
        consecutive = {name: x for name, x in probe.inputs.items() if name != POSITION_IDS}
        with suppress(RunFailure):
            first, second = run(probe.inputs), run(consecutive)
            return not all(np.array_equal(first[name], second[name]) for name in first)
        return False

    def _stored_parameters(self, model: onnx_ir.Model) -> Parameters:
        """The parameters, rounded as in the graph.

        Mixed precision keeps some parameters in fp32, and Gemma rounds its gains before it adds 1.
        """
        exact, rounded = self.weights.parameters, self.weights.rounded(DType(self.precision))
        if self.precision == "fp32":
            return exact
        early = {
            name: Shifted(Rounded(x.source.source, x.dtype, name), x.source.amount)
            for name, x in rounded.items()
            if isinstance(x, Rounded) and isinstance(x.source, Shifted)
        }
        forms = exact, {**rounded, **early}, rounded
        stored = dict(rounded)
        for form, match in zip(forms, match_weights(model, self.file.spec, *forms), strict=True):
            stored |= {name: form[name] for name in form.keys() - match.missing}
            self._weight_constants |= match.constants
        return stored

    def _find_uncertain(self) -> UncertainConstants | None:
        self._instrumented.require_valid()
        model = self._instrumented.widened()
        names = [str(value.name) for value in self._restore(model)]
        outputs = {role: port.name for role, port in self._interface.outputs.items()}
        values = onnx_ir.convenience.create_value_mapping(model.graph)
        return UncertainConstants(self.precision, names, values, outputs) if names else None

    def _gives_the_last_token_only(self) -> bool:
        """An exporter may leave the length of the logits symbolic, so this runs the graph to find out."""
        probe = next((each for each in self.probes if each.real.shape[1] > 1), None)
        if not (self.file.spec.generates and "logits" in self._interface.outputs and probe):
            return False
        if self._interface.inputs[self.file.spec.main_input].size(1) == 1:
            return False
        interface = replace(self._interface, is_last_only=True)
        try:
            IOAdapter(self._start("fp32"), interface, self.file.spec, False).run(probe.inputs)
        except RunFailure:
            return False
        return True

    def _restore(self, model: onnx_ir.Model) -> list[onnx_ir.Value]:
        return restore_constants(model, self.file.spec, self._instrumented.halves, self._weight_constants)

    def _start(self, precision: str, *edits: Edit) -> Runner:
        if self.precision == "fp32":
            return self._instrumented.start(*edits) if edits else self._instrumented.as_it_is()
        if precision == "fp32":
            return self._instrumented.start(self._restore, *edits)
        return self._instrumented.start(partial(round_values, halves=self._instrumented.halves), *edits)

    def _setup(self, interface: Interface, precision: str, on_cache: bool) -> Setup:
        def adapted(graph: Runner) -> Runner:
            return IOAdapter(graph, interface, self.file.spec, on_cache)

        def traced(wanted: Collection[str] | None) -> Runner:
            return adapted(self._start(precision, partial(expose, wanted=wanted)))

        def perturb_constants(model: onnx_ir.Model) -> None:
            perturb(self._restore(model), self._instrumented.halves)

        uncertain = self._uncertain if precision == "fp32" else None
        return Setup(
            precision,
            lambda: adapted(self._start(precision)),
            on_cache,
            probes=[self.contract.renamed(name) for name in (*STEPPED, LEFT)] if on_cache else None,
            sublayers=partial(match_sublayers, traced, self._routers, precision, uncertain),
            routers=self._routers,
            clears_padding=False,
            perturbed=(lambda: adapted(self._instrumented.start(perturb_constants))) if uncertain else None,
            coarsest=uncertain.precision if uncertain else None,
        )

    def _limits(self) -> Iterator[str]:
        interface, contract = self._interface, self.contract
        if contract.signature.masks and not contract.unmasked and len(contract.sides) == 1:
            yield f"padding was tried on the {contract.sides[0]} only: the graph's inputs promise no more"
            if contract.sides[0] == "right" and all(each.attention.causal for each in self.file.spec.layers):
                role = self.file.spec.main_mask
                yield (
                    "so THE MASK IS NOT TESTED, since no causal token sees padding on its right. "
                    f"If you pad on the left, add --map '{interface.inputs[role].name}={role}:left:right'"
                )
        if contract.absent:
            yield f"the graph has no {listing(contract.absent)}, so the defaults were used"
        if interface.ignored:
            yield f"NOT COMPARED, as --map asks: {listing(interface.ignored, 4)}"
        if interface.is_last_only:
            yield "logits are given, and so compared, for the last token only"
        if self._uncertain:
            names = self._uncertain.constants
            yield (
                f"neither the spec nor the checkpoint explains {len(names)} constants, so the stages that "
                f"use them are held to {self.precision} only, which can hide faults: {listing(names, 3)}"
            )
        if self.precision != "fp32":
            yield f"{self.precision} was simulated by rounding each operator's result; no GPU kernel ran"
