"""The inputs that quantisation is fitted to, and the held-out inputs on which its loss is measured."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from blockc.bundle.signature import Signature
from blockc.errors import InputError
from blockc.runtime.inputs import prepare_inputs
from blockc.runtime.text import Tokenizer
from blockc.spec import Spec
from blockc.verify.input_generator import InputGenerator
from blockc.verify.own_inputs import read_inputs
from blockc.verify.rows import Probe, Row, rows_of

_SAMPLE = Path(__file__).with_name("sample.txt")
_HELD_OUT_ONE_IN = 6
_MAX_HELD_OUT_TOKENS = 2048
_RANDOM_ROWS, _RANDOM_LENGTH = 48, 48


@dataclass(frozen=True)
class Calibration:
    name: str
    rows: list[Row]
    held_out: dict[str, list[Probe]]
    """The probes that measure the loss, by the name of their source. None of them is in `rows`."""


def calibration_for(
    spec: Spec, signature: Signature, tokenizer: Tokenizer | None, own: Path | None
) -> Calibration:
    """The built-in inputs are always held out too, so that `validate` can repeat the measurement."""
    is_all_text = not signature.max_memory or signature.decoder_start
    if tokenizer and is_all_text:
        name, built_in = "the built-in text", _sample(signature, tokenizer)
    else:
        name, built_in = "random inputs", _random(signature)
    rows, held_out = _hold_out(built_in)
    if own is None:
        return Calibration(name, rows, {name: held_out})
    theirs = read_inputs(own, spec, signature, lambda: tokenizer).singly()
    if len(theirs) < _HELD_OUT_ONE_IN:
        raise InputError(
            f"{own} has {len(theirs)} rows",
            f"give {_HELD_OUT_ONE_IN} or more, a text on each line: one in {_HELD_OUT_ONE_IN} is held out",
        )
    own_rows, own_held_out = _hold_out(theirs)
    return Calibration(f"{own.name} and {name}", rows + own_rows, {own.name: own_held_out, name: held_out})


def _sample(signature: Signature, tokenizer: Tokenizer) -> list[Probe]:
    limit = min(signature.limit(axis) for axis in signature.masks)
    texts = [line.replace("\\n", "\n") for line in _SAMPLE.read_text(encoding="utf-8").splitlines()]
    rows = [tokenizer.ids("", text)[:limit] for text in texts]
    return [Probe("", prepare_inputs(signature, {"input_ids": [ids]}), signature) for ids in rows if ids]


def _random(signature: Signature) -> list[Probe]:
    rows = ["1" * _RANDOM_LENGTH] * (_RANDOM_ROWS if signature.masks else 2 * _HELD_OUT_ONE_IN)
    return [row for probe in InputGenerator(signature, seed=4).make("", rows) for row in probe.singly()]


def _hold_out(probes: list[Probe]) -> tuple[list[Row], list[Probe]]:
    held_out = probes[::_HELD_OUT_ONE_IN]
    before = np.cumsum([0, *(probe.real.sum() for probe in held_out[:-1])])
    fitted = [probe for at, probe in enumerate(probes) if at % _HELD_OUT_ONE_IN]
    return rows_of(fitted), held_out[: int((before < _MAX_HELD_OUT_TOKENS).sum())]
