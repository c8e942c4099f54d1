"""Runs the reference one stage at a time, so that only one stage's weights are ever in memory."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from blockc.check.rounding import Rounding
from blockc.check.rows import Row
from blockc.engines import Tensors
from blockc.progress import Progress, silent, track
from blockc.reference import Context, Transformer
from blockc.runtime.budget import folded
from blockc.runtime.signature import ADAPTER_IDS, GLOBAL_MASK, PAIR_MASK
from blockc.spec import Spec
from blockc.spec.parameters import lora_names
from blockc.weights import Parameters

STREAM, MEMORY = "stream", "memory"
"""The names under which the decoder's and the encoder's stages take and return their residual stream."""
CHOSEN, SCORES = "chosen:", "scores:"
"""Before a router's scope, the names of its choices and of its logits."""

Values = dict[str, list[np.ndarray]]
"""By name, a [tokens, width] array for each row. Wide outputs are folded."""

_CONTEXT = ("token_type_ids", PAIR_MASK, GLOBAL_MASK, MEMORY)


@dataclass(frozen=True)
class Answers:
    truth: Values
    """In float64."""
    rounded: dict[str, Values]
    """In each precision asked for. The distance from the truth is the noise."""

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.truth if not name.startswith((CHOSEN, SCORES))]

    @property
    def routers(self) -> list[str]:
        return [name.removeprefix(CHOSEN) for name in self.truth if name.startswith(CHOSEN)]

    def of_rows(self, rows: Sequence[int]) -> "Answers":
        def kept(values: Values) -> Values:
            return {name: [found[at] for at in rows] for name, found in values.items()}

        return Answers(
            kept(self.truth), {precision: kept(values) for precision, values in self.rounded.items()}
        )

    def __add__(self, other: "Answers") -> "Answers":
        """The rows of both."""

        def joined(ours: Values, theirs: Values) -> Values:
            return {name: rows + theirs[name] for name, rows in ours.items()}

        rounded = {
            precision: joined(values, other.rounded[precision]) for precision, values in self.rounded.items()
        }
        return Answers(joined(self.truth, other.truth), rounded)


class Stage:
    def __init__(self, name: str, module: torch.nn.Module, parameters: Parameters) -> None:
        self.name, self._module, self._parameters = name, module, parameters
        self.stream = MEMORY if name.startswith("encoder.") else STREAM
        self._mixtures = {
            part: scope for scope, part in module.named_modules(prefix=name) if hasattr(part, "router")
        }

    @torch.no_grad()
    def answer(self, exact: Sequence[Tensors], rounded: Mapping[str, Sequence[Tensors]]) -> Answers:
        """A row with no choice of experts in it gets that of the first run, so that all runs route alike."""
        runs = [(torch.float32, *each) for each in rounded.items()] + [(torch.float64, "fp32", exact)]
        results: list[dict[int, Tensors]] = [{} for _ in runs]
        adapters = [int(row.get(ADAPTER_IDS, 0)) for row in exact]
        # A caller's autocast would make the noise, and so the budget, thousands of times larger.
        with torch.autocast("cpu", enabled=False):
            for adapter in sorted(set(adapters)):
                for (dtype, precision, rows), found in zip(runs, results, strict=True):
                    self._load(adapter, dtype)
                    for at in np.flatnonzero(np.equal(adapters, adapter)).tolist():
                        found[at] = self._run({**results[0].get(at, {}), **rows[at]}, dtype, precision)
        self._module.to("meta")
        *coarse, truth = (
            {name: [found[at][name] for at in sorted(found)] for name in found[0]} for found in results
        )
        return Answers(truth, dict(zip(rounded, coarse, strict=True)))

    def _load(self, adapter: int, dtype: torch.dtype) -> None:
        self._module.to("meta")
        state = {}
        for name in self._module.state_dict():
            state[name] = self._parameters[f"{self.name}.{name}"].load().to(dtype)
            down, up = lora_names(f"{self.name}.{name}".removesuffix(".weight"), adapter)
            if down in self._parameters:
                left, right = (self._parameters[factor].load().to(dtype) for factor in (up, down))
                state[name] = state[name] + left @ right
        self._module.load_state_dict(state, assign=True)

    def _run(self, row: Tensors, dtype: torch.dtype, precision: str) -> Tensors:
        def tensor(name: str) -> torch.Tensor:
            x = torch.from_numpy(row[name])[None]
            return x.to(dtype) if x.is_floating_point() else x

        context = Context(
            expert_ids={
                part: tensor(CHOSEN + scope)
                for part, scope in self._mixtures.items()
                if CHOSEN + scope in row
            }
        )
        with nullcontext() if precision == "fp32" else Rounding(precision):  # an engine rounds its inputs too
            for name in row.keys() & _CONTEXT:
                setattr(context, name, tensor(name))
            x = tensor(self.stream)
            result = self._module(x) if self.name.endswith("final_norm") else self._module(x, context)
        if isinstance(result, Mapping):
            return {name: folded(np.atleast_2d(output[0].numpy())) for name, output in result.items()}
        found = {self.stream: result}
        for part, scope in self._mixtures.items():
            found |= {CHOSEN + scope: context.expert_ids[part], SCORES + scope: context.router_logits[part]}
        return {name: value[0].numpy() for name, value in found.items()}


def stages(spec: Spec, parameters: Parameters) -> list[Stage]:
    with torch.device("meta"):
        model = Transformer(spec).eval()
    return [Stage(name, module, parameters) for name, module in model.stages()]


def first_states(spec: Spec, rows: Sequence[Row], chosen: Values) -> list[Tensors]:
    """For each row, what the first stage takes. `chosen` holds any choices of experts to follow."""
    names = {spec.main_input: STREAM} | (
        {memory[0]: MEMORY} if (memory := spec.memory_input_and_mask) else {}
    )
    return updated([{names.get(name, name): x for name, x in row.inputs.items()} for row in rows], chosen)


def updated(states: Sequence[Tensors], values: Values) -> list[Tensors]:
    return [{**state, **{name: rows[at] for name, rows in values.items()}} for at, state in enumerate(states)]


def answer(
    spec: Spec,
    parameters: Parameters,
    rows: Sequence[Row],
    precisions: Iterable[str] = ("fp32",),
    progress: Progress = silent,
    chosen: Values | None = None,
) -> Answers:
    """The model's outputs for each row, and what its routers did."""
    exact = first_states(spec, rows, chosen or {})
    rounded = dict.fromkeys(sorted(precisions, key=lambda name: name != "fp32"), exact)
    kept = Answers({}, {name: {} for name in rounded})
    for stage in track(stages(spec, parameters), "Running the reference", progress):
        found = stage.answer(exact, rounded)
        if stage.stream in found.truth:
            exact = updated(exact, {stage.stream: found.truth.pop(stage.stream)})
            rounded = {
                name: updated(rounded[name], {stage.stream: values.pop(stage.stream)})
                for name, values in found.rounded.items()
            }
        kept.truth.update(found.truth)
        for name, values in found.rounded.items():
            kept.rounded[name].update(values)
    return kept
