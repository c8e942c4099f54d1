"""The loop that `compile` and `validate` share: each setup against the reference, until one fails."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from blockc.bundle.manifest import CheckResult, Manifest
from blockc.errors import CheckError, Problem
from blockc.progress import Progress
from blockc.verify.comparison import Outcome, Setup, examine
from blockc.verify.expectation import Expectation
from blockc.verify.routing import unreached_experts
from blockc.verify.tolerance import measure

# An output of zeros has an error of 1.
_ADMITS_ANYTHING = 0.5


def run_setups(
    setups: Iterable[Setup], expected: Expectation, progress: Progress, own: Collection[str] = ()
) -> Iterator[Outcome]:
    """`own` names the user's probes, which every setup takes."""
    for setup in setups:
        if setup.on_device:
            require_checkable_on_device(expected, setup.precision)
        chosen = expected if setup.probes is None else expected.only({*setup.probes, *own})
        yield (outcome := examine(setup, chosen, progress))
        if outcome.problems:
            return


def require_passing(setups: Iterable[Setup], expected: Expectation, progress: Progress) -> list[Outcome]:
    outcomes = list(run_setups(setups, expected, progress))
    for outcome in outcomes:
        if outcome.problems and outcome.setup.on_device:
            cause = f"the graph passes on the CPU, and fails on {outcome.device}"
            raise CheckError([*outcome.problems, Problem(cause)])
        if outcome.problems:
            raise CheckError(outcome.problems)
    return outcomes


def check_result(
    manifest: Manifest, outcomes: Sequence[Outcome], why_not_run: str | None
) -> tuple[CheckResult, Expectation]:
    """The record of these outcomes, and the expectation that follows the engine's choice of experts."""

    def first(precision: str, on_cache: bool = False) -> Outcome:
        return next(
            x for x in outcomes if x.setup.precision == precision and (x.setup.on_cache or not on_cache)
        )

    whole = first(manifest.graph_precision)
    probes = whole.expected.probes
    check = CheckResult(
        device=whole.device,
        engine_has_run=False,
        why_not_run=why_not_run,
        probes=tuple(probe.name for probe in probes),
        longest=max(probe.real.shape[1] for probe in probes),
        outputs=whole.outputs,
        sublayers=whole.sublayers,
        structure=first("fp32").outputs if manifest.graph_precision != "fp32" else {},
        steps=first(manifest.graph_precision, on_cache=True).outputs if manifest.decoding else {},
        unreached_experts=unreached_experts(whole.expected.answers),
    )
    if engine := next((x for x in outcomes if x.setup.is_engine), None):
        whole = engine if engine.setup.probes is None else whole
        check = check.confirmed_on(engine.device, whole.outputs)
    return check, whole.expected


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
