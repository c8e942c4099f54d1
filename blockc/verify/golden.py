"""Golden outputs: the results of the user's own model, from a call to the model or from a saved file."""

import copy
import inspect
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from blockc.bundle.signature import (
    ADAPTER_IDS,
    EXPERT_IDS,
    GLOBAL_MASK,
    PAIR_MASK,
    PROMPT_LENGTHS,
    SEQUENCE,
    Signature,
)
from blockc.errors import InputError, listing, suggest
from blockc.runtime.inputs import accepted_names, prepare_inputs
from blockc.verify.reference_runner import Values, select_rows
from blockc.verify.rows import Probe, Row, rows_of, with_defaults

MAX_BYTES = 2**32
# Inputs that a model need not take, and what is assumed in their place.
_OPTIONAL = {
    "token_type_ids": "all token types 0",
    PAIR_MASK: f"no `{PAIR_MASK}`",
    GLOBAL_MASK: "the default global tokens",
    ADAPTER_IDS: "no adapter",
    PROMPT_LENGTHS: "no prompt",
}
_OTHER_NAMES = {"text_embeds": "sentence_embedding", "image_embeds": "sentence_embedding"}  # CLIP's


@dataclass(frozen=True)
class Golden:
    subject: str
    rows: Sequence[Row]
    outputs: Values
    longest: int
    is_last_token_only: bool = False
    """Many language models give the logits only after a row's last token."""

    def shortest(self, tokens: int) -> "Golden":
        """The shortest rows that hold this many tokens, one of them with more than one if there is any."""
        sizes = [len(next(iter(row.inputs.values()))) for row in self.rows]
        order = sorted(range(len(sizes)), key=sizes.__getitem__)
        is_image = "pixel_values" in self.rows[0].inputs
        count = 2 if is_image else 1 + int(np.searchsorted(np.cumsum(sorted(sizes)), tokens))
        kept = order[: max(count, sizes.count(1) + 1)]
        return replace(self, rows=[self.rows[at] for at in kept], outputs=select_rows(self.outputs, kept))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if sum(each.file_size for each in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
                raise InputError(f"{path} holds more than {MAX_BYTES >> 30} GiB", "keep fewer rows")
            arrays = dict(archive)
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("it is another kind of archive")
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        remedy = "save plain arrays under their tensor names, with `numpy.savez(path, name=array, ...)`"
        raise InputError(f"cannot read {path} as an .npz file: {error}", remedy) from None
    return arrays


def probe_from(path: Path, name: str, arrays: Mapping[str, np.ndarray], signature: Signature) -> Probe:
    """The arrays as a probe. An error names the file that they came from."""
    try:
        return Probe(name, prepare_inputs(signature, arrays), signature)
    except InputError as error:
        raise InputError(f"in {path}, {error.problems[0].cause}", error.problems[0].remedy) from None


def read_golden(path: Path, signature: Signature) -> Golden:
    arrays = read_arrays(path)
    comparable = _comparable(signature)
    known = [*accepted_names(signature), *comparable]
    if name := min(arrays.keys() - known, default=None):
        cause = f"{path} holds `{name}`, which is no input or output of this spec"
        raise InputError(cause, suggest(name, known))
    outputs = {name: arrays.pop(name) for name in comparable if name in arrays}
    if not outputs:
        raise InputError(f"{path} holds no output to compare", f"save one of: {listing(comparable)}")
    probe = probe_from(path, path.name, arrays, signature)
    longest = int(probe.real.sum(axis=1).max(initial=0))
    if longest < min(2, signature.max_sequence):
        cause = f"{path} has no row of two real tokens, so it cannot test attention"
        raise InputError(cause, "record longer inputs")
    if (
        _is_by_token_once({name: list(x) for name, x in outputs.items() if x.ndim == 3}, signature)
        and len(outputs) == 1
        and probe.real[:, -1].all()
    ):
        _check_output(
            f"in {path}, `logits`", outputs["logits"], signature.outputs["logits"].sized(len(probe.real), 1)
        )
        return Golden(str(path), rows_of([probe]), {"logits": list(outputs["logits"])}, longest, True)
    for name, array in outputs.items():
        _check_output(f"in {path}, `{name}`", array, signature.outputs[name].sized(*probe.real.shape))
    by_row = {name: probe.real_rows(x, signature.outputs[name].per_token) for name, x in outputs.items()}
    return Golden(str(path), rows_of([probe]), by_row, longest)


def record(model: Callable[..., Any], rows: Sequence[Row], signature: Signature) -> list[Golden]:
    """Calls the model on the rows. Returns a golden for each order of axes that the model may take."""
    subject = f"your {type(model).__name__}"
    if absent := [name for name in _OPTIONAL if name in signature.inputs and name not in _parameters(model)]:
        subject += f" with {' and '.join(map(_OPTIONAL.__getitem__, absent))}"
    # Few models take an empty memory.
    rows = [with_defaults(row, absent, signature) for row in rows if all(x.size for x in row.inputs.values())]
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    # Such a module may or may not transpose inside. Only the right order can match the reference.
    order_is_unknown = any(getattr(module, "batch_first", True) is False for module in modules)
    goldens, failures = [], []
    with _evaluating(model) as evaluated:
        for sequence_first in (True, False) if order_is_unknown else (False,):
            try:
                again = _call(evaluated, rows[0], signature, sequence_first)
                results = [_call(evaluated, row, signature, sequence_first) for row in rows]
            except InputError as error:
                failures.append(error)
                continue
            if not all(np.allclose(again[key], results[0][key], 1e-3, 1e-5, equal_nan=True) for key in again):
                cause = f"{subject} gives two results for one input"
                raise InputError(cause, "turn dropout off with `model.eval()`")
            label = subject + (", called as [sequence, batch]" if sequence_first else "")
            outputs = {name: [result[name] for result in results] for name in again}
            lengths = [_length(row, signature) for row in rows]
            is_last_only = max(lengths) > 1 and _is_by_token_once(outputs, signature)
            goldens.append(Golden(label, rows, outputs, max(lengths), is_last_only))
    if not goldens:
        raise failures[-1]
    return goldens


def _is_by_token_once(outputs: Values, signature: Signature) -> bool:
    """Whether the only output is logits by token, and each row has just one token of them."""
    is_by_token = list(outputs) == ["logits"] and signature.outputs["logits"].per_token
    return is_by_token and all(len(row) == 1 for row in outputs["logits"])


def _comparable(signature: Signature) -> list[str]:
    return [name for name in signature.outputs if name != EXPERT_IDS]


def _length(row: Row, signature: Signature) -> int:
    main = signature.mains.get(SEQUENCE)
    return len(row.inputs[main]) if main else signature.max_sequence


def _parameters(model: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(model, "forward", model)).parameters


@contextmanager
def _evaluating(model: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The model in fp32 on the CPU with dropout off. The user's module is left as it was."""
    if not isinstance(model, torch.nn.Module):
        yield model
    elif any(tensor.dtype != torch.float32 or not tensor.is_cpu for tensor in model.parameters()):
        yield copy.deepcopy(model).to("cpu", torch.float32).eval()
    else:
        modes = {module: module.training for module in model.modules()}
        try:
            yield model.eval()
        finally:
            for module, training in modes.items():
                module.training = training


@torch.no_grad()
def _call(
    model: Callable[..., Any], row: Row, signature: Signature, sequence_first: bool
) -> dict[str, np.ndarray]:
    batch_axis = int(sequence_first)
    length = _length(row, signature)
    accepted = _parameters(model)
    inputs = {name: torch.tensor(x) for name, x in row.inputs.items()}
    mains = {name: x.unsqueeze(batch_axis) for name, x in inputs.items() if name not in _OPTIONAL}
    offered = {name: x[None] for name, x in inputs.items() if name in _OPTIONAL}
    for axis, name in signature.masks.items():
        offered[name] = torch.ones(1, len(row.inputs[signature.mains[axis]]), dtype=torch.int64)
    extras = {name: tensor for name, tensor in offered.items() if name in accepted}
    for name, parameter in accepted.items():
        if name.endswith("padding_mask") and parameter.default is parameter.empty:
            extras[name] = torch.zeros(1, length, dtype=torch.bool)
    kinds = {parameter.kind.name for parameter in accepted.values()}
    only_by_name = "VAR_KEYWORD" in kinds and not kinds & {"POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL"}
    by_name = len(mains) > 1 and (mains.keys() <= accepted.keys() or only_by_name)
    try:
        result = model(**mains, **extras) if by_name else model(*mains.values(), **extras)
    except Exception as error:  # the user's code may raise anything
        given = " and ".join(f"`{name}` {list(x.shape)}" for name, x in mains.items())
        names = ", ".join(mains)
        example = f"against=lambda {names}: model.encode({names})"
        remedy = f"pass a function instead, such as `{example}`, or an .npz file"
        raise InputError(f"calling your model on {given} failed: {error!r}", remedy) from error

    outputs = {}
    for name, tensor in _named_outputs(result, signature).items():
        array = (tensor.transpose(0, batch_axis) if tensor.ndim == 3 else tensor).cpu()
        outputs[name] = (array if array.element_size() >= 4 else array.half()).numpy()
        tokens = 1 if name == "logits" and outputs[name].shape[1:2] == (1,) else length
        _check_output(f"your model's `{name}`", outputs[name], signature.outputs[name].sized(1, tokens))
    return {name: np.atleast_2d(array[0]) for name, array in outputs.items()}


def _named_outputs(result: object, signature: Signature) -> dict[str, torch.Tensor]:
    if isinstance(result, tuple | list) and result:
        result = result[0]
    if isinstance(result, torch.Tensor | np.ndarray):
        last = _comparable(signature)[-1]
        shape = signature.outputs[last].shape
        result = result[:, None] if result.ndim == 1 else result  # one score for each row
        is_last = result.ndim == len(shape) and (result.ndim == 2 or result.shape[-1] == shape[-1])
        return {last if is_last else "last_hidden_state": torch.as_tensor(result)}
    if isinstance(result, Mapping):
        result = {_OTHER_NAMES.get(name, name): value for name, value in result.items()}
        if {"start_logits", "end_logits"} <= result.keys():
            result["logits"] = torch.stack([result["start_logits"], result["end_logits"]], dim=-1)
    if isinstance(result, Mapping) and (names := [name for name in _comparable(signature) if name in result]):
        return {name: torch.as_tensor(result[name]) for name in names}
    cause = f"your model returned a {type(result).__name__} with no output to compare"
    raise InputError(cause, f"return a tensor, or a dict with one of: {listing(_comparable(signature))}")


def _check_output(label: str, array: np.ndarray, wanted: tuple[int, ...]) -> None:
    if array.shape != wanted:
        remedy = f"the spec gives {list(wanted)}; compare the part of the model that the spec describes"
        raise InputError(f"{label} has shape {list(array.shape)}", remedy)
    if array.dtype not in (np.float32, np.float64):
        remedy = "run the model in fp32: less hides a wrong spec"
        raise InputError(f"{label} is neither float32 nor float64", remedy)
