"""The files that a command writes beside its summary."""

import os
from collections.abc import Iterable
from pathlib import Path

from blockc.bundle.folder import MANIFEST
from blockc.errors import InputError, real_path

_MODEL_SUFFIXES = (".onnx", ".data", ".onnx_data", ".yaml", ".yml")
_TENSOR_SUFFIXES = (".npz", ".safetensors", ".pt", ".pth", ".bin")


def require_writable(outputs: Iterable[Path], inputs: Iterable[Path | str | None]) -> None:
    """Call this before any work, so that a mistyped path wastes no time and overwrites no file."""
    taken = {real_path(each) for each in inputs if each is not None}
    for path in outputs:
        resolved = real_path(path)
        if resolved in taken or path.suffix in _MODEL_SUFFIXES + _TENSOR_SUFFIXES:
            cause = f"{path} would be overwritten, or is not named like a report"
            raise InputError(cause, "choose another name")
        if (resolved.parent / MANIFEST).exists() and resolved.parent in taken:
            cause = f"{path} lies in the bundle, which holds only its own files"
            raise InputError(cause, "choose another folder")
        taken.add(resolved)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = f"cannot make {path.parent}: {error.strerror}"
            raise InputError(cause, "choose another folder") from None
        if path.is_dir():
            raise InputError(f"{path} is a folder", "give a file's name")


def write(path: Path, text: str) -> None:
    """Overwrite the file. Only a GitHub job summary is appended to, since other commands write there too."""
    mode = "a" if str(path) == os.environ.get("GITHUB_STEP_SUMMARY") else "w"
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "choose another name") from None
