"""PyTorch checkpoints: read without running code, and searched for the state dict."""

import pickle
import re
import shlex
import threading
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from blockc.errors import InputError, listing
from blockc.frontend.weights.tensors import Stored

_TOP_LEVEL = "."
_MAX_DEPTH = 8
# PyTorch's list of allowed names belongs to the whole process.
_LOADING = threading.Lock()
_RESAVE = (
    "import sys, torch; "
    "f = lambda x: f(x.state_dict()) if hasattr(x, 'state_dict') "
    "else {k: f(v) for k, v in x.items() if type(k) is str} if isinstance(x, dict) "
    "else x if torch.is_tensor(x) else None; "
    "torch.save(f(torch.load(sys.argv[1], 'cpu', weights_only=False)), sys.argv[2])"
)


class _Ignored:
    """Takes the place of harmless objects that training scripts save beside the weights."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


_STAND_INS: list[Any] = [
    (_Ignored, name)
    for name in (
        "argparse.Namespace",
        "numpy.dtype",
        "numpy.ndarray",
        "torch.torch_version.TorchVersion",
        *(f"numpy.{core}.multiarray.{x}" for core in ("core", "_core") for x in ("_reconstruct", "scalar")),
        *(f"pathlib{inner}.{name}" for inner in ("", "._local") for name in ("PosixPath", "WindowsPath")),
    )
]


def read_pickled(path: Path, key: str | None) -> dict[str, Stored]:
    candidates = dict(_state_dicts(_unpickle(path), (), set()))
    if not candidates:
        remedy = "save one with `torch.save(model.state_dict(), path)`"
        raise InputError(f"{path} holds no state dict", remedy)
    choices = listing(f"`{name}` ({len(tensors)} tensors)" for name, tensors in candidates.items())
    if key is None and len(candidates) > 1:
        raise InputError(f"{path} holds several state dicts: {choices}", "pick one with `weights.key`")
    if key is not None and key not in candidates:
        raise InputError(f"{path} has no state dict at `{key}`", f"`weights.key` can be: {choices}")

    stored: dict[str, Stored] = {}
    by_memory: dict[object, Stored] = {}
    for name, tensor in candidates[key or next(iter(candidates))].items():
        if tensor.is_meta or tensor.layout is not torch.strided:
            raise InputError(f"`{name}` in {path} is a meta or sparse tensor", "save it with dense values")
        dtype = str(tensor.dtype).removeprefix("torch.")
        entry = Stored(str(path), name, tuple(tensor.shape), dtype, tensor.detach)
        # Tied parameters are saved as views of one storage, and must stay one weight.
        stored[name] = by_memory.setdefault((tensor.data_ptr(), entry.shape, dtype, tensor.stride()), entry)
    return stored


def saved_numbers(path: Path) -> list[tuple[str, float]]:
    """The named numbers that were saved beside the weights, such as a model's arguments."""
    return list(_numbers(_unpickle(path), 0, set()))


def _numbers(value: object, depth: int, seen: set[int]) -> Iterator[tuple[str, float]]:
    value = getattr(value, "state", None) if isinstance(value, _Ignored) else value
    if not isinstance(value, Mapping) or id(value) in seen or depth > _MAX_DEPTH or "param_groups" in value:
        return
    seen.add(id(value))
    for name, item in value.items():
        if type(item) in (int, float):
            yield str(name), item
        yield from _numbers(item, depth + 1, seen)


def _unpickle(path: Path) -> object:
    try:
        with _LOADING, warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_STAND_INS):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except MemoryError:
        raise
    except Exception as error:  # damaged bytes surface from the unpickler as almost any type
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        if "TorchScript" in str(error):
            raise InputError(
                f"{path} is a TorchScript archive, which holds code",
                "save its weights with `torch.save(torch.jit.load(path).state_dict(), new_path)`",
            ) from None
        if isinstance(error, pickle.UnpicklingError) and (named or _starts_as_checkpoint(path)):
            safe = path.with_suffix(".safe.pt")
            raise InputError(
                f"{path} cannot be read without running code"
                + (f": it refers to `{named[1]}`" if named else ""),
                "if you trust the file, run this where its classes can be imported, and use the copy:\n"
                f'python -c "{_RESAVE}" {shlex.join([str(path), str(safe)])}',
            ) from None
        raise InputError(
            f"{path} is truncated or damaged, or is not a PyTorch checkpoint",
            "copy or download it again; a safetensors file needs the suffix `.safetensors`",
        ) from None


def _starts_as_checkpoint(path: Path) -> bool:
    """Whether the file is a whole archive, or a pickle in a protocol that the safe reader lacks."""
    with path.open("rb") as file:
        return file.read(2) in (b"\x80\x04", b"\x80\x05") or zipfile.is_zipfile(path)


def _state_dicts(
    value: object, key: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen or len(key) > _MAX_DEPTH:
        return
    seen.add(id(value))
    items = dict(value if isinstance(value, Mapping) else enumerate(value))
    if "param_groups" in items:  # an optimiser, whose moments have the weights' shapes
        return
    tensors = {name: item for name, item in items.items() if isinstance(name, str) and torch.is_tensor(item)}
    # Random states, losses and step counts are tensors too, but none of them is a matrix.
    # A shard may hold no matrix, but then it holds nothing except tensors.
    is_shard = not key and 0 < len(tensors) == len(items)
    if is_shard or any(tensor.ndim > 1 for tensor in tensors.values()):
        yield ".".join(key) or _TOP_LEVEL, tensors
    for name, item in items.items():
        yield from _state_dicts(item, (*key, str(name)), seen)
