"""The check of a saved bundle against the reference. Each function raises `CheckError` unless it passes."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir

from blockc.check.budget import conclusive, loosest, measure, tight
from blockc.check.expectation import CHECK_THE_SCALES, Expectation
from blockc.check.hosts import Host, host_for
from blockc.check.probes import STEPPED
from blockc.check.routing import choices, measure_routing, unreached_experts
from blockc.check.sublayers import judge_sublayers
from blockc.check.truth import Values
from blockc.engines import DEVICE_PASSES, GPU_TARGETS, GraphRunner, Tensors
from blockc.errors import CheckError, Place, Problem
from blockc.executor import Executor
from blockc.progress import Progress, track
from blockc.runtime.bundle import Bundle
from blockc.runtime.cache import Stepped
from blockc.runtime.engine import Engine
from blockc.runtime.manifest import CheckResult, Measure
from blockc.runtime.signature import EXPERT_IDS
from blockc.runtime.start import start_runner
from blockc.runtime.summary import describe

Measures = dict[str, Measure]

# An output of zeros has an error of 1.
_ADMITS_ANYTHING = 0.5
_REPORT_IT = (
    "this is a fault in blockc or the runtime, not in the spec; --no-fuse or another --target may avoid it"
)


def check_graph(
    bundle: Bundle, twins: Mapping[str, onnx_ir.Model], expected: Expectation, progress: Progress
) -> tuple[CheckResult, Expectation]:
    """On the CPU. Half precision hides wiring faults, so each such graph comes with a twin in fp32.

    Also returns the expectation as it is when the reference picks the experts that the graph does.
    """
    manifest = bundle.manifest
    if manifest.target in GPU_TARGETS:
        _require_checkable_on_device(expected, manifest.precision)

    def judged(judge: _Judge) -> tuple[Measures, str, Measures, Measures]:
        structure = judge.graph(host_for(bundle, judge.stepped, twins), "fp32")[1] if twins else {}
        return structure, *judge.graph(host_for(bundle, judge.stepped), manifest.dtype)

    whole = _Judge(bundle, expected, progress, stepped=False)
    structure, device, outputs, sublayers = judged(whole)
    steps: Measures = {}
    if manifest.decoding:
        _, _, steps, _ = judged(_Judge(bundle, expected.only(STEPPED), progress, stepped=True))
    result = CheckResult(
        device=device,
        engine_has_run=manifest.target not in GPU_TARGETS,
        probes=tuple(probe.name for probe in expected.probes),
        longest=max(probe.real.shape[1] for probe in expected.probes),
        outputs=outputs,
        sublayers=sublayers,
        structure=structure,
        steps=steps,
        unreached_experts=unreached_experts(whole.expected.answers),
    )
    return result, whole.expected


def check_engine(bundle: Bundle, expected: Expectation, progress: Progress) -> CheckResult:
    """The bundle's real engine, once its graph has passed."""
    progress("Starting the engine", 0, 1)
    runner, precision = start_runner(bundle), bundle.manifest.precision
    judge = _Judge(bundle, expected, progress, stepped=bundle.manifest.decoding is not None)
    for _ in range(DEVICE_PASSES):
        outputs, problems = judge.outputs(runner, precision, strictly=True)
        if problems:
            raise CheckError(
                [*problems, Problem(f"the graph passes on the CPU, and fails on {runner.device}")]
            )
    return bundle.passed_check().confirmed_on(runner.device, outputs)


def _require_checkable_on_device(expected: Expectation, precision: str) -> None:
    """A GPU engine shows only its outputs, so no sublayer can make up for a budget that admits anything."""
    rounded = {name: expected.answers.rounded[precision][name] for name in expected.answers.outputs}
    noise = measure(rounded, expected.answers, expected.rows, precision)
    for name, result in noise.items():
        if not result.overall.budget < _ADMITS_ANYTHING:
            raise CheckError(
                f"the check is inconclusive: rounding to {precision} alone moves `{name}` by "
                f"{result.overall.noise:.0%}, so a right GPU engine could not be told from a wrong one",
                "use --target cpu, whose sublayers can be judged one by one"
                if precision == "fp32"
                else "this model needs a more precise --dtype",
            )


class _Judge:
    def __init__(self, bundle: Bundle, expected: Expectation, progress: Progress, stepped: bool) -> None:
        """`stepped` says that the graphs to judge are step graphs."""
        self.bundle, self.expected, self.progress, self.stepped = bundle, expected, progress, stepped

    def graph(self, host: Host, precision: str) -> tuple[str, Measures, Measures]:
        """The device, the outputs' measures, and the sublayers' if they had to be judged."""
        self.progress("Starting the engine", 0, 1)
        runner = host([])
        device, (outputs, problems) = runner.device, self.outputs(runner, precision, strictly=False)
        if isinstance(runner, Executor) and runner.overflows:
            scope = runner.overflows[0].rpartition("/")[0]
            cause = f"`{scope}` overflows fp16, which ends at 65,504, in the node `{runner.overflows[0]}`"
            raise CheckError(
                cause, "compile with --dtype bf16, which has the range of fp32", self.place(scope)
            )
        del runner  # tracing starts another
        sublayers: Measures = {}
        if problems or not all(tight(result, precision) for result in outputs.values()):
            self.progress("Checking each sublayer", 0, 1)
            for name, result in judge_sublayers(
                host, self.bundle.manifest, self.expected, precision, self.stepped
            ):
                sublayers[name] = result
                if not (result.passed and conclusive(result, precision)):
                    problems.append(self.blame(name, result, precision))
                    break
        if problems:
            raise CheckError(problems)
        return device, outputs, sublayers

    def outputs(self, runner: GraphRunner, precision: str, strictly: bool) -> tuple[Measures, list[Problem]]:
        """Unless `strictly`, an inconclusive comparison fails no finite result: the sublayers decide."""
        for run in self.ways_to_run(runner):
            found, problems = self.run_probes(run)
            chosen = choices(found.pop(EXPERT_IDS, []), self.bundle.manifest.routers)
            self.expected = self.expected.following(chosen, self.progress)
            answers, rows = self.expected.answers, self.expected.rows
            outputs = measure(found, answers, rows, precision) | measure_routing(answers, rows, precision)
            for name, result in outputs.items():
                if not result.passed and (
                    strictly or conclusive(result, precision) or np.isinf(result.overall.error)
                ):
                    how = f"in {precision}" + (" and on a cache" if self.stepped else "")
                    cause = f"{how}, the engine's `{name}` differs from the reference"
                    problems.append(
                        Problem(
                            f'{cause}, most on the probe "{result.worst_probe}": {describe(result)}',
                            _REPORT_IT,
                        )
                    )
            if problems:
                break
        return outputs, problems

    def ways_to_run(self, runner: GraphRunner) -> list[Callable[[Tensors], Tensors]]:
        if self.stepped:
            return [Stepped(runner, self.bundle.manifest, in_pieces=True).run]
        if self.bundle.manifest.decoding or not runner.groups_rows:
            return [runner.run]
        # Users run the graph both bare and through `Engine`, which regroups rows.
        engine = Engine(self.bundle, runner)
        return [runner.run, lambda inputs: engine.run(**inputs)]

    def run_probes(self, run: Callable[[Tensors], Tensors]) -> tuple[Values, list[Problem]]:
        found: Values = {}
        leaks: dict[str, str] = {}
        for probe in track(self.expected.probes, "Checking the engine", self.progress):
            outputs = run(probe.inputs)
            for name, rows in probe.outputs_by_row(outputs).items():
                found.setdefault(name, []).extend(rows)
                if outputs[name][~probe.covered(probe.signature.outputs[name].per_token)].any():
                    leaks.setdefault(name, probe.name)
        return found, [
            Problem(f'the engine\'s `{name}` is not zero at the padding of the probe "{probe}"', _REPORT_IT)
            for name, probe in leaks.items()
        ]

    def blame(self, stage: str, result: Measure, precision: str) -> Problem:
        if result.passed:
            return Problem(
                f"the check is inconclusive: in `{stage}`, rounding to {precision} alone gives a budget of "
                f"{result.overall.budget:.1e}, and above {loosest(precision):.1e} it proves nothing",
                CHECK_THE_SCALES if precision == "fp32" else "this model needs a more precise --dtype",
                self.place(stage),
            )
        cause = f'the first stage that is wrong is `{stage}`, most on the probe "{result.worst_probe}"'
        return Problem(f"{cause}: {describe(result)}", place=self.place(stage))

    def place(self, scope: str) -> Place:
        key = re.sub(r"layers\.\d+(\.\w+)?.*", r"block\1", scope)
        return self.expected.file.place("head" if key in ("sentence_embedding", "logits") else key)
