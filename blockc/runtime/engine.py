"""The `Engine`: a loaded bundle."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from blockc.engines import Runner, open_runner
from blockc.errors import BlockcError, InputError
from blockc.runtime.batching import plan_calls
from blockc.runtime.bundle import GRAPH, MANIFEST, PROBES, Bundle, open_bundle
from blockc.runtime.inputs import MASK, prepare_inputs
from blockc.runtime.replay import read_probe, replay


class Engine:
    """Made by `blockc.load`. It keeps no state between calls, so threads can share one."""

    def __init__(self, bundle: Bundle, runner: Runner) -> None:
        self.bundle = bundle
        self.signature = bundle.manifest.signature
        self._runner = runner
        self._width = int(bundle.manifest.spec["width"])

    def run(self, **inputs: ArrayLike | None) -> dict[str, np.ndarray]:
        """Compute the outputs, as float32 arrays by name.

        Each row gives what it would give alone and unpadded, and padded positions come out as zeros.
        Mark padding with `attention_mask` (0 is padding) or `key_padding_mask` (True is padding).

        Raises:
            InputError: An input is unknown, missing, misshapen, too long or out of range.
        """
        tensors = prepare_inputs(self.signature, inputs)
        batch, sequence = tensors[MASK].shape
        if batch == 1:
            return self._runner.run(tensors)
        calls = plan_calls(tensors[MASK].sum(axis=1), self.signature.max_batch, self._width)
        if len(calls) == 1:
            return self._runner.run(tensors)
        outputs = {
            name: np.empty(spec.sized(batch, sequence), spec.dtype)
            for name, spec in self.signature.outputs.items()
        }
        for rows in calls:
            for name, part in self._runner.run(
                {name: tensor[rows] for name, tensor in tensors.items()}
            ).items():
                outputs[name][rows] = part
        return outputs


def load(bundle: str | os.PathLike[str], *, threads: int | None = None) -> Engine:
    """Verify a bundle's files, start its engine, and replay one of its probes.

    Args:
        bundle: The folder that `blockc compile` wrote.
        threads: The CPU threads that one call may use. Default: one for each physical core.

    Raises:
        InputError: The folder is not a whole, unchanged bundle.
        MachineError: This machine cannot run it.
        CheckError: The engine gives wrong numbers here.
    """
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"`threads` is {threads!r}", "give a whole number from 1")
    folder = Path(bundle)
    # A compile may swap the folder meanwhile, and files of two bundles must never be mixed.
    while True:
        before = _identity(folder)
        try:
            engine = _load(folder, threads)
        except (BlockcError, OSError):
            if _identity(folder) == before:
                raise
        else:
            if _identity(folder) == before:
                return engine


def _identity(folder: Path) -> tuple[int, int] | None:
    try:
        status = (folder / MANIFEST).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _load(folder: Path, threads: int | None) -> Engine:
    bundle = open_bundle(folder)
    if bundle.manifest.check is None:
        raise InputError(f"{folder} is from a compile that did not finish its check", "compile it again")
    engine = Engine(bundle, open_runner(bundle.manifest.target, folder / GRAPH, threads))
    replay(engine.run, read_probe(folder / PROBES, 0), bundle.manifest.check)
    return engine
