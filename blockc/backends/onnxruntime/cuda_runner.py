"""ONNX Runtime's CUDA provider."""

import ctypes
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from blockc.backends.cuda.driver import find_gpu
from blockc.backends.cuda.runner import Bindings, Enqueue, GpuRunner, Worker
from blockc.backends.cuda.sampler import GpuSampler
from blockc.backends.onnxruntime.library import (
    NAME,
    new_options,
    onnxruntime,
    open_session,
    run_binding,
    with_own_weights,
)
from blockc.backends.onnxruntime.settings import provider_settings, session_settings
from blockc.bundle.folder import WEIGHTS, Bundle
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import Entry
from blockc.devices import CUDA
from blockc.errors import MachineError, listing
from blockc.onnx.conventions import INDEX_NODES

PROVIDER = "CUDAExecutionProvider"
_INSTALL = "run `pip install 'onnxruntime-gpu[cuda,cudnn]'`, with no `onnxruntime` installed beside it"
_CUDNN = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9"
# Before this version, `Gemm` frees its vector of ones when a larger call comes, while a graph still reads it.
_FIRST_TO_REPLAY = 1, 32


def _version() -> tuple[int, ...]:
    return tuple(map(int, onnxruntime.__version__.split(".")[:2]))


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


def cuda_options(manifest: Manifest) -> Any:
    options = new_options(threads=1)  # the CPU computes only indices
    # What runs is then what was checked: no pass moves a cast or renames a node.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for key, value in session_settings(manifest).items():
        options.add_session_config_entry(key, value)
    return options


def require_placement(session: Any) -> None:
    """ONNX Runtime moves a node to the CPU if it lacks a kernel. Only index arithmetic may go there."""
    allowed = set(session.get_modelmeta().custom_metadata_map[INDEX_NODES].splitlines())
    parts = session.get_provider_graph_assignment_info()
    elsewhere = [node for part in parts if part.ep_name != PROVIDER for node in part.get_nodes()]
    if stray := [node.name for node in elsewhere if node.name not in allowed]:
        raise MachineError(
            f"{NAME} would compute {listing(stray, 5)} on the CPU", "use version 1.30 or later"
        )


class CudaRunner(GpuRunner):
    """Calls take turns on one stream, since a graph uses memory that the session lends to other calls too."""

    def __init__(self, bundle: Bundle, entry: Entry) -> None:
        super().__init__(bundle, entry)
        self.device = f"{find_gpu().name} ({NAME})"
        self._turn = threading.Lock()
        with find_gpu().current():
            self._worker = CudaWorker(bundle, self.entry, self.sampler)

    @contextmanager
    def worker(self) -> Iterator[Worker]:
        with self._turn:
            yield self._worker


class CudaWorker(Worker):
    owns_its_host_copies = False

    def __init__(self, bundle: Bundle, entry: Entry, sampler: GpuSampler | None) -> None:
        self.session: Any = None  # first, because attributes are released in order, and it uses the stream
        super().__init__(entry, sampler)
        manifest = bundle.manifest
        options = cuda_options(manifest)
        settings = provider_settings(manifest) | {"user_compute_stream": str(self.stream.handle)}
        with with_own_weights(options, bundle.path / WEIGHTS):
            self.session = open_session(bundle.path / entry.graph, options, PROVIDER, settings, _INSTALL)
        require_placement(self.session)
        parts = self.session.get_provider_graph_assignment_info()
        waits_for_the_device = any(x.op_type == "NonZero" for part in parts for x in part.get_nodes())
        places = zip(self.session.get_inputs(), self.session.get_input_memory_infos(), strict=True)
        self._host_inputs = {x.name for x, place in places if place.name == "Cpu"}
        """ONNX Runtime would copy these from the device as they are bound, and so before their upload."""
        self._can_replay = not (waits_for_the_device or self._host_inputs)
        if manifest.decoding and self._host_inputs:
            logging.getLogger("blockc").warning(
                "%s gets no CUDA graphs until it is compiled again", bundle.path
            )
        if manifest.decoding and _version() < _FIRST_TO_REPLAY:
            self._can_replay = False
            logging.getLogger("blockc").warning("%s cannot replay CUDA graphs; 1.32 decodes faster", NAME)
        tensors = entry.inputs | entry.outputs
        self._types = {name: np.dtype(spec.dtype) for name, spec in tensors.items()}
        self._cache_type = manifest.dtype.onnx_type
        self._no_wait = onnxruntime.RunOptions()
        self._no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def can_capture(self, bindings: Bindings) -> bool:
        return bindings.is_step and self._can_replay

    def prepare(self, bindings: Bindings, for_a_graph: bool) -> Enqueue:
        binding = self.session.io_binding()
        for bind, addresses in (
            (binding.bind_input, bindings.inputs),
            (binding.bind_output, bindings.outputs),
        ):
            for name, address in addresses.items():
                if name in self._host_inputs:
                    binding.bind_cpu_input(name, bindings.on_host[name])
                else:
                    dtype = self._types.get(name, self._cache_type)
                    bind(name, CUDA, 0, dtype, bindings.shapes[name], address)
        return partial(run_binding, self.session, binding, self._no_wait)
