"""Runs the reference one stage at a time, so that only one stage's weights are ever in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from blockc.backends.runner import Tensors
from blockc.backends.torch_precision import PRECISIONS
from blockc.bundle.signature import ADAPTER_IDS, GLOBAL_MASK, PAIR_MASK, PROMPT_LENGTHS
from blockc.devices import CPU, CUDA
from blockc.frontend.weights import Parameters
from blockc.progress import Progress, silent, track
from blockc.quantization.matrix import Quantized
from blockc.reference import Context, Transformer
from blockc.runtime.budget import float_type, folded, rounds_activations
from blockc.spec import Spec
from blockc.spec.parameters import lora_names
from blockc.verify.products import fast_linear
from blockc.verify.rounding import Rounding
from blockc.verify.rows import POSITION_IDS, Row

STREAM, MEMORY = "stream", "memory"
"""The names under which the decoder's and the encoder's stages take and return their residual stream."""
CHOSEN, SCORES = "chosen:", "scores:"
"""Prefixes to a router's scope, which name its chosen experts and its logits."""

BEST_IDS, BEST_LOGITS = "best:ids", "best:logits"
"""The highest logits of each token, which folding would lose."""
TOP_K = 5
Values = dict[str, list[np.ndarray]]
"""By name, a [tokens, width] array for each row. Wide outputs are folded."""

_IDS = "ids"
_CONTEXT = ("token_type_ids", POSITION_IDS, PAIR_MASK, GLOBAL_MASK, MEMORY, _IDS, PROMPT_LENGTHS)


@dataclass(frozen=True)
class Answers:
    truth: Values
    """The reference's results in float64."""
    rounded: dict[str, Values]
    """The same results in each precision asked for. Their distance from `truth` is the noise."""
    amplification: dict[str, Values]
    """By precision, what each token's error is divided by: 1, unless reruns show that it is noisier."""

    @staticmethod
    def of(truth: Values, rounded: dict[str, Values]) -> "Answers":
        def ones() -> Values:
            return {name: [np.ones(len(row)) for row in rows] for name, rows in truth.items()}

        return Answers(truth, rounded, {precision: ones() for precision in rounded})

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.truth if not name.startswith((CHOSEN, SCORES, BEST_IDS, BEST_LOGITS))]

    @property
    def routers(self) -> list[str]:
        return [name.removeprefix(CHOSEN) for name in self.truth if name.startswith(CHOSEN)]

    def of_rows(self, rows: Sequence[int]) -> "Answers":
        return self._mapped(lambda values: select_rows(values, rows))

    def of_tokens(self, kept: Values) -> "Answers":
        """Only the tokens that the masks in `kept` select."""
        return self._mapped(lambda values: marked(values, kept))

    def __add__(self, other: "Answers") -> "Answers":
        return self._mapped(lambda *parts: joined(parts), other)

    def _mapped(self, change: Callable[..., Values], *others: "Answers") -> "Answers":
        every = (self, *others)
        return Answers(
            change(*(each.truth for each in every)),
            {name: change(*(each.rounded[name] for each in every)) for name in self.rounded},
            {name: change(*(each.amplification[name] for each in every)) for name in self.rounded},
        )


def joined(parts: Iterable[Values]) -> Values:
    """Concatenates the parts' rows, name by name."""
    whole: Values = {}
    for part in parts:
        for name, rows in part.items():
            whole.setdefault(name, []).extend(rows)
    return whole


def select_rows(values: Values, indices: Sequence[int]) -> Values:
    return {name: [rows[at] for at in indices] for name, rows in values.items()}


def marked(values: Values, kept: Values) -> Values:
    """Only the tokens that the masks in `kept` select. A value with no mask stays whole."""
    return {
        name: [row[mask] for row, mask in zip(rows, kept[name], strict=True)] if name in kept else rows
        for name, rows in values.items()
    }


@dataclass(frozen=True)
class Reference:
    spec: Spec
    parameters: Parameters
    fp32_angles: bool = False
    """Whether the noise includes angles computed in fp32, as exporters do and blockc does not."""
    folds: bool = True
    device: str = CPU
    exact_type: torch.dtype = torch.float64
    """The type of the truth."""

    def stages(self) -> "list[Stage]":
        with torch.device("meta"):
            model = Transformer(self.spec).eval()
        return [Stage(name, module, self) for name, module in model.stages()]

    def walk(
        self, rows: Sequence[Row], before: "Callable[[Stage], object]" = id
    ) -> "Iterator[tuple[Stage, list[Tensors], Values]]":
        """Yields each stage with its inputs and outputs in fp32. `before` may put hooks on a stage."""
        states = first_states(self.spec, rows, {})
        for stage in self.stages():
            stage.measures_noise = False
            before(stage)
            found = stage.simulate(states, "fp32")
            yield stage, states, found
            if stage.stream in found:
                states = updated(states, {stage.stream: found[stage.stream]})


class Stage:
    def __init__(self, name: str, module: torch.nn.Module, reference: Reference) -> None:
        self.name = name
        self.module = module
        self._reference = reference
        self._rounds_activations = False
        self.measures_noise = True
        """Whether the rounding of a run in fp32 sets a budget. If not, its products may be any library's."""
        for scope, part in module.named_modules(prefix=name):
            weight = reference.parameters.get(f"{scope}.weight")
            if isinstance(part, torch.nn.Linear):
                part.forward = partial(self._linear, part)  # type: ignore[method-assign]
                if isinstance(weight, Quantized):
                    part.register_forward_pre_hook(partial(self._round_input, weight))
        self.stream = MEMORY if name.startswith("encoder.") else STREAM
        self._moe_scopes = {
            part: scope for scope, part in module.named_modules(prefix=name) if hasattr(part, "router")
        }

    def answer(self, exact: Sequence[Tensors], rounded: Mapping[str, Sequence[Tensors]]) -> Answers:
        """A row that names no experts takes the first run's choice, so that all runs route alike."""
        runs = [(torch.float32, *each) for each in rounded.items()]
        *coarse, truth = self._results([*runs, (self._reference.exact_type, "fp32", exact)])
        return Answers.of(truth, dict(zip(rounded, coarse, strict=True)))

    def simulate(self, rows: Sequence[Tensors], precision: str) -> Values:
        """What a correct engine of this precision might give."""
        return self._results([(torch.float32, precision, rows)])[0]

    @torch.no_grad()
    def _results(self, runs: Sequence[tuple[torch.dtype, str, Sequence[Tensors]]]) -> list[Values]:
        results: list[dict[int, Tensors]] = [{} for _ in runs]
        adapters = [int(row.get(ADAPTER_IDS, 0)) for row in runs[0][2]]
        with _in_full_precision(self._reference.device):
            for adapter in sorted(set(adapters)):
                self._load(adapter, torch.float32)
                for (dtype, precision, rows), found in zip(runs, results, strict=True):
                    if dtype != torch.float32:
                        self._load(adapter, dtype)
                    for at in np.flatnonzero(np.equal(adapters, adapter)).tolist():
                        found[at] = self._run({**results[0].get(at, {}), **rows[at]}, dtype, precision)
        self.module.to("meta")
        return [{name: [found[at][name] for at in sorted(found)] for name in found[0]} for found in results]

    def _linear(self, part: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
        is_free = self._rounds_activations or not self.measures_noise
        return (fast_linear if is_free else torch.nn.functional.linear)(x, part.weight, part.bias)

    def _round_input(self, weight: Quantized, _: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        return weight.rounded_input(args[0]) if self._rounds_activations else args[0]

    def _load(self, adapter: int, dtype: torch.dtype) -> None:
        """Loads the stage's weights, with the adapter's LoRA factors merged in."""
        self.module.to("meta")
        parameters = self._reference.parameters
        device = self._reference.device
        state = {}
        for name in self.module.state_dict():
            state[name] = parameters[f"{self.name}.{name}"].load().to(device, dtype)
            down, up = lora_names(f"{self.name}.{name}".removesuffix(".weight"), adapter)
            if down in parameters:
                left, right = (parameters[factor].load().to(device, dtype) for factor in (up, down))
                state[name] = state[name] + left @ right
        self.module.load_state_dict(state, assign=True)

    def _run(self, row: Tensors, dtype: torch.dtype, precision: str) -> Tensors:
        def tensor(name: str) -> torch.Tensor:
            x = torch.from_numpy(row[name])[None].to(self._reference.device)
            return x.to(dtype) if x.is_floating_point() else x

        routed = {part: CHOSEN + scope for part, scope in self._moe_scopes.items()}
        context = Context(expert_ids={part: tensor(name) for part, name in routed.items() if name in row})
        fp32_angles = self._reference.fp32_angles
        floats = float_type(precision)
        is_rounded = floats != "fp32" or (fp32_angles and dtype == torch.float32)
        self._rounds_activations = rounds_activations(precision)
        # An engine rounds its inputs too.
        with Rounding(floats, fp32_angles) if is_rounded else nullcontext():
            for name in row.keys() & _CONTEXT:
                setattr(context, name, tensor(name))
            x = tensor(self.stream)
            result = self.module(x) if self.name.endswith("final_norm") else self.module(x, context)
        if isinstance(result, Mapping):
            outputs = {name: output.flatten(0, -2) for name, output in result.items()}
            if (logits := outputs.get("logits")) is not None:
                outputs[BEST_LOGITS], outputs[BEST_IDS] = logits.topk(min(TOP_K, logits.shape[1]))
            arrays = {name: x.numpy(force=True) for name, x in outputs.items()}
            return {name: folded(x) for name, x in arrays.items()} if self._reference.folds else arrays
        found = {self.stream: result}
        for part, scope in self._moe_scopes.items():
            found |= {CHOSEN + scope: context.expert_ids[part], SCORES + scope: context.router_logits[part]}
        return {name: value[0].numpy(force=True) for name, value in found.items()}


@contextmanager
def _in_full_precision(device: str) -> Iterator[None]:
    """A caller's autocast, or TF32, would make the noise and so the budget thousands of times larger."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(CPU, enabled=False))
        if device != CPU:
            stack.enter_context(torch.device(device))
        if device == CUDA:
            stack.enter_context(torch.autocast(CUDA, enabled=False))
            stack.enter_context(PRECISIONS[CUDA].using(tf32=False))
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False  # its convolutions use TF32 by default
            stack.callback(torch.cuda.empty_cache)  # an engine allocates without PyTorch
        yield


def first_states(spec: Spec, rows: Sequence[Row], chosen: Values) -> list[Tensors]:
    """For each row, what the first stage takes. `chosen` holds any choices of experts to follow."""
    names = {spec.main_input: STREAM}
    if memory := spec.memory_input_and_mask:
        names[memory[0]] = MEMORY
    if spec.head and spec.head.pool and spec.embeddings:  # a diagnosis may try any other pool
        chosen = chosen | {_IDS: [row.inputs[spec.main_input] for row in rows]}
    return updated([{names.get(name, name): x for name, x in row.inputs.items()} for row in rows], chosen)


def updated(states: Sequence[Tensors], values: Values) -> list[Tensors]:
    return [{**state, **{name: rows[at] for name, rows in values.items()}} for at, state in enumerate(states)]


def _last(states: Sequence[Tensors], tokens: int) -> list[Tensors]:
    return updated(states, {STREAM: [state[STREAM][-tokens:] for state in states]})


def answer(
    reference: Reference,
    rows: Sequence[Row],
    precisions: Iterable[str] = ("fp32",),
    progress: Progress = silent,
    chosen: Values | None = None,
    nudge: Callable[[np.ndarray], np.ndarray] | None = None,
    last_tokens: int | None = None,
) -> Answers:
    """The model's outputs for each row, and what its routers did.

    `nudge` gives what to add to each residual stream's embeddings, in the truth and the rounded runs alike.
    With `last_tokens`, the head sees only that many of each row.
    """
    exact = first_states(reference.spec, rows, chosen or {})
    rounded = dict.fromkeys(sorted(precisions, key=lambda name: name != "fp32"), exact)
    truth: Values = {}
    coarse: dict[str, Values] = {name: {} for name in rounded}
    nudged: set[str] = set()
    for stage in track(reference.stages(), "Running the reference", progress):
        if last_tokens and stage.name == "head":
            exact = _last(exact, last_tokens)
            rounded = {name: _last(states, last_tokens) for name, states in rounded.items()}
        found = stage.answer(exact, rounded)
        if stage.stream in found.truth:
            if nudge and stage.stream not in nudged:
                nudged.add(stage.stream)
                steps = list(map(nudge, found.truth[stage.stream]))
                for values in (found.truth, *found.rounded.values()):
                    values[stage.stream] = list(map(np.add, values[stage.stream], steps))
            exact = updated(exact, {stage.stream: found.truth.pop(stage.stream)})
            rounded = {
                name: updated(rounded[name], {stage.stream: values.pop(stage.stream)})
                for name, values in found.rounded.items()
            }
        truth.update(found.truth)
        for name, values in found.rounded.items():
            coarse[name].update(values)
    return Answers.of(truth, coarse)
