"""The `Engine`: a loaded bundle."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from blockc.engines import GPU_TARGETS, DeviceRunner, Runner
from blockc.engines.dlpack import DeviceArray, is_on_gpu
from blockc.errors import BlockcError, CheckError, InputError
from blockc.runtime.batching import plan_calls
from blockc.runtime.bundle import MANIFEST, PROBES, Bundle, open_bundle
from blockc.runtime.inputs import MASK, prepare_inputs
from blockc.runtime.replay import replay
from blockc.runtime.start import start_runner


class Engine:
    """Made by `blockc.load`. It keeps no state between calls, so threads can share one."""

    def __init__(self, bundle: Bundle, runner: Runner) -> None:
        self.bundle = bundle
        self.signature = bundle.manifest.signature
        self._runner = runner
        self._on_device = runner if isinstance(runner, DeviceRunner) else None
        self._width = int(bundle.manifest.spec["width"])

    def run(self, **inputs: ArrayLike | None) -> dict[str, np.ndarray]:
        """Compute the outputs, as float32 arrays by name.

        Each row gives what it would give alone and unpadded, and padded positions come out as zeros.
        Mark padding with `attention_mask` (0 is padding) or `key_padding_mask` (True is padding).

        Raises:
            InputError: An input is unknown, missing, misshapen, too long or out of range.
            CheckError: The input overflows an fp16 engine.
        """
        tensors = self._prepare(inputs)
        calls = self._calls(tensors[MASK])
        if len(calls) == 1:
            outputs = self._runner.run(tensors)
        else:
            outputs = {name: np.empty(shape, np.float32) for name, shape in self._shapes(tensors).items()}
            for rows in calls:
                for name, part in self._runner.run(_select(tensors, rows)).items():
                    outputs[name][rows] = part
        if self.bundle.manifest.dtype == "fp16" and not all(np.isfinite(x).all() for x in outputs.values()):
            raise CheckError(
                "the output is not finite", "if the input is, it overflows fp16: compile with --dtype bf16"
            )
        return outputs

    def run_on_device(self, **inputs: Any) -> dict[str, DeviceArray]:
        """Like `run`, but the outputs stay on the GPU, to be read through DLPack. TensorRT only."""
        if self._on_device is None:
            raise InputError(
                f"a `{self.bundle.manifest.target}` engine returns host arrays only", "call `run`"
            )
        tensors = self._prepare(inputs)
        outputs = {name: self._on_device.empty(shape) for name, shape in self._shapes(tensors).items()}
        for rows in self._calls(tensors[MASK]):
            self._on_device.run_into(_select(tensors, rows), _select(outputs, rows))
        return outputs

    def _prepare(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if self._on_device:
            inputs = {
                name: self._on_device.borrow(name, x) if is_on_gpu(x) else x for name, x in inputs.items()
            }
        return prepare_inputs(self.signature, inputs)

    def _calls(self, mask: np.ndarray) -> Sequence[slice | np.ndarray]:
        limit = self.signature.max_batch
        if self._runner.groups_rows and len(mask) > 1:
            return plan_calls(mask.sum(axis=1), limit, self._width)
        return [slice(start, start + limit) for start in range(0, len(mask), limit)]

    def _shapes(self, tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        return {name: spec.sized(*tensors[MASK].shape) for name, spec in self.signature.outputs.items()}


def _select(tensors: Mapping[str, Any], rows: slice | np.ndarray) -> dict[str, Any]:
    return {name: tensor[rows] for name, tensor in tensors.items()}


def load(bundle: str | os.PathLike[str], *, threads: int | None = None) -> Engine:
    """Verify a bundle's files, start its engine, and replay one of its probes.

    If a GPU engine was not checked on this model of GPU with this library, all of them are replayed.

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
    check = bundle.passed_check()
    runner = start_runner(bundle, threads)
    engine, is_new_here = (
        Engine(bundle, runner),
        bundle.manifest.target in GPU_TARGETS and runner.device != check.device,
    )
    replay(engine.run, folder / PROBES, check, everything=is_new_here)
    return engine
