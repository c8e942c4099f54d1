"""Whatever a caller passes, as the exact tensors that the graph takes, or an error that says why not."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from blockc.engines.dlpack import DeviceArray
from blockc.errors import CheckError, InputError, suggest
from blockc.runtime.manifest import Signature, TensorSpec

MASK, PADDING_MASK = "attention_mask", "key_padding_mask"

_CONVENTIONS = (
    f"`{MASK}` is 1 for a real token and 0 for padding, as in Hugging Face; "
    f"`{PADDING_MASK}` is boolean and True for padding, as in PyTorch"
)


def prepare_inputs(signature: Signature, given: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Values are checked at real tokens only: padding may hold anything."""
    known = [*signature.inputs, PADDING_MASK]
    for name, value in given.items():
        if name not in known and value is not None:
            raise InputError(f"this model has no input `{name}`", suggest(name, known))
    arrays = {name: _array(name, value) for name, value in given.items() if value is not None}
    main = known[0]
    if main not in arrays:
        raise InputError(f"the input `{main}` is missing", f"pass it by name: run({main}=...)")
    _check_shapes(signature, main, arrays)
    shape = arrays[main].shape[:2]
    mask = _mask(arrays, shape)
    return {
        name: mask if name == MASK else _converted(name, spec, arrays.get(name), mask)
        for name, spec in signature.inputs.items()
    }


def each(name: str, items: Any, example: str) -> list[Any]:
    """The items of a list. A string, mapping or set would iterate too, and give nonsense."""
    if isinstance(items, str | bytes | Mapping | set | frozenset) or not isinstance(items, Iterable):
        raise InputError(f"`{name}` is a {type(items).__name__}", f"pass a list, such as {example}")
    return list(items)


def token_ids(name: str, value: object, vocab: int) -> np.ndarray:
    """One unpadded row."""
    try:
        ids = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"`{name}` is not a list of token ids", "pass one list for each row: [[1, 5], [7]]")
    return _ids(name, ids, np.ones(len(ids), np.int64), vocab)


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"`{name}` is {value!r}", f"give a whole number from {least}")
    return int(value)


def require_finite(dtype: str, outputs: Mapping[str, np.ndarray]) -> None:
    if dtype == "fp16" and not all(np.isfinite(x).all() for x in outputs.values()):
        raise CheckError(
            "the output is not finite", "if the input is, it overflows fp16: compile with --dtype bf16"
        )


def _all_below(integers: np.ndarray, bound: int) -> bool:
    """Whether an int64 array lies in [0, bound). One reduction, since a short call feels each of them."""
    return bool(integers.view(np.uint64).max(initial=0) < bound)


def _array(name: str, value: object) -> Any:
    try:
        return value if isinstance(value, DeviceArray) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"`{name}` cannot be read as an array: {error}",
            f"pad rows to one length and pass `{MASK}`; for a tensor, pass `x.detach().cpu().float()`",
        ) from None


def _check_shapes(signature: Signature, main: str, arrays: Mapping[str, np.ndarray]) -> None:
    wanted, found = signature.inputs[main].shape, arrays[main].shape
    if len(found) != len(wanted) or found[2:] != wanted[2:]:
        raise InputError(f"`{main}` has shape {list(found)}", f"it must be [{', '.join(map(str, wanted))}]")
    if not 1 <= found[1] <= signature.max_sequence:
        raise InputError(
            f"`{main}` is {found[1]} tokens long, and this model takes 1 to {signature.max_sequence}",
            "shorten it, or compile with a higher `limits.sequence`"
            if found[1]
            else "pass at least one token",
        )
    for name, array in arrays.items():
        if name != main and array.shape != found[:2]:
            raise InputError(
                f"`{name}` has shape {list(array.shape)}", f"like `{main}`, it must be {list(found[:2])}"
            )


def _mask(arrays: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    mask, padding = arrays.get(MASK), arrays.get(PADDING_MASK)
    if mask is not None and padding is not None:
        raise InputError(f"both `{MASK}` and `{PADDING_MASK}` are given", f"pass one: {_CONVENTIONS}")
    if padding is not None:
        if padding.dtype != bool:
            raise InputError(f"`{PADDING_MASK}` is {padding.dtype}, so its meaning is unclear", _CONVENTIONS)
        return np.ascontiguousarray(~padding, np.int64)
    if mask is None:
        return np.ones(shape, np.int64)
    if mask.dtype.kind not in "iuf":
        raise InputError(f"`{MASK}` is {mask.dtype}, so its meaning is unclear", _CONVENTIONS)
    if not (mask.dtype == np.int64 and _all_below(mask, 2)) and (odd := mask[(mask != 0) & (mask != 1)]).size:
        raise InputError(f"`{MASK}` holds {odd[0]}", _CONVENTIONS)
    if mask.dtype.kind == "f" and mask.size and not mask.any():
        raise InputError(f"`{MASK}` is all 0.0, like an additive mask that hides nothing", _CONVENTIONS)
    return np.ascontiguousarray(mask, np.int64)


def _converted(name: str, spec: TensorSpec, array: np.ndarray | DeviceArray | None, mask: np.ndarray) -> Any:
    if array is None:
        return np.zeros_like(mask)
    if isinstance(array, DeviceArray):
        if array.dtype != np.float32:
            raise InputError(f"`{name}` is {array.dtype}", "on the GPU it must be float32")
        return array
    kinds, needed = ("iuf", "real numbers") if spec.below is None else ("iu", "integers")
    if array.dtype.kind not in kinds:
        raise InputError(f"`{name}` is {array.dtype}", f"it must hold {needed}")
    return _states(name, array, mask) if spec.below is None else _ids(name, array, mask, spec.below)


def _states(name: str, array: np.ndarray, mask: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        states = np.ascontiguousarray(array, np.float32)
    finite = np.isfinite(states)
    if not finite.all() and len(faulty := np.argwhere(mask & ~finite.all(axis=-1))):
        cause = f"`{name}`{faulty[0].tolist()} is not finite in float32"
        raise InputError(cause, "only padding may hold NaN or infinity")
    return states


def _ids(name: str, array: np.ndarray, mask: np.ndarray, bound: int) -> np.ndarray:
    ids = np.ascontiguousarray(array, np.int64)
    if not _all_below(ids, bound) and len(faulty := np.argwhere(mask & (ids.view(np.uint64) >= bound))):
        cause = f"`{name}`{faulty[0].tolist()} is {array[tuple(faulty[0])]}"
        raise InputError(cause, f"ids run from 0 to {bound - 1}")
    return ids
