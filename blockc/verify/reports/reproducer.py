"""Saves the input that shows a failure."""

import hashlib
import zipfile
from pathlib import Path

import numpy as np

from blockc.backends.runner import Tensors
from blockc.verify.comparison import Setup
from blockc.verify.reports.report import Failure
from blockc.verify.reports.subject import Subject
from blockc.verify.rows import Probe


def with_reproducer(failure: Failure, subject: Subject, setup: Setup, probe: Probe, folder: Path) -> Failure:
    feed = subject.feed(setup, probe)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        paths = {"reproducer": _save(folder, "inputs", probe.inputs)}
        if feed and not _identical(feed, probe.inputs):
            paths["feed"] = _save(folder, "feed", feed)
    except OSError as error:
        hint = f"the input that shows it could not be saved in {folder}: {error.strerror}; see --failures"
        return failure.model_copy(update={"suggests": (*failure.suggests, hint)})
    return failure.model_copy(update=paths)


def _identical(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(
        x.dtype == second[name].dtype and np.array_equal(x, second[name]) for name, x in first.items()
    )


def _save(folder: Path, kind: str, tensors: Tensors) -> str:
    """The file is named by its content, so it never replaces a different file."""
    content = b"".join(f"{name}{x.shape}".encode() + x.tobytes() for name, x in tensors.items())
    path = folder / f"{kind}-{hashlib.sha256(content).hexdigest()[:10]}.npz"
    with zipfile.ZipFile(path, "w") as archive:  # `numpy.savez` keeps some names for its own arguments
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    return str(path)
