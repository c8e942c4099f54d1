"""ONNX Runtime's CUDA provider."""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from blockc.backends.cuda.dlpack import DeviceArray, as_bits
from blockc.backends.cuda.driver import find_gpu
from blockc.backends.onnxruntime.binding import bind_caches
from blockc.backends.onnxruntime.library import (
    NAME,
    new_options,
    onnxruntime,
    open_session,
    run_binding,
    with_own_weights,
)
from blockc.backends.runner import BoundCache, EntryRunner, Step, Tensors
from blockc.bundle.manifest import Manifest
from blockc.devices import CUDA
from blockc.errors import MachineError, listing
from blockc.onnx.conventions import INDEX_NODES

PROVIDER = "CUDAExecutionProvider"
_INSTALL = "run `pip install 'onnxruntime-gpu[cuda,cudnn]'`, with no `onnxruntime` installed beside it"
_CUDNN = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9"


@cache
def require_provider() -> None:
    """The GPU wheel lists CUDA even where it cannot start, so only a session proves that it can."""
    if PROVIDER not in onnxruntime.get_available_providers():
        raise MachineError(f"this build of {NAME} has no CUDA provider", _INSTALL)
    onnxruntime.preload_dlls()
    sample = Path(onnxruntime.__file__).with_name("datasets") / "sigmoid.onnx"
    open_session(sample, new_options(), PROVIDER, {}, _INSTALL)
    # The provider starts without cuDNN, and fails only at the first kernel that needs it.
    try:
        ctypes.CDLL(_CUDNN)
    except OSError as error:
        raise MachineError(f"{NAME}'s CUDA provider needs cuDNN: {error}", _INSTALL) from None


def cuda_options() -> Any:
    options = new_options(threads=1)  # the CPU computes only indices
    # What runs is then what was checked: no pass moves a cast or renames a node.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def provider_settings(tf32: bool) -> dict[str, str]:
    return {"use_tf32": str(int(tf32))}


def require_placement(session: Any) -> None:
    """ONNX Runtime moves a node to the CPU if it lacks a kernel. Only index arithmetic may go there."""
    allowed = set(session.get_modelmeta().custom_metadata_map[INDEX_NODES].splitlines())
    parts = session.get_provider_graph_assignment_info()
    elsewhere = [node for part in parts if part.ep_name != PROVIDER for node in part.get_nodes()]
    if stray := [node.name for node in elsewhere if node.name not in allowed]:
        raise MachineError(
            f"{NAME} would compute {listing(stray, 5)} on the CPU", "use version 1.30 or later"
        )


class CudaRunner(EntryRunner):
    def __init__(self, graph: Path, manifest: Manifest, weights: Path | None = None) -> None:
        options = cuda_options()
        with with_own_weights(options, weights):
            self._session = open_session(graph, options, PROVIDER, provider_settings(manifest.tf32), _INSTALL)
        require_placement(self._session)
        self._dtype = manifest.dtype
        self.device = f"{find_gpu().name} ({NAME})"

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        return run_bound(self._session, inputs, CUDA)

    def zeros(self, name: str, shape: tuple[int, ...]) -> DeviceArray:
        return find_gpu().zeros(shape, self._dtype)

    def hold(self, name: str, values: np.ndarray) -> DeviceArray:
        return find_gpu().upload(as_bits(values, self._dtype))

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        return bind_caches(self._session, caches, CUDA, self._dtype)


def run_bound(session: Any, inputs: Tensors, device: str) -> dict[str, np.ndarray]:
    """Each call has a binding of its own, so threads share no buffer."""
    binding = session.io_binding()
    names = [output.name for output in session.get_outputs()]
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name in names:
        binding.bind_output(name, device)
    run_binding(session, binding)
    return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))
