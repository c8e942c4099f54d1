"""Checks a caller's inputs, and converts them to the exact tensors that the graph takes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from blockc.backends.cuda.dlpack import DeviceArray
from blockc.bundle.signature import (
    ADAPTER_IDS,
    GLOBAL_MASK,
    MASK,
    MEMORY,
    PAIR_MASK,
    PROMPT_LENGTHS,
    SEQUENCE,
    Signature,
    TensorSpec,
)
from blockc.errors import InputError, suggest
from blockc.runtime.arguments import adapter_ids, all_below, checked_ids

_REMEDIES = {
    PAIR_MASK: "compile it with `block.attention.mask: true`",
    GLOBAL_MASK: "compile it with `block.attention.global_tokens`",
}


def accepted_names(signature: Signature) -> list[str]:
    return [*signature.inputs, *map(_pytorch_name, signature.masks.values())]


def require_known(signature: Signature, names: Iterable[str]) -> None:
    for name in names:
        if name not in signature.inputs and name not in (known := accepted_names(signature)):
            raise InputError(f"this model has no input `{name}`", _REMEDIES.get(name) or suggest(name, known))


def prepare_inputs(signature: Signature, given: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Values are checked at real tokens only: padding may hold anything."""
    arrays = {name: _array(name, x) for name, x in given.items() if x is not None and name != "adapter"}
    require_known(signature, arrays)
    tensors = {"pixel_values": _pixels(signature, arrays)} if "pixel_values" in signature.inputs else {}
    for axis in signature.masks:
        if axis == SEQUENCE and signature.decoder_start and signature.mains[axis] not in arrays:
            arrays |= _shifted(signature, arrays, tensors)
        tensors |= _tokens(signature, axis, arrays)
    if len(rows := {x.shape[0] for x in tensors.values()}) > 1:
        raise InputError(f"the inputs have {min(rows)} and {max(rows)} rows", "give each row its own memory")
    if PAIR_MASK in signature.inputs:
        tensors[PAIR_MASK] = _pair_mask(arrays.get(PAIR_MASK), signature.mask(tensors))
    if signature.adapters or given.get("adapter") is not None:
        batch = len(signature.mask(tensors))
        tensors[ADAPTER_IDS] = _adapters(signature, given.get("adapter"), arrays, batch)
    if PROMPT_LENGTHS in signature.inputs:
        tensors[PROMPT_LENGTHS] = _prompt_lengths(signature, arrays, len(signature.mask(tensors)))
    return {name: tensors[name] for name in signature.inputs}


def right_padded(rows: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Rows of ids as `input_ids` and their mask."""
    lengths = np.array([len(ids) for ids in rows])
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, MASK: mask.astype(np.int64)}


def _pytorch_name(mask: str) -> str:
    return mask.replace(MASK, "key_padding_mask")


def _array(name: str, value: object) -> Any:
    try:
        return value if isinstance(value, DeviceArray) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        remedy = "pad rows to one length and pass a mask; for a tensor, pass `x.detach().cpu().float()`"
        raise InputError(f"`{name}` cannot be read as an array: {error}", remedy) from None


def _required(name: str, spec: TensorSpec, arrays: Mapping[str, Any]) -> Any:
    if name not in arrays:
        raise InputError(f"the input `{name}` is missing", "pass it under that name")
    shape = arrays[name].shape
    dynamic_axes = 2 if isinstance(spec.shape[1], str) else 1
    if len(shape) != len(spec.shape) or shape[dynamic_axes:] != spec.shape[dynamic_axes:]:
        remedy = f"it must be [{', '.join(map(str, spec.shape))}]"
        raise InputError(f"`{name}` has shape {list(shape)}", remedy)
    return arrays[name]


def _tokens(signature: Signature, axis: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that have one item for each token along the axis."""
    main, mask_name = signature.mains[axis], signature.masks[axis]
    shape = _required(main, signature.inputs[main], arrays).shape[:2]
    if not 1 <= shape[1] <= signature.limit(axis):
        cause = f"`{main}` is {shape[1]} tokens long, and this model takes 1 to {signature.limit(axis)}"
        remedy = f"shorten it, or compile with a higher `limits.{axis}`"
        raise InputError(cause, remedy if shape[1] else "pass at least one token")
    others = [name for name, spec in signature.inputs.items() if spec.shape[1:] == (axis,) and name != main]
    for name in (*others, _pytorch_name(mask_name)):
        if name in arrays and arrays[name].shape != shape:
            cause = f"`{name}` has shape {list(arrays[name].shape)}"
            raise InputError(cause, f"like `{main}`, it must be {list(shape)}")
    mask = _mask(mask_name, arrays, shape)
    tensors = {mask_name: mask}
    for name in (main, *others):
        if name == GLOBAL_MASK:
            tensors[name] = _global_mask(signature, arrays.get(name), mask)
        elif name != mask_name:
            tensors[name] = _converted(name, signature.inputs[name], arrays.get(name), mask)
    return tensors


def _mask(name: str, arrays: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    padding_name = _pytorch_name(name)
    mask, padding = arrays.get(name), arrays.get(padding_name)

    def unclear(cause: str) -> InputError:
        return InputError(
            cause,
            f"`{name}` is 1 for a real token and 0 for padding, as in Hugging Face; "
            f"`{padding_name}` is boolean and True for padding, as in PyTorch",
        )

    if mask is not None and padding is not None:
        raise unclear(f"both `{name}` and `{padding_name}` are given")
    if padding is not None:
        if padding.dtype != bool:
            raise unclear(f"`{padding_name}` is {padding.dtype}, so its meaning is unclear")
        return np.ascontiguousarray(~padding, np.int64)
    if mask is None:
        return np.ones(shape, np.int64)
    if mask.dtype.kind not in "iuf":
        raise unclear(f"`{name}` is {mask.dtype}, so its meaning is unclear")
    if not (mask.dtype == np.int64 and all_below(mask, 2)) and (odd := mask[(mask != 0) & (mask != 1)]).size:
        raise unclear(f"`{name}` holds {odd[0]}")
    if mask.dtype.kind == "f" and mask.size and not mask.any():
        raise unclear(f"`{name}` is all 0.0, like an additive mask that hides nothing")
    return np.ascontiguousarray(mask, np.int64)


def _global_mask(signature: Signature, given: np.ndarray | None, mask: np.ndarray) -> np.ndarray:
    if given is None:
        return np.asarray(mask * (mask.cumsum(axis=1) == 1) * signature.first_token_is_global)
    given = given.astype(int) if given.dtype == bool else given
    is_global = mask * _converted(GLOBAL_MASK, signature.inputs[GLOBAL_MASK], given, mask)
    if (count := is_global.sum(axis=1).max(initial=0)) > signature.max_global_tokens:
        cause = f"a row has {count} global tokens, and this model takes {signature.max_global_tokens}"
        raise InputError(cause, "mark fewer, or compile with a higher `limits.global_tokens`")
    return np.asarray(is_global)


def _pair_mask(given: np.ndarray | None, mask: np.ndarray) -> np.ndarray:
    shape = (*mask.shape, mask.shape[1])
    if given is None:
        return np.zeros(shape, np.float32)
    if given.shape not in (shape, shape[1:]):
        remedy = f"it must be {list(shape[1:])} or {list(shape)}; all heads share it"
        raise InputError(f"`{PAIR_MASK}` has shape {list(given.shape)}", remedy)
    if isinstance(given, DeviceArray):
        raise InputError(f"`{PAIR_MASK}` is on the GPU, where it cannot be checked", "pass `mask.cpu()`")
    if given.dtype.kind not in "bf":
        remedy = "as for `nn.MultiheadAttention`, pass booleans that are True to hide a key, or floats to add"
        raise InputError(f"`{PAIR_MASK}` is {given.dtype}, so its meaning is unclear", remedy)
    with np.errstate(over="ignore"):
        additive = np.where(given, -np.inf, 0) if given.dtype == bool else given
        bias = np.broadcast_to(additive, shape).astype(np.float32, order="C")
    if len(faulty := np.argwhere(~(bias < np.inf) & (mask[:, None] * mask[..., None] > 0))):
        cause = f"`{PAIR_MASK}`{faulty[0].tolist()} is NaN or +infinity"
        raise InputError(cause, "use -infinity to hide a key")
    return bias


def _pixels(signature: Signature, arrays: Mapping[str, Any]) -> Any:
    name = "pixel_values"
    pixels = _required(name, signature.inputs[name], arrays)
    if pixels.dtype.kind != "f":
        remedy = "scale and normalise the image as in training, to floats"
        raise InputError(f"`{name}` is {pixels.dtype}", remedy)
    return _converted(name, signature.inputs[name], pixels, np.ones(1, np.int64))


def _shifted(
    signature: Signature, arrays: Mapping[str, Any], source: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The decoder's default input: the encoder's ids, shifted right by one token, as in BART."""
    main, mask_name = signature.mains[SEQUENCE], signature.masks[SEQUENCE]
    if arrays.keys() & {mask_name, _pytorch_name(mask_name)}:
        raise InputError(f"the input `{main}` is missing", "pass it with its mask, or neither")
    ids = source[signature.mains[MEMORY]].copy()
    mask = signature.mask(source, MEMORY)
    for row, real in zip(ids, mask == 1, strict=True):
        row[real] = np.append(signature.decoder_start[0], row[real])[:-1]
    return {main: ids, mask_name: mask}


def _adapters(signature: Signature, names: object, arrays: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
    if (ids := arrays.get(ADAPTER_IDS)) is None:
        return adapter_ids(signature.adapters, names, rows)
    if names is not None or ids.shape != (rows,):
        cause = f"`{ADAPTER_IDS}` must have the shape [{rows}], and replaces `adapter`"
        raise InputError(cause, "pass `adapter` alone")
    return np.asarray(_converted(ADAPTER_IDS, signature.inputs[ADAPTER_IDS], ids, np.ones(rows, np.int64)))


def _prompt_lengths(signature: Signature, arrays: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
    if (given := arrays.get(PROMPT_LENGTHS)) is not None and given.shape != (rows,):
        raise InputError(f"`{PROMPT_LENGTHS}` has shape {list(given.shape)}", f"it must be [{rows}]")
    return np.asarray(
        _converted(PROMPT_LENGTHS, signature.inputs[PROMPT_LENGTHS], given, np.ones(rows, np.int64))
    )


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
    return _states(name, array, mask) if spec.below is None else checked_ids(name, array, mask, spec.below)


def _states(name: str, array: np.ndarray, mask: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        states = np.ascontiguousarray(array, np.float32)
    finite = np.isfinite(states)
    if not finite.all() and len(faulty := np.argwhere(mask & ~finite.all(axis=-1))):
        cause = f"`{name}`{faulty[0].tolist()} is not finite in float32"
        raise InputError(cause, "only padding may hold NaN or infinity")
    return states
