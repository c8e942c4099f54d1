"""A bundle as a subject: its saved graphs, and this machine's engine."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir

from blockc.backends import backend_of
from blockc.bundle.folder import GRAPH, Bundle
from blockc.bundle.manifest import Loss
from blockc.bundle.summary import not_run
from blockc.devices import CUDA
from blockc.driver.describe import signature_for
from blockc.driver.pinned import pinned_weights
from blockc.dtypes import DType
from blockc.errors import InputError, MachineError
from blockc.progress import Progress
from blockc.quantization.calibration import calibration_for
from blockc.quantization.stage import check_quantization, stored_matrices
from blockc.runtime.text import Tokenizer
from blockc.spec import SpecFile
from blockc.verify import Reference, make_probes
from blockc.verify.external.constants import restore_constants
from blockc.verify.external.file import read_graph
from blockc.verify.external.input_contract import InputContract
from blockc.verify.external.lint import find
from blockc.verify.external.precision import widen
from blockc.verify.full_length import check_full_length
from blockc.verify.reference_gpu import reference_device
from blockc.verify.reports.subject import Subject
from blockc.verify.rows import Probe
from blockc.verify.setups import best_engine, cpu_setups, device_setups


class BundleSubject(Subject):
    def __init__(self, bundle: Bundle, file: SpecFile, target: str | None, require_device: bool) -> None:
        self._bundle = bundle
        manifest = bundle.manifest
        self.graph = bundle.path / GRAPH
        self.file = file
        self.precision = manifest.precision
        self.target = target or manifest.target
        self.score = manifest.score
        self.limits = []
        why_not_run = self._why_not_run(require_device)
        self._can_run = not why_not_run
        self.weights = pinned_weights(bundle, file)
        if signature_for(file.spec, self.weights.parameters) != manifest.signature:
            cause = f"{file.path} has other inputs, outputs or limits than {bundle.path}"
            raise InputError(cause, "give the spec and the --set that it was compiled with")
        self._device = reference_device(file.spec, self._can_run and manifest.device == CUDA)
        backend = backend_of(manifest.target)
        rounded = self.weights.rounded(manifest.dtype, backend.rounds_only_matrices)
        parameters = {**rounded, **stored_matrices(bundle)}
        self.reference = Reference(file.spec, parameters, device=self._device.name)
        self.contract = InputContract(file.spec, manifest.signature)
        self.probes = make_probes(file.spec, manifest.signature)
        self.cover_tables(read_graph(self.graph), manifest.dtype)
        served = (read_graph(bundle.path / entry.graph) for entry in manifest.entries.values())
        self.findings = [finding for model in served for finding in find(model, self.target)]
        is_half = manifest.dtype is not DType.FP32 and not backend.runs_the_ir
        twins = {name: self._widened(name) for name in manifest.graphs} if is_half else {}
        self.setups = list(cpu_setups(bundle, twins))
        if why_not_run:
            self.limits.append(f"{not_run(manifest)}, only its graph on the CPU: {why_not_run}")
        else:
            self.setups += device_setups(bundle)
        if manifest.weights.source is None:
            self.limits.append("the weights are RANDOM")

    def tokenizer(self) -> Tokenizer | None:
        manifest = self._bundle.manifest
        return Tokenizer(self._bundle.path, manifest.text, manifest.signature) if manifest.text else None

    def accept(self, probe: Probe) -> list[Probe]:
        return probe.batches()

    def check_full_length(self, longest: int, progress: Progress) -> int:
        row = check_full_length(self._bundle, self.reference, self._device.spare_bytes, longest, progress)
        return row.tokens if row else longest

    def check_quantization(self, own: Sequence[Probe], progress: Progress) -> tuple[int, tuple[Loss, ...]]:
        if not self._bundle.manifest.quantization:
            return 0, ()
        held_out = calibration_for(self.file.spec, self.contract.signature, self.tokenizer(), None).held_out
        for probe in own:
            held_out.setdefault(probe.name, []).append(probe)
        engine = best_engine(self._bundle, self._can_run)
        original = replace(self.reference, parameters=self.weights.parameters)
        return check_quantization(
            engine, self.file, original, self.reference, self.probes, held_out, progress
        )

    def _widened(self, name: str) -> onnx_ir.Model:
        """A twin in fp32, made from the saved graph. A fresh one would say nothing about this file."""
        model = read_graph(self._bundle.path / name)
        restore_constants(model, self.file.spec, widen(model))
        return model

    def _why_not_run(self, require_device: bool) -> str | None:
        manifest = self._bundle.manifest
        backend = backend_of(manifest.target)
        try:
            backend.require_device(manifest.device)
            if backend.builds_plans and not manifest.plan:
                raise MachineError("its plan is not built", "run `blockc build` first")
        except MachineError as error:
            if require_device or backend.runs_the_ir:
                raise
            return error.problems[0].cause
        return None
