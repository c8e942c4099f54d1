"""Checkpoint files as one table of lazy tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from blockc.errors import InputError
from blockc.frontend.hub.repository import require_content
from blockc.frontend.weights.pickled import read_pickled
from blockc.frontend.weights.sources import Source
from blockc.frontend.weights.tensors import Stored

# What DistributedDataParallel and torch.compile add to names.
_WRAPPERS = {"module", "_orig_mod"}
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_DTYPES = _FLOATS | {"I64": "int64", "U8": "uint8", "BOOL": "bool"}


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def read_checkpoint(source: Source, key: str | None) -> dict[str, Stored]:
    """The tensors by their unwrapped names."""
    tensors: dict[str, Stored] = {}
    for path, folder in source.files.items():
        for own_name, tensor in _read_file(path, None if folder else key).items():
            name = f"{folder}.{own_name}" if folder else own_name
            guarded = replace(tensor, read=partial(_read_unchanged, source, path, tensor.read))
            if (other := tensors.setdefault(unwrapped(name), guarded)) != tensor:
                raise InputError(
                    f"`{other.name}` in {other.file} and `{name}` in {path} are both `{unwrapped(name)}`",
                    "keep one of them in the checkpoint",
                )
    return tensors


def _read_unchanged(source: Source, path: Path, read: Callable[[], torch.Tensor]) -> torch.Tensor:
    source.require_unchanged(path)
    return read()


def _read_file(path: Path, key: str | None) -> dict[str, Stored]:
    require_content(path)
    if path.suffix != ".safetensors":
        return read_pickled(path, key)
    if key is not None:
        raise InputError(
            f"{path} is flat, so `weights.key` has nothing to pick",
            "remove it; a layout's `prefix` drops a common start of the names",
        )
    try:
        with safe_open(path, "pt") as reader:
            stored = {}
            for name in reader.keys():  # noqa: SIM118
                header = reader.get_slice(name)
                dtype = _DTYPES.get(header.get_dtype(), header.get_dtype())
                read = partial(_read_tensor, path, name)
                stored[name] = Stored(str(path), name, tuple(header.get_shape()), dtype, read)
            return stored
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error})", "copy or download it again") from None


def _read_tensor(path: Path, name: str) -> torch.Tensor:
    # The file is opened for each tensor, so that a tensor's pages are unmapped right after use.
    with safe_open(path, "pt") as reader:
        tensor: torch.Tensor = reader.get_tensor(name)
        return tensor
