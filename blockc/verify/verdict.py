"""The check of a saved bundle against the reference. Each function raises `CheckError` unless it passes."""

from collections.abc import Mapping

import onnx_ir

from blockc.backends.runner import GPU_TARGETS
from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import CheckResult
from blockc.errors import CheckError, Problem
from blockc.progress import Progress
from blockc.verify.comparison import Outcome, Setup, examine
from blockc.verify.expectation import Expectation
from blockc.verify.routing import unreached_experts
from blockc.verify.setups import device_setup, graph_setups
from blockc.verify.tolerance import measure

# An output of zeros has an error of 1.
_ADMITS_ANYTHING = 0.5


def check_graph(
    bundle: Bundle, twins: Mapping[str, onnx_ir.Model], expected: Expectation, progress: Progress
) -> tuple[CheckResult, Expectation]:
    """On the CPU. Half precision hides wiring faults, so each such graph comes with a twin in fp32.

    Also returns the expectation as it is when the reference picks the experts that the graph does.
    """
    manifest = bundle.manifest
    if manifest.target in GPU_TARGETS:
        require_checkable_on_device(expected, manifest.precision)
    outcomes = {
        (setup.precision, bool(setup.variant)): _passed(setup, expected, progress)
        for setup in graph_setups(bundle, twins)
    }
    whole = outcomes[manifest.graph_precision, False]
    result = CheckResult(
        device=whole.device,
        engine_has_run=manifest.target not in GPU_TARGETS,
        probes=tuple(probe.name for probe in expected.probes),
        longest=max(probe.real.shape[1] for probe in expected.probes),
        outputs=whole.outputs,
        sublayers=whole.sublayers,
        structure=outcomes["fp32", False].outputs if manifest.graph_precision != "fp32" else {},
        steps=outcomes[manifest.graph_precision, True].outputs if manifest.decoding else {},
        unreached_experts=unreached_experts(whole.expected.answers),
    )
    return result, whole.expected


def check_engine(bundle: Bundle, expected: Expectation, progress: Progress) -> CheckResult:
    """The bundle's real engine, once its graph has passed."""
    outcome = examine(device_setup(bundle), expected, progress)
    if outcome.problems:
        cause = f"the graph passes on the CPU, and fails on {outcome.device}"
        raise CheckError([*outcome.problems, Problem(cause)])
    return bundle.passed_check().confirmed_on(outcome.device, outcome.outputs)


def _passed(setup: Setup, expected: Expectation, progress: Progress) -> Outcome:
    outcome = examine(setup, expected if setup.probes is None else expected.only(setup.probes), progress)
    if outcome.problems:
        raise CheckError(outcome.problems)
    return outcome


def require_checkable_on_device(expected: Expectation, precision: str) -> None:
    """A built engine shows only its outputs, so no sublayer can make up for a budget that admits anything."""
    rounded = {name: expected.answers.rounded[precision][name] for name in expected.answers.outputs}
    noise = measure(rounded, expected.answers, expected.rows, precision)
    for name, result in noise.items():
        if not result.overall.budget < _ADMITS_ANYTHING:
            raise CheckError(
                f"the check is inconclusive: rounding to {precision} alone moves `{name}` by "
                f"{result.overall.noise:.0%}, so a right engine could not be told from a wrong one",
                "use --target cpu, whose sublayers can be judged one by one"
                if precision == "fp32"
                else "this model needs a more precise --dtype",
            )
