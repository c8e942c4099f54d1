"""Checks on plain arguments and on token ids."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from blockc.dtypes import DType
from blockc.errors import CheckError, InputError, suggest

_NO_LISTS = (str, bytes, Mapping, set, frozenset)


def each(name: str, items: Any, example: str) -> list[Any]:
    """The items of a list. A string, mapping or set would iterate too, and give nonsense."""
    if type(items) is not list and (isinstance(items, _NO_LISTS) or not isinstance(items, Iterable)):
        raise InputError(f"`{name}` is a {type(items).__name__}", f"pass a list, such as {example}")
    return list(items)


def token_ids(name: str, value: object, vocab: int) -> np.ndarray:
    """One unpadded row of token ids, checked against the vocabulary."""
    try:
        ids = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"`{name}` is not a list of token ids", "pass one list for each row: [[1, 5], [7]]")
    return checked_ids(name, ids, np.ones(len(ids), np.int64), vocab)


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"`{name}` is {value!r}", f"give a whole number from {least}")
    return int(value)


def number_within(name: str, value: object, least: float, most: float, remedy: str = "") -> None:
    if not (isinstance(value, Real) and least <= value <= min(most, sys.float_info.max)):  # type: ignore[operator]
        raise InputError(f"`{name}` is {value!r}", remedy or f"give a number from {least} to {most}")


def require_finite(dtype: DType, outputs: Mapping[str, np.ndarray]) -> None:
    if dtype is DType.FP16 and not all(np.isfinite(x).all() for x in outputs.values()):
        raise overflow()


def overflow() -> CheckError:
    remedy = "if the input is, it overflows fp16: compile with --dtype bf16"
    return CheckError("the output is not finite", remedy)


def all_below(integers: np.ndarray, bound: int) -> bool:
    """Whether an int64 array lies in [0, bound). The unsigned view saves a short call a second reduction."""
    return bool(integers.view(np.uint64).max(initial=0) < bound)


def checked_ids(name: str, array: np.ndarray, mask: np.ndarray, bound: int) -> np.ndarray:
    ids = np.ascontiguousarray(array, np.int64)
    if not all_below(ids, bound) and len(faulty := np.argwhere(mask & (ids.view(np.uint64) >= bound))):
        cause = f"`{name}`{faulty[0].tolist()} is {array[tuple(faulty[0])]}"
        raise InputError(cause, f"ids run from 0 to {bound - 1}")
    return ids


def adapter_ids(adapters: Sequence[str], chosen: object, rows: int) -> np.ndarray:
    """Each row's adapter id. `chosen` is one name for all rows, or a list. None means the base model."""
    is_shared = chosen is None or isinstance(chosen, str)
    names: list[Any] = [chosen] * rows if is_shared else each("adapter", chosen, '["a", None]')
    if len(names) != rows:
        cause = f"`adapter` has {len(names)} items for {rows} rows"
        raise InputError(cause, "give one name, or one for each row")
    for name in names:
        if name is not None and name not in adapters:
            remedy = suggest(str(name), adapters) if adapters else "that takes `lora.mode: switchable`"
            raise InputError(f"this engine has no adapter `{name}`", remedy)
    return np.array([0 if name is None else 1 + adapters.index(name) for name in names], np.int64)


def encodable(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"`{name}` holds a {type(text).__name__}", "give a string, or a pair of strings")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"`{name}` is not valid Unicode at character {error.start}"
        raise InputError(cause, "decode it as UTF-8") from None
    return text
