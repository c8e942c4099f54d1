"""From a bundle or a graph to a report."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from blockc import verify
from blockc.backends import get_backend
from blockc.bundle.manifest import Loss
from blockc.bundle.opening import open_bundle
from blockc.driver.bundle_subject import BundleSubject
from blockc.driver.capacity import require_capacity
from blockc.driver.describe import signature_for
from blockc.driver.graph_subject import GraphSubject
from blockc.driver.pinned import pinned_spec
from blockc.dtypes import FP8, DType
from blockc.errors import CheckError, InputError, listing, reporting_lack_of_memory, suggest
from blockc.progress import Progress, silent
from blockc.quantization.matrix import Quantized
from blockc.spec import Settings, read_spec
from blockc.verify.comparison import Outcome, RunFailure
from blockc.verify.external.interface import Names
from blockc.verify.external.lint import KINDS, NEED_A_TARGET
from blockc.verify.own_inputs import read_inputs
from blockc.verify.reports.diagnosis import diagnose
from blockc.verify.reports.effects import measure_effects
from blockc.verify.reports.report import Effect, Failure, ProbeResult, Report, Run
from blockc.verify.reports.reproducer import with_reproducer
from blockc.verify.reports.sensitivity import measure_sensitivity
from blockc.verify.reports.subject import Subject
from blockc.verify.routing import unreached_experts
from blockc.verify.rows import Probe
from blockc.verify.verdict import run_setups

_DTYPES = (*DType, "int8", FP8)


@reporting_lack_of_memory
def validate(
    subject: str | os.PathLike[str],
    spec: str | os.PathLike[str] | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    set: Settings = (),
    map: Names = (),
    inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    against: verify.Subject | None = None,
    dtype: str | None = None,
    target: str | None = None,
    fail_on: str | Iterable[str] = (),
    sensitivity: bool = False,
    require_device: bool = False,
    failures: str | os.PathLike[str] = "build/failures",
    progress: Progress = silent,
) -> Report:
    """Check a bundle, or any ONNX graph of a spec, against the PyTorch reference.

    A wrong result raises nothing: the report's `passed` is False, and so is the report as a condition.

    Args:
        subject: A bundle's folder, or an ONNX file.
        spec: The YAML file that describes the graph. A bundle holds its own.
        weights: A checkpoint file, folder or Hugging Face id, in place of `weights.source`.
        set: Overrides of keys in `spec`.
        map: The roles of a graph's unconventional inputs and outputs, such as `{"ids": "input_ids"}`.
        inputs: Files of your own inputs, to add to the probes: `.npz`, `.safetensors` or text.
        against: Your own module or function, or an `.npz` file of its inputs and outputs.
        dtype: The precision that the subject must have. Default: it is held to the one that it has.
        target: The target whose operators the findings go by. Default: a bundle's own.
        fail_on: The kinds of finding that fail the validation, or `all`.
        sensitivity: Also plant faults in the model, and report which of them this check would catch.
        require_device: Fail if a GPU bundle's engine cannot be run here, rather than check its graph.
        failures: The folder for an input that reproduces a failure.
        progress: Called with the stage's name, the steps done and the steps in all.

    Raises:
        InputError: The graph, bundle, spec, checkpoint or an option is wrong.
        MachineError: This machine lacks something that the check needs.
    """
    path = Path(subject)
    if target is not None:
        get_backend(target)
    if dtype not in (None, *_DTYPES):
        raise InputError(f"there is no dtype `{dtype}`", suggest(str(dtype), _DTYPES))
    failing = _failing_kinds(fail_on, has_target=path.is_dir() or target is not None)
    with tempfile.TemporaryDirectory(prefix="blockc-") as scratch:
        progress("Reading the graph and the weights", 0, 1)
        opened = _open(path, spec, weights, set, map, target, require_device, Path(scratch))
        files = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        report, _ = examine(opened, own_probes(opened, files), progress, sensitivity, Path(failures))
        if against is not None:
            report = _compare(report, opened, against, progress)
    if dtype not in (None, *report.precision.split("+")) and not report.failure:
        failure = Failure(cause=f"it computes in {report.precision}, at least in part, and should in {dtype}")
        report = report.model_copy(update={"failure": failure})
    if report.target is None and failing.issuperset(NEED_A_TARGET):
        note = "no target's operators were looked up, since --target names none"
        report = report.model_copy(update={"limits": (*report.limits, note)})
    findings = tuple(each.model_copy(update={"fails": each.kind in failing}) for each in report.findings)
    passed = report.failure is None and not any(each.fails for each in findings)
    return report.model_copy(update={"subject": str(path), "findings": findings, "passed": passed})


def assert_valid(
    subject: str | os.PathLike[str], spec: str | os.PathLike[str] | None = None, **options: Any
) -> Report:
    """`validate` for a test: raises `AssertionError` with the report unless it passes."""
    __tracebackhide__ = True
    if not (report := validate(subject, spec, **options)).passed:
        raise AssertionError(report.summary())
    return report


def _failing_kinds(fail_on: str | Iterable[str], has_target: bool) -> frozenset[str]:
    lists = [fail_on] if isinstance(fail_on, str) else fail_on
    kinds = [kind.strip() for each in lists for kind in each.split(",")]
    for kind in kinds:
        if kind not in (*KINDS, "all"):
            raise InputError(f"there is no finding `{kind}`", suggest(kind, [*KINDS, "all"]))
        if kind in NEED_A_TARGET and not has_target:
            raise InputError(f"`{kind}` is found only for a named target", "add --target")
    return frozenset(KINDS if "all" in kinds else kinds)


def _open(
    path: Path,
    spec: str | os.PathLike[str] | None,
    weights: str | os.PathLike[str] | None,
    settings: Settings,
    names: Names,
    target: str | None,
    require_device: bool,
    scratch: Path,
) -> Subject:
    if not path.exists():
        raise InputError(f"there is no {path}", "give a bundle's folder or an ONNX file")
    if path.is_dir():
        if not (path / "manifest.json").exists() and (graphs := sorted(path.glob("*.onnx"))):
            raise InputError(
                f"{path} is not a bundle", f"name the graph itself: {listing(f'{x}' for x in graphs)}"
            )
        if names or (settings and spec is None):
            raise InputError("a bundle states its own names and settings", "remove --map and --set")
        bundle = open_bundle(path)
        file = pinned_spec(bundle, weights) if spec is None else read_spec(spec, settings, weights)
        return BundleSubject(bundle, file, target, require_device)
    if spec is None:
        raise InputError(
            f"{path} is a graph, and there is no spec to compare it with",
            "give --spec; `blockc import` writes one for a Hugging Face model or a checkpoint",
        )
    if require_device:
        raise InputError("a bare graph is checked on the CPU", "remove --require-device")
    file = read_spec(spec, settings, weights)
    require_capacity(file, scratch)
    return GraphSubject(path, file, names, target, scratch)


def own_probes(subject: Subject, files: Iterable[str | os.PathLike[str]]) -> list[Probe]:
    described = subject.file.spec, subject.contract.signature, subject.tokenizer, subject.takes_positions
    given = (read_inputs(Path(file), *described) for file in dict.fromkeys(files))
    return [probe for each in given for probe in subject.accept(each)]


def examine(
    subject: Subject,
    own: list[Probe],
    progress: Progress,
    sensitivity: bool = False,
    failures: Path | None = None,
) -> tuple[Report, list[Outcome]]:
    """The report, and the runs behind it. An input that reproduces a failure is saved only in `failures`."""
    names = {probe.name for probe in own}
    limits = subject.limits
    # The last setup of each precision is the nearest to the real engine.
    by_precision = {setup.precision: setup for setup in subject.setups if setup.probes is None}
    expected = verify.expect(subject.file, subject.reference, subject.probes + own, by_precision, progress)
    outcomes = list(run_setups(subject.setups, expected, progress, names))
    failure = None
    if (last := outcomes[-1]).problems:
        failure, probe = diagnose(subject, last.setup, last, progress)
        if probe and failures:
            failure = with_reproducer(failure, subject, last.setup, probe, failures)
    effects: list[Effect] = []
    kernels, losses = 0, tuple[Loss, ...]()
    longest = max(probe.real.shape[1] for probe in expected.probes)
    try:
        if not failure:
            longest = subject.check_full_length(longest, progress)
            kernels, losses = subject.check_quantization(own, progress)
    except CheckError as error:
        first = error.problems[0]
        failure = Failure(cause=first.cause, suggests=(first.remedy,), place=first.place)
    if own:
        real = by_precision[subject.setups[-1].precision]
        with suppress(RunFailure):  # which the report holds already
            effects += measure_effects(
                real.start().run, _unquantised(subject, expected.only(names)), subject.score
            )
    if unreached := unreached_experts(expected.answers):
        limits = [*limits, f"no probe reached {listing(unreached, 4)}"]
    if sensitivity and failure:
        limits = [*limits, "no faults were planted, because the check fails without them"]
    plants = sensitivity and not failure
    planted = measure_sensitivity(list(by_precision.values()), expected, progress) if plants else ()
    report = Report(
        passed=failure is None,
        subject=str(subject.graph),
        spec=str(subject.file.path),
        precision=subject.precision,
        target=subject.target,
        longest=longest,
        runs=tuple(map(_run, outcomes)),
        kernels=kernels,
        losses=losses,
        failure=failure,
        against=None,
        findings=tuple(subject.findings),
        limits=tuple(limits),
        effects=tuple(effects),
        sensitivity=tuple(planted),
    )
    return report, outcomes


def _unquantised(subject: Subject, expected: verify.Expectation) -> verify.Expectation:
    """A task feels the quantisation too, which the check's own reference shares with the engine."""
    if not any(isinstance(each, Quantized) for each in expected.reference.parameters.values()):
        return expected
    reference = verify.Reference(subject.file.spec, subject.weights.parameters)
    return verify.expect(subject.file, reference, expected.probes, [], silent)


def _run(outcome: Outcome) -> Run:
    setup = outcome.setup
    names: Sequence[str] = list(dict.fromkeys(probe.name for probe in outcome.expected.probes))
    return Run(
        name=setup.name,
        device=outcome.device,
        precision=setup.precision,
        passed=not outcome.problems,
        outputs=outcome.outputs,
        probes=tuple(
            ProbeResult(name=name, measure=outcome.by_probe.get(name), fault=outcome.faults.get(name))
            for name in names
        ),
        sublayers=outcome.sublayers,
    )


def _compare(report: Report, subject: Subject, against: verify.Subject, progress: Progress) -> Report:
    file = subject.file
    parameters = subject.weights.parameters
    try:
        comparison = verify.compare(file, parameters, signature_for(file.spec, parameters), against, progress)
    except CheckError as error:
        first = error.problems[0]
        failure = report.failure or Failure(cause=first.cause, suggests=(first.remedy,), place=first.place)
        hints = (*failure.suggests, *([f"also, {first.cause}; {first.remedy}"] if report.failure else []))
        return report.model_copy(update={"failure": failure.model_copy(update={"suggests": hints})})
    return report.model_copy(update={"against": comparison})
