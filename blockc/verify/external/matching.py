"""Finds each stage's result among a graph's inner values, by what they hold and not by their names."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir

from blockc.backends.runner import Runner, Tensors
from blockc.bundle import signature
from blockc.bundle.manifest import Measure, Router
from blockc.runtime.budget import token_errors
from blockc.verify.amplification import Rerun, note_amplification, stage_rerun
from blockc.verify.comparison import SHOWN, comparable, compared_tokens, rows_found
from blockc.verify.expectation import Expectation
from blockc.verify.external.instrument import SUM
from blockc.verify.reference_runner import (
    MEMORY,
    Answers,
    Stage,
    Values,
    first_states,
    joined,
    marked,
    updated,
)
from blockc.verify.routing import choices, near_ties
from blockc.verify.rows import Probe
from blockc.verify.sublayers import Judged
from blockc.verify.tolerance import measure, token_sizes

# Tokens times width times layers. A graph has some tens of candidates in each layer.
_MAX_TRACED = 2**24
_SAMPLED_TOKENS = 64

Tracer = Callable[[Collection[str] | None], Runner]
"""Starts the graph with these inner values as further outputs, or with all."""


@dataclass(frozen=True)
class UncertainConstants:
    """Constants that may have lost digits. Only the stages that use one are judged in their precision."""

    precision: str
    constants: Collection[str]
    values: Mapping[str, onnx_ir.Value]
    outputs: Mapping[str, str]
    """The graph's name for each of the spec's outputs."""

    def reach(self, name: str, earlier: Collection[str]) -> bool:
        """Whether any of the constants is used between the `earlier` stages' results and the named value."""

        def producer(each: str) -> onnx_ir.Node | None:
            value = self.values.get(each.removesuffix(SUM))
            return value.producer() if value is not None else None

        seen = set(map(producer, earlier))
        pending = [producer(name)]
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and node.op_type != "Shape":
                seen.add(node)
                if any(value is not None and value.name in self.constants for value in node.inputs):
                    return True
                pending += node.predecessors()
        return False


def match_sublayers(
    tracer: Tracer,
    routers: Sequence[Router],
    precision: str,
    uncertain: UncertainConstants | None,
    expected: Expectation,
    failed: Collection[str],
) -> Iterator[Judged]:
    """A stage with no matching value may be fused, so it is blamed only if the next stage has none either.

    The stages after a wrong one are judged on its wrong result, for as long as that leads to matches.
    """
    expected = expected.only(_affordable(expected, failed))
    values, outputs = _trace(tracer, expected.probes)
    *inner, last = expected.reference.stages()
    chosen = choices(outputs.pop(signature.EXPERT_IDS, []), routers)
    exact = noisy = first_states(expected.file.spec, expected.rows, chosen)
    suspect: Judged | None = None
    precisions = [precision, uncertain.precision] if uncertain else [precision]
    matched: set[str] = set()

    def coarser(name: str) -> str | None:
        return uncertain.precision if uncertain and uncertain.reach(name, matched) else None

    def prefix(stage: Stage) -> str:
        return f"{signature.MEMORY if stage.stream == MEMORY else signature.SEQUENCE}:"

    def judge(stage: Stage) -> tuple[Judged, Answers]:
        stream, start = stage.stream, prefix(stage)
        answers = stage.answer(exact, dict.fromkeys(precisions, noisy))
        candidates = {name.removeprefix(start): values[name] for name in values if name.startswith(start)}
        name = _nearest(candidates, answers.truth[stream])
        found = {stream: candidates[name]}
        result = _measure(found, answers, expected, coarser(name) or precision, stage_rerun(stage, exact))
        is_its_input = all(map(np.array_equal, found[stream], (row[stream] for row in exact)))
        value = None if is_its_input and not result.passed else name
        return Judged(stage.name, result, value, exact, found, coarser(name)), answers

    for stage in inner:
        if not any(name.startswith(prefix(stage)) for name in values):
            return
        judged, answers = judge(stage)
        if suspect and not judged.measure.passed:
            yield suspect
            if not all(np.isfinite(row).all() for rows in suspect.found.values() for row in rows):
                return
            matched.add(suspect.value or "")
            exact, noisy = updated(exact, suspect.found), updated(noisy, suspect.found)
            judged, answers = judge(stage)
            if not judged.measure.passed:
                return
        if judged.measure.passed:
            matched.add(judged.value or "")
            suspect = None
            exact, noisy = updated(exact, judged.found), updated(noisy, judged.found)
            yield judged
        else:
            suspect = judged
            exact = updated(exact, {stage.stream: answers.truth[stage.stream]})
            noisy = updated(noisy, {stage.stream: answers.rounded[precision][stage.stream]})
    answers = last.answer(exact, dict.fromkeys(precisions, noisy))
    shown = compared_tokens(outputs, answers, None, expected.file)
    note_amplification(outputs, answers, precision, stage_rerun(last, exact), shown)
    found, answers = comparable(outputs, answers, None, expected.file)
    for name in found:
        held_to = coarser(uncertain.outputs[name]) if uncertain else None
        result = measure({name: found[name]}, answers, expected.rows, held_to or precision)[name]
        judged = Judged(name, result, name, exact, {name: outputs[name]}, held_to)
        yield suspect if suspect and not result.passed else judged


def _affordable(expected: Expectation, failed: Collection[str]) -> set[str]:
    """The names of the probes that fit in a trace, failed probes first."""
    sizes = dict.fromkeys((probe.name for probe in expected.probes), 0)
    for probe in expected.probes:
        sizes[probe.name] += probe.real.size * expected.file.spec.width * len(expected.file.spec.layers)
    first, *others = sorted(sizes, key=lambda name: (name not in failed, sizes[name]))
    chosen = {first}
    for name in others:
        if sizes[name] + sum(map(sizes.__getitem__, chosen)) <= _MAX_TRACED:
            chosen.add(name)
    return chosen


def _trace(tracer: Tracer, probes: Sequence[Probe]) -> tuple[Values, Values]:
    """The inner values, and the outputs. A first run on the smallest probe shows which values to keep."""
    smallest = min(probes, key=lambda probe: (probe.real.sum() < 2, probe.real.size))
    runner = tracer({name.partition(":")[2] for name in tracer(None).run(smallest.inputs)})
    traced = [(probe, runner.run(probe.inputs)) for probe in probes]
    by_probe = [_inner(probe, found) for probe, found in traced]
    shared = [name for name in by_probe[0] if all(name in each for each in by_probe)]
    outputs = joined(rows_found(probe, found) for probe, found in traced)
    return joined({name: each[name] for name in shared} for each in by_probe), outputs


def _inner(probe: Probe, found: Tensors) -> Values:
    """The inputs and outputs are candidates too: a stage may do nothing, or be the last."""
    named = dict(found)
    for name, spec in (probe.signature.inputs | probe.signature.outputs).items():
        if name.endswith(("hidden_states", "hidden_state")) and SHOWN + name not in found:
            named[f"{spec.shape[1]}:{name}"] = {**probe.inputs, **found}[name]
    values = {}
    for name, x in named.items():
        if name.startswith(f"{signature.SEQUENCE}:"):
            values[name] = probe.real_rows(x)
        elif name.startswith(f"{signature.MEMORY}:"):
            values[name] = probe.memory_rows(x, is_unpadded=False)
    return values


def _nearest(candidates: Values, truth: list[np.ndarray]) -> str:
    def sample(rows: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([row[:: 1 + len(row) * len(rows) // _SAMPLED_TOKENS] for row in rows])

    wanted, sizes = sample(truth), sample(token_sizes("", truth))
    errors = {
        name: np.minimum(token_errors(sample(rows), wanted, sizes), 10).mean()
        for name, rows in candidates.items()
    }
    return min(errors, key=errors.__getitem__)


def _measure(found: Values, answers: Answers, expected: Expectation, precision: str, rerun: Rerun) -> Measure:
    """Leaves out the tokens at which a router has a near-tie, unless every token has one."""
    clear = [~np.asarray(close.any(axis=1)) for close in near_ties(answers, precision)]
    kept = dict.fromkeys(found, clear) if any(row.any() for row in clear) else {}
    note_amplification(found, answers, precision, rerun, kept)
    (result,) = measure(marked(found, kept), answers.of_tokens(kept), expected.rows, precision).values()
    return result
