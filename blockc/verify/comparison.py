"""Runs the probes through one setup of an engine, and judges what comes out. It raises no verdict."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from blockc.backends.runner import Runner, Tensors
from blockc.bundle.manifest import Measure, Router
from blockc.bundle.signature import EXPERT_IDS
from blockc.bundle.summary import describe
from blockc.errors import CheckError, Problem, SourceLocation
from blockc.progress import Progress, silent, track
from blockc.runtime.budget import judge
from blockc.spec import SpecFile
from blockc.spec.stack import selected_layers
from blockc.verify.amplification import model_rerun, note_amplification
from blockc.verify.executor import Executor
from blockc.verify.expectation import CHECK_THE_SCALES, Expectation
from blockc.verify.reference_runner import Answers, Values, joined, marked
from blockc.verify.routing import choices, measure_routing, unaffected_by_ties
from blockc.verify.rows import Probe
from blockc.verify.sublayers import Judged
from blockc.verify.tolerance import conclusive, errors_by_row, judged_errors, loosest, measure, tight

Measures = dict[str, Measure]
Run = Callable[[Tensors], Tensors]

SHOWN = "shown:"
"""Before an output's name, a runner's [batch, sequence] marks of its tokens, if it gives only some."""


class RunFailure(CheckError):
    """The engine refuses a probe, or gives a result of the wrong shape."""


@dataclass(frozen=True)
class Setup:
    """One way to run an engine, in one precision."""

    precision: str
    start: Callable[[], Runner]
    on_cache: bool = False
    variant: str = ""
    """What sets the setup apart from the export, if not just a cache."""
    probes: Collection[str] | None = None
    """The names of the generated probes that the setup takes. Default: all."""
    passes: int = 1
    sublayers: Callable[[Expectation, Collection[str]], Iterator[Judged]] | None = None
    """Judges each stage, given the failed probes. If None, the outputs decide, however loose.."""
    routers: Sequence[Router] = ()
    """The routers whose choices the engine reports, for the reference to follow."""
    clears_padding: bool = True
    perturbed: Callable[[], Runner] | None = None
    """The same graph with its uncertain constants moved by a rounding. The difference counts as noise."""
    coarsest: str | None = None
    """With `perturbed`, the type of those constants, which says how loose a budget may be."""
    remedy: str = ""
    is_engine: bool = False
    """Whether `start` gives what `blockc.load` would."""
    on_device: bool = False
    """Whether that engine shows nothing but its outputs."""

    @property
    def name(self) -> str:
        return " and ".join(
            filter(None, [f"in {self.precision}", "on a cache" if self.on_cache else "", self.variant])
        )


@dataclass
class Outcome:
    setup: Setup
    expected: Expectation
    """The expectation once the reference picks the experts that the engine does."""
    device: str = ""
    outputs: Measures = field(default_factory=dict)
    by_probe: Measures = field(default_factory=dict)
    """Each probe's worst output."""
    faults: dict[str, str] = field(default_factory=dict)
    """By probe, what went wrong with it."""
    refused: set[str] = field(default_factory=set)
    """The probes that did not run."""
    sublayers: Measures = field(default_factory=dict)
    culprit: Judged | None = None
    problems: list[Problem] = field(default_factory=list)


def examine(setup: Setup, expected: Expectation, progress: Progress) -> Outcome:
    progress("Starting the engine", 0, 1)
    runner = setup.start()
    for _ in range(setup.passes):
        outcome = judge_outputs(setup, runner.run, expected, progress)
        expected = outcome.expected
        outcome.device = runner.device
        if outcome.problems:
            break
    if isinstance(runner, Executor) and runner.overflows:
        outcome.problems = [overflow(expected.file, runner.overflows[0])]
        return outcome
    del runner  # tracing starts another
    is_wrong = bool(outcome.faults.keys() - outcome.refused)
    is_loose = not all(tight(result, setup.precision) for result in outcome.outputs.values())
    if setup.sublayers and (is_wrong or (is_loose and not outcome.problems)):
        progress("Checking each sublayer", 0, 1)
        ran = expected.only({probe.name for probe in expected.probes} - outcome.refused)
        for judged in setup.sublayers(ran, outcome.faults):
            outcome.sublayers[judged.stage] = result = judged.measure
            precision = judged.coarser or setup.precision
            if not (result.passed and conclusive(result, precision)):
                outcome.problems.append(_blame(expected.file, judged, precision))
                if not result.passed:
                    outcome.culprit = judged
                    outcome.faults.setdefault(result.worst_probe, describe(result))
                break
    return outcome


def judge_outputs(setup: Setup, run: Run, expected: Expectation, progress: Progress) -> Outcome:
    """Where sublayers can decide, an inconclusive comparison fails no finite result."""
    outcome = Outcome(setup, expected)
    precision = setup.precision
    found = _run_probes(setup, run, outcome, progress)
    if not found:
        return outcome
    if outcome.refused:
        expected = expected.only({probe.name for probe in expected.probes} - outcome.refused)
    if setup.routers:
        try:
            chosen = choices(found.pop(EXPERT_IDS), setup.routers)
        except CheckError as error:
            outcome.problems += error.problems
            return outcome
        expected = expected.following(chosen, progress)
        outcome.expected = outcome.expected if outcome.refused else expected
    rows = expected.rows
    ties = None if setup.routers else precision
    rerun = model_rerun(expected.reference, rows, expected.answers, progress)
    compared = compared_tokens(found, expected.answers, ties, expected.file)
    note_amplification(found, expected.answers, precision, rerun, compared)
    answers = allowed_noise(setup, expected, found)
    routing = measure_routing(answers, rows, precision) if setup.routers else {}
    found, answers = comparable(found, answers, ties, expected.file)
    if empty := [name for name, each in found.items() if not sum(map(len, each))]:
        cause = f"the check is inconclusive: near-ties in a router leave no token of `{empty[0]}` to compare"
        outcome.problems.append(Problem(cause, "check the graph in fp32, or give short inputs of your own"))
        return outcome
    outcome.outputs = measure(found, answers, rows, precision) | routing
    for name, result in outcome.outputs.items():
        is_telling = conclusive(result, setup.coarsest or precision) or np.isinf(result.overall.error)
        fails = (is_telling or not setup.sublayers) and not result.passed
        if name in found:
            _by_probe(outcome, name, found[name], answers, expected, precision, fails)
        if fails:
            outcome.faults.setdefault(result.worst_probe, f"`{name}` has {describe(result)}")
            cause = f"{setup.name}, the engine's `{name}` differs from the reference"
            where = f'most on the probe "{result.worst_probe}"'
            outcome.problems.append(Problem(f"{cause}, {where}: {describe(result)}", setup.remedy))
    return outcome


def comparable(found: Values, answers: Answers, ties: str | None, file: SpecFile) -> tuple[Values, Answers]:
    """The tokens that the engine shows, less those that a near-tie in the precision `ties` can affect."""
    kept = compared_tokens(found, answers, ties, file)
    return marked(_outputs(found), kept), answers.of_tokens(kept)


def _outputs(found: Values) -> Values:
    return {name: rows for name, rows in found.items() if not name.startswith(SHOWN)}


def compared_tokens(found: Values, answers: Answers, ties: str | None, file: SpecFile) -> Values:
    kept = {name.removeprefix(SHOWN): rows for name, rows in found.items() if name.startswith(SHOWN)}
    if ties and answers.routers:
        is_causal = all(layer.attention.causal for layer in file.spec.layers)
        safe = unaffected_by_ties(answers, ties, is_causal)
        for name, rows in _outputs(found).items():
            own = [marks[-len(row) :] for row, marks in zip(rows, safe, strict=True)]
            kept[name] = list(map(np.logical_and, own, kept.get(name, own)))
    return kept


def overflow(file: SpecFile, node: str) -> Problem:
    scope = node.partition("/")[0]
    cause = f"`{scope}` overflows fp16, which ends at 65,504, in the node `{node}`"
    return Problem(cause, "compile with --dtype bf16, which has the range of fp32", place_of(file, scope))


def place_of(file: SpecFile, scope: str) -> SourceLocation:
    """Where the spec describes a stage: in the last override that changes it, or else in the block."""
    if not (match := re.match(r"(encoder\.)?layers\.(\d+)(\.\w+)?", scope)):
        return file.place("head" if scope in ("sentence_embedding", "logits") else scope)
    stack, index, part = match.groups("")
    written = file.written.encoder if stack and file.written.encoder else file.written
    keys = [
        f"{stack}overrides.{entry}{part}"
        for entry, changes in enumerate(written.overrides)
        if any(int(index) in selected_layers(each, written.layers) for each in changes.layers)
    ]
    return file.place(next(filter(file.states, reversed(keys)), f"{stack}block{part}"))


def _run_probes(setup: Setup, run: Run, outcome: Outcome, progress: Progress) -> Values:
    by_probe: list[tuple[str, Values]] = []
    leaks: set[str] = set()
    for probe in track(outcome.expected.probes, "Checking the engine", progress):
        try:
            outputs = run(probe.inputs)
        except RunFailure as error:
            reason = error.problems[0].cause
            if not outcome.refused:
                outcome.problems.append(Problem(f'{setup.name}, the probe "{probe.name}" fails: {reason}'))
            outcome.refused.add(probe.name)
            outcome.faults[probe.name] = reason
            continue
        by_probe.append((probe.name, rows_found(probe, outputs)))
        for name, spec in probe.signature.outputs.items() if setup.clears_padding else ():
            if outputs[name][~probe.covered(spec.per_token)].any():
                cause = f"the engine's `{name}` is not zero at the padding"
                outcome.faults[probe.name] = cause
                if name not in leaks:
                    outcome.problems.append(Problem(f'{cause} of the probe "{probe.name}"', setup.remedy))
                leaks.add(name)
    return joined(found for name, found in by_probe if name not in outcome.refused)


def rows_found(probe: Probe, outputs: Tensors) -> Values:
    shown = {name: probe.real_rows(marks) for name, marks in outputs.items() if name.startswith(SHOWN)}
    return probe.outputs_by_row(outputs) | shown


def allowed_noise(setup: Setup, expected: Expectation, found: Values) -> Answers:
    """The reference's answers, with the effect of any uncertain constants added to its noise."""
    answers = expected.answers
    precision = setup.precision
    if not setup.perturbed:
        return answers
    other = _run_probes(setup, setup.perturbed().run, Outcome(setup, expected), silent)
    rounded = answers.rounded[precision]
    with np.errstate(all="ignore"):
        noisier = {
            name: [own + (b - a) for own, a, b in zip(rounded[name], found[name], other[name], strict=True)]
            for name in found.keys() & rounded.keys()
        }
    return replace(answers, rounded=answers.rounded | {precision: rounded | noisier})


def _by_probe(
    outcome: Outcome,
    name: str,
    found: list[np.ndarray],
    answers: Answers,
    expected: Expectation,
    precision: str,
    fails: bool,
) -> None:
    """A probe has too few tokens to estimate the noise, so it gets no less than that of all of them."""
    errors = judged_errors(name, found, answers, precision)
    noise = errors_by_row(name, answers.rounded[precision][name], answers)
    whole = outcome.outputs[name]
    probes = np.array([row.probe for row in expected.rows])
    for probe in dict.fromkeys(probes.tolist()):
        own = np.flatnonzero(probes == probe)
        error, own_noise = (np.concatenate([rows[at] for at in own]) for rows in (errors, noise))
        if not error.size:
            continue
        result = judge(error, np.maximum(own_noise, whole.overall.noise), whole.worst_token.noise, probe)
        if probe not in outcome.by_probe or result.share > outcome.by_probe[probe].share:
            outcome.by_probe[probe] = result
        if fails and not result.passed:
            outcome.faults.setdefault(probe, f"`{name}` has {describe(result)}")


def _blame(file: SpecFile, judged: Judged, precision: str) -> Problem:
    stage, result = judged.stage, judged.measure
    place = place_of(file, stage)
    if result.passed:
        return Problem(
            f"the check is inconclusive: in `{stage}`, rounding to {precision} alone gives a budget of "
            f"{result.overall.budget:.1e}, and above {loosest(precision):.1e} it proves nothing",
            CHECK_THE_SCALES if precision == "fp32" else "this model needs a more precise --dtype",
            place,
        )
    cause = f'the first stage that is wrong is `{stage}`, most on the probe "{result.worst_probe}"'
    return Problem(f"{cause}: {describe(result)}", place=place)
