"""Runs a graph: one module per runtime, behind one protocol."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Protocol

import numpy as np

from blockc.errors import MachineError

Tensors = Mapping[str, np.ndarray]

# Imported on demand, so that a service needs only its own runtime's library.
_MODULES = {"cpu": "ort_cpu", "onnx": "ort_cpu"}


class Runner(Protocol):
    device: str

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        """Trusts its inputs, returns fresh arrays, and may be called from many threads."""
        ...


def open_runner(target: str, graph: Path, threads: int | None = None, edited: bytes | None = None) -> Runner:
    """`edited` stands in for the graph file's own content, and uses the weights beside it."""
    if target not in _MODULES:
        raise MachineError(
            f"this version of blockc has no engine for the target `{target}`", "upgrade blockc"
        )
    runner: Runner = import_module(f"{__name__}.{_MODULES[target]}").Session(graph, threads, edited)
    return runner
