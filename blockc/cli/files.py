"""The files that a command writes beside its summary."""

import os
from collections.abc import Iterable
from pathlib import Path

from blockc.bundle.folder import MANIFEST
from blockc.errors import InputError, real_path

_NEVER_A_REPORT = (
    ".onnx",
    ".data",
    ".onnx_data",
    ".yaml",
    ".yml",
    ".npz",
    ".safetensors",
    ".pt",
    ".pth",
    ".bin",
)


def require_writable(outputs: Iterable[Path], inputs: Iterable[Path | str | None]) -> None:
    """Before any work, so that a slip of the hand costs neither time nor a file."""
    taken = {real_path(each) for each in inputs if each is not None}
    for path in outputs:
        if real_path(path) in taken or path.suffix in _NEVER_A_REPORT:
            raise InputError(
                f"{path} would be overwritten, or is not named like a report", "choose another name"
            )
        if (real_path(path).parent / MANIFEST).exists() and real_path(path).parent in taken:
            raise InputError(
                f"{path} lies in the bundle, which holds only its own files", "choose another folder"
            )
        taken.add(real_path(path))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot make {path.parent}: {error.strerror}", "choose another folder"
            ) from None
        if path.is_dir():
            raise InputError(f"{path} is a folder", "give a file's name")


def write(path: Path, text: str) -> None:
    """A job's summary may hold what other commands wrote, so it is added to."""
    mode = "a" if str(path) == os.environ.get("GITHUB_STEP_SUMMARY") else "w"
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "choose another name") from None
