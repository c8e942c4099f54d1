"""Runs the reference one stage at a time, so that only one stage's weights are ever in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from blockc.check.probes import Row
from blockc.check.rounding import Rounding
from blockc.engines import Tensors
from blockc.progress import Progress, silent, track
from blockc.reference import Transformer
from blockc.runtime.budget import folded
from blockc.spec import Spec
from blockc.weights import Parameters

STREAM = "stream"
"""The name under which every stage but the last returns its result."""

Values = dict[str, list[np.ndarray]]
"""By name, a [tokens, width] array for each row. Wide outputs are folded."""


@dataclass(frozen=True)
class Answers:
    truth: Values
    """In float64."""
    rounded: dict[str, Values]
    """In each precision asked for. The distance from the truth is the noise."""


class Stage:
    def __init__(self, name: str, module: torch.nn.Module, parameters: Parameters) -> None:
        self.name, self._module, self._parameters = name, module, parameters

    @torch.no_grad()
    def answer(self, exact: Sequence[Tensors], rounded: Mapping[str, Sequence[Tensors]]) -> Answers:
        state = {name: self._parameters[f"{self.name}.{name}"].load() for name in self._module.state_dict()}
        self._module.load_state_dict(state, assign=True)
        del state  # the float64 copy then replaces it, a matrix at a time
        # A caller's autocast would make the noise, and so the budget, thousands of times larger.
        with torch.autocast("cpu", enabled=False):
            coarse = {name: self._run(rows, torch.float32, name) for name, rows in rounded.items()}
            answers = Answers(self._run(exact, torch.float64, "fp32"), coarse)
        self._module.to("meta")
        return answers

    def _run(self, rows: Sequence[Tensors], dtype: torch.dtype, precision: str) -> Values:
        self._module.to(dtype)
        values: Values = {}
        for row in rows:
            tensors = [torch.from_numpy(array)[None] for array in row.values()]
            with nullcontext() if precision == "fp32" else Rounding(precision):
                result = self._module(*(x.to(dtype) if x.is_floating_point() else x for x in tensors))
            if isinstance(result, Mapping):
                for name, tensor in result.items():
                    values.setdefault(name, []).append(folded(np.atleast_2d(tensor[0].numpy())))
            else:
                values.setdefault(STREAM, []).append(result[0].numpy())
        return values


def stages(spec: Spec, parameters: Parameters) -> list[Stage]:
    with torch.device("meta"):
        model = Transformer(spec).eval()
    return [Stage(name, module, parameters) for name, module in model.stages()]


def as_inputs(values: Values) -> list[Tensors]:
    return [{STREAM: row} for row in values[STREAM]]


def answer(
    spec: Spec,
    parameters: Parameters,
    rows: Sequence[Row],
    precisions: Iterable[str] = ("fp32",),
    progress: Progress = silent,
) -> Answers:
    """The model's outputs for each row."""
    remaining: Iterator[Stage] = track(stages(spec, parameters), "Running the reference", progress)
    inputs = [row.inputs for row in rows]
    answers = next(remaining).answer(inputs, dict.fromkeys(precisions, inputs))
    for stage in remaining:
        answers = stage.answer(
            as_inputs(answers.truth), {name: as_inputs(x) for name, x in answers.rounded.items()}
        )
    return answers
