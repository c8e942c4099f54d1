"""Fills a draft's blanks with the values under which it computes what the user's own model does.

Trying every combination would take days. But each right answer brings the draft nearer to the model, and
makes it exact on some tokens: a row of one token does not depend on heads, masks or rotary positions.
So the search improves one answer at a time, and tries answers together only where one alone shows nothing.
"""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch

from blockc.bundle.signature import Signature
from blockc.driver.describe import signature_for
from blockc.errors import InputError
from blockc.frontend.importer.drafts.draft import Edit, edited
from blockc.frontend.importer.layers import Section
from blockc.frontend.weights import Parameters
from blockc.frontend.weights.tensors import Weight
from blockc.reference.training import Trainable
from blockc.spec import Spec, SpecFile
from blockc.verify.against import Subject
from blockc.verify.alternatives import Change, alternatives
from blockc.verify.golden import Golden, read_golden, record
from blockc.verify.input_generator import InputGenerator
from blockc.verify.rows import rows_of

Load = Callable[[Section], tuple[SpecFile, Parameters]]
"""Reads a spec and binds its weights. Raises `InputError` if either fails."""

_OUTPUT_SHAPE = ("head", "image", "block.attention.causal")
"""Questions that decide whether a candidate can be compared at all."""
_TOGETHER = (
    _OUTPUT_SHAPE,
    ("block.norm.placement", "block.norm.kind", "block.ffn.activation", "embeddings.scale", "halves", "head"),
    ("heads", "by_head", "block.attention.causal", "positions"),
    ("block.norm.placement", "block.ffn.activation", "norm"),
    ("heads", "projections", "block.attention.causal"),
)
"""Questions whose answers may show their worth only together."""
_MAX_COMBINATIONS = 2000
_MAX_ROUNDS = 8
_LENGTHS = (1, 3, 12)
_ROWS_FOR_A_SCORE = 4
_MAX_RECORDED_TOKENS = 64
_ROUNDING = 3e-7
"""Relative errors below this tell nothing."""
_EXACT = 3e-5
_REAL_GAIN = 0.95


def as_edit(change: Change) -> Edit:
    return {
        tuple(key.split(".")): str(value) if isinstance(value, str) else value
        for key, value in change.items()
    }


def _gives_scores(spec: Spec) -> bool:
    """One or two numbers may be near the model's by chance, so several rows are judged as one."""
    return bool(spec.head and spec.head.pool and spec.head.output and spec.head.output.size < 3)


class Search:
    def __init__(
        self, data: Section, choices: Mapping[str, Sequence[Edit]], load: Load, subject: Subject
    ) -> None:
        self._data = data
        self._choices = {question: answers for question, answers in choices.items() if answers}
        self._load = load
        self._subject = subject
        self._answers = {question: answers[0] for question, answers in self._choices.items()}
        self._corrections: list[Edit] = []
        self._tensors: dict[Weight, torch.Tensor] = {}
        self._goldens: dict[str, list[Golden] | InputError] = {}
        self._tried: dict[str, tuple[float, float]] = {}
        self._failures: list[InputError] = []
        self._distance, self._worst = self._errors(self.best)

    @property
    def best(self) -> Section:
        return edited(self._data, [*self._answers.values(), *self._corrections])

    def run(self) -> Section:
        """The nearest spec that was found. Raises if no candidate could be compared at all."""
        if math.isinf(self._distance):
            self._improve(_OUTPUT_SHAPE)
        for _ in range(_MAX_ROUNDS):
            # Every question gets its turn in each round.
            gains = [self._improve([question]) for question in self._choices]
            if not any(gains) and (
                self._worst < _EXACT or not (any(map(self._improve, _TOGETHER)) or self._correct())
            ):
                break
        if math.isinf(self._distance):
            first = self._failures[0].problems[0]
            cause = f"no spec for the checkpoint can be compared with your model. First, {first.cause}"
            raise InputError(
                cause, f"{first.remedy}. Without `against`, the draft lists the tensors that have no place"
            )
        return self.best

    def window_seen(self, data: Section, length: int) -> Edit | None:
        """A causal model agrees with a spec that lacks its window only on rows that fit the window."""
        file, parameters = self._load(data)
        if not callable(self._subject) or file.spec.patches or (file.spec.head and file.spec.head.pool):
            return None
        signature = signature_for(file.spec, parameters)
        ids = InputGenerator(signature, seed=5).make("search", ["1" * length])[0]

        def differs(count: int) -> bool:
            (row,) = rows_of([replace(ids, inputs={name: x[:, :count] for name, x in ids.inputs.items()})])
            assert callable(self._subject)
            goldens = record(self._subject, [row], signature)
            return all(self._token_errors(file.spec, parameters, x)[-1] > _EXACT for x in goldens)

        window = bisect(range(1, length + 1), False, key=differs)
        return {("block", "attention", "window"): window} if max(_LENGTHS) <= window < length else None

    def _improve(self, questions: Iterable[str]) -> bool:
        asked = [question for question in questions if question in self._choices]
        before = self._distance
        for combination in islice(product(*map(self._choices.__getitem__, asked)), _MAX_COMBINATIONS):
            answers = self._answers | dict(zip(asked, combination, strict=True))
            if self._is_nearer([*answers.values(), *self._corrections]):
                self._answers = answers
                if len(asked) > 1 and self._worst < _EXACT:
                    break
        return self._distance < before

    def _correct(self) -> bool:
        """Tries the values that the draft left at their defaults, such as a window or a rotary base."""
        if math.isinf(self._distance):
            return False
        changes = [as_edit(change) for change, _ in alternatives(self._load(self.best)[0], max(_LENGTHS))]
        edits = [*self._answers.values(), *self._corrections]
        nearer = [change for change in changes if self._is_nearer([*edits, change])]
        self._corrections += nearer[-1:]
        return bool(nearer)

    def _is_nearer(self, edits: Iterable[Edit]) -> bool:
        """If so, it becomes the distance to beat."""
        distance, worst = self._errors(edited(self._data, edits))
        if is_nearer := distance < _REAL_GAIN * self._distance:
            self._distance, self._worst = distance, worst
        return is_nearer

    def _errors(self, data: Section) -> tuple[float, float]:
        """The geometric mean of the tokens' relative errors, which rewards exact tokens, and the largest."""
        if (key := repr(data)) not in self._tried:
            try:
                file, parameters = self._load(data)
                goldens = self._goldens_for(file.spec, signature_for(file.spec, parameters))
                found = [self._token_errors(file.spec, parameters, golden) for golden in goldens]
                errors = [np.nan_to_num(each, nan=1e9).clip(_ROUNDING, 1e9) for each in found]
                self._tried[key] = min((float(np.exp(np.log(x).mean())), float(x.max())) for x in errors)
            except InputError as error:
                self._failures.append(error)
                self._tried[key] = math.inf, math.inf
        return self._tried[key]

    def _goldens_for(self, spec: Spec, signature: Signature) -> list[Golden]:
        if (key := signature.model_dump_json()) not in self._goldens:
            try:
                self._goldens[key] = self._recorded(spec, signature)
            except InputError as error:
                self._goldens[key] = error
        if isinstance(found := self._goldens[key], InputError):
            raise found
        return found

    def _recorded(self, spec: Spec, signature: Signature) -> list[Golden]:
        if callable(self._subject):
            lengths = ((1,) if spec.patches else _LENGTHS) * (_ROWS_FOR_A_SCORE if _gives_scores(spec) else 1)
            probes = InputGenerator(signature, seed=5).make("search", ["1" * length for length in lengths])
            goldens = record(self._subject, rows_of(probes), signature)
        else:
            goldens = [read_golden(Path(self._subject), signature).shortest(_MAX_RECORDED_TOKENS)]
        if spec.head and spec.head.result not in goldens[0].outputs:
            raise InputError(
                f"{goldens[0].subject} gives no `{spec.head.result}`, and the checkpoint has a head for them",
                "compare the whole model, or save only the part that you compare",
            )
        return goldens

    @torch.no_grad()
    def _token_errors(self, spec: Spec, parameters: Parameters, golden: Golden) -> np.ndarray:
        self._tensors |= {
            weight: weight.load() for weight in parameters.values() if weight not in self._tensors
        }
        with torch.device("meta"):
            model = Trainable(spec).eval()
        model.load_state_dict(
            {name: self._tensors[weight] for name, weight in parameters.items()}, assign=True
        )
        pairs = defaultdict(list)
        for at, row in enumerate(golden.rows):
            outputs = model(**{name: torch.from_numpy(x)[None] for name, x in row.inputs.items()})
            group = len(row.inputs[spec.main_input]) if _gives_scores(spec) else at
            for name, rows in golden.outputs.items():
                found = outputs[name].flatten(0, -2).numpy()[-len(rows[at]) :]
                pairs[name, group].append((found, rows[at]))
        errors = []
        for together in pairs.values():
            found, wanted = map(np.hstack, zip(*together, strict=True))
            errors.append(np.linalg.norm(found - wanted, axis=1) / (np.linalg.norm(wanted, axis=1) + 1e-30))
        return np.concatenate(errors)
