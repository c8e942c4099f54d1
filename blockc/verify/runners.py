"""A bundle's graphs on this machine's CPU, whatever their target, and with any of their inner values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir

from blockc.backends import backend_of
from blockc.backends.runner import EntryRunner, Tensors
from blockc.bundle.folder import Bundle
from blockc.bundle.signature import (
    BATCH,
    DECODE,
    ENCODE,
    FORWARD,
    MEMORY,
    SEQUENCE,
    Entry,
    TensorSpec,
    token_axis,
)
from blockc.onnx.conventions import MEMORY_SLOTS, TOKEN_SLOTS
from blockc.runtime.engine import Engine
from blockc.verify.executor import Executor

_SLOTS = {SEQUENCE: TOKEN_SLOTS, MEMORY: MEMORY_SLOTS}


@dataclass(frozen=True)
class OnCpu:
    """The backend's own engine if that can show inner values, and otherwise the interpreter."""

    bundle: Bundle
    twins: Mapping[str, onnx_ir.Model] | None = None
    """Graphs for the interpreter to run in place of the saved ones, by file name."""
    exact: bool = False
    """Whether no product rounds its input."""

    def runner(self, entry: Entry, values: Sequence[str] = ()) -> EntryRunner:
        backend = backend_of(self.bundle.manifest.target)
        if backend.can_trace:
            return backend.trace(self.bundle, entry, values, self.exact)
        model = self.twins[entry.graph] if self.twins else onnx_ir.load(self.bundle.path / entry.graph)
        return Executor(model, values, self.exact)

    def engine(self, taps: Sequence[str] = ()) -> Engine:
        """An engine whose `model.run` also returns the named taps, as padded batches."""
        manifest = self.bundle.manifest
        entries = dict(manifest.entries)
        runners = {}
        for name, entry in manifest.entries.items():
            axes = {tap: MEMORY if tap.startswith("encoder.") else SEQUENCE for tap in taps}
            own = {
                tap: axis
                for tap, axis in axes.items()
                if name == FORWARD or (name == ENCODE) == (axis == MEMORY)
            }
            is_masked = not entry.packed_axes and name != DECODE
            shapes = {
                tap: (BATCH, axis, -1) if is_masked else (token_axis(axis), -1) for tap, axis in own.items()
            }
            specs = {tap: TensorSpec(dtype="float32", shape=shape) for tap, shape in shapes.items()}
            entries[name] = entry.model_copy(update={"outputs": entry.outputs | specs})
            slots = {tap: _SLOTS[axis] for tap, axis in own.items() if is_masked}
            runner = self.runner(entry, [*own, *set(slots.values())])
            runners[name] = _Unpacking(runner, slots) if slots else runner
        return Engine(
            replace(self.bundle, manifest=manifest.model_copy(update={"entries": entries})), runners
        )


class _Unpacking(EntryRunner):
    """A masked graph packs its own tokens, and its slots say where each one went."""

    def __init__(self, runner: EntryRunner, slots: Mapping[str, str]) -> None:
        self.device = runner.device
        self._runner = runner
        self._slots = slots

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        found = self._runner.run(inputs)
        return found | {tap: found[tap][found[slots] - 1] for tap, slots in self._slots.items()}
