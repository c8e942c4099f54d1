"""The check of a saved bundle against the reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from blockc.check.budget import LOOSEST, TIGHT, conclusive, measure
from blockc.check.probes import Probe, Row, make_probes, rows_of
from blockc.check.sublayers import judge_sublayers
from blockc.check.truth import Answers, Values, answer
from blockc.engines import Tensors, open_runner
from blockc.errors import CheckError, Problem
from blockc.progress import Progress, track
from blockc.runtime.bundle import GRAPH, Bundle
from blockc.runtime.engine import Engine
from blockc.runtime.manifest import CheckResult, Measure, Signature
from blockc.runtime.replay import StoredProbe
from blockc.runtime.summary import describe
from blockc.spec import SpecFile
from blockc.weights import Parameters

_MOST_STORED_ANSWERS = 32
_REPORT_IT = (
    "this is a fault in blockc or the runtime, not in the spec; --no-fuse or another --target may avoid it"
)


@dataclass(frozen=True)
class Expectation:
    """The probes, and what the reference makes of them."""

    file: SpecFile
    parameters: Parameters
    probes: list[Probe]
    rows: list[Row]
    answers: Answers

    def stored(self, signature: Signature) -> list[StoredProbe]:
        stored, start = [], 0
        for probe in self.probes:
            stop = start + len(rows_of([probe]))
            index, answers = {}, {}
            for name, truth in self.answers.truth.items():
                places = np.argwhere(probe.covered(signature.outputs[name].per_token))
                sample = np.linspace(0, len(places) - 1, min(len(places), _MOST_STORED_ANSWERS), dtype=int)
                index[name] = places[sample]
                answers[name] = np.concatenate([truth[0][:0], *truth[start:stop]])[sample].astype(np.float32)
            stored.append(StoredProbe(probe.inputs, index, answers))
            start = stop
        return stored


def expect(file: SpecFile, parameters: Parameters, progress: Progress) -> Expectation:
    probes = make_probes(file.spec)
    rows = rows_of(probes)
    answers = answer(file.spec, parameters, rows, progress)
    if not all(np.isfinite(row).all() for rows_found in answers.rounded.values() for row in rows_found):
        raise CheckError(
            "the PyTorch reference itself overflows in fp32, so no engine can be checked",
            "check the weights' magnitudes, and `scale` and `eps` in the spec",
        )
    return Expectation(file, parameters, probes, rows, answers)


def check_bundle(bundle: Bundle, expected: Expectation, progress: Progress) -> CheckResult:
    """Raises `CheckError` unless the engine is shown to be right."""
    device, outputs, problems = _judge_outputs(bundle, expected, progress)
    sublayers: dict[str, Measure] = {}
    if problems or any(result.overall.budget > TIGHT for result in outputs.values()):
        progress("Checking each sublayer", 0, 1)
        for name, result in judge_sublayers(bundle, expected.file.spec, expected.parameters, expected.probes):
            sublayers[name] = result
            if not (result.passed and conclusive(result)):
                problems.append(_blame(name, result, expected.file))
                break
    if problems:
        raise CheckError(problems)
    return CheckResult(
        device=device,
        probes=tuple(probe.name for probe in expected.probes),
        longest=max(probe.real.shape[1] for probe in expected.probes),
        outputs=outputs,
        sublayers=sublayers,
    )


def _judge_outputs(
    bundle: Bundle, expected: Expectation, progress: Progress
) -> tuple[str, dict[str, Measure], list[Problem]]:
    """Users run the graph both bare and through `Engine`, which regroups rows. Both must be right."""
    progress("Starting the engine", 0, 1)
    runner = open_runner(bundle.manifest.target, bundle.path / GRAPH)
    engine = Engine(bundle, runner)
    for run in (runner.run, lambda inputs: engine.run(**inputs)):
        found, problems = _run_probes(run, engine.signature, expected.probes, progress)
        outputs = measure(found, expected.answers, expected.rows)
        problems += [
            Problem(
                f"the engine's `{name}` differs from the reference, most on the probe "
                f'"{result.worst_probe}": {describe(result)}',
                _REPORT_IT,
            )
            for name, result in outputs.items()
            # An inconclusive comparison can neither pass nor fail a finite result: the sublayers decide.
            if not result.passed and (conclusive(result) or np.isinf(result.overall.error))
        ]
        if problems:
            break
    return runner.device, outputs, problems


def _run_probes(
    run: Callable[[Tensors], Tensors], signature: Signature, probes: Sequence[Probe], progress: Progress
) -> tuple[Values, list[Problem]]:
    found: Values = {}
    leaks: dict[str, str] = {}
    for probe in track(probes, "Checking the engine", progress):
        for name, tensor in run(probe.inputs).items():
            per_token = signature.outputs[name].per_token
            found.setdefault(name, []).extend(probe.real_rows(tensor, per_token))
            if tensor[~probe.covered(per_token)].any():
                leaks.setdefault(name, probe.name)
    return found, [
        Problem(f'the engine\'s `{name}` is not zero at the padding of the probe "{probe}"', _REPORT_IT)
        for name, probe in leaks.items()
    ]


def _blame(stage: str, result: Measure, file: SpecFile) -> Problem:
    key = f"block.{stage.rpartition('.')[2]}" if stage.startswith("layers.") else stage
    place = file.place("head" if stage == "sentence_embedding" else key)
    if result.passed:
        return Problem(
            f"the check is inconclusive: in `{stage}`, rounding alone gives a budget of "
            f"{result.overall.budget:.1e}, and above {LOOSEST:.1e} it proves nothing",
            "check the weights' magnitudes, and `scale` and `eps` in the spec",
            place,
        )
    cause = f'the first stage that is wrong is `{stage}`, most on the probe "{result.worst_probe}"'
    return Problem(f"{cause}: {describe(result)}", place=place)
