"""ONNX Runtime's CPU provider."""

import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blockc.backends.cores import usable_cores
from blockc.backends.onnxruntime.binding import bind_caches
from blockc.backends.onnxruntime.library import NAME, new_options, open_session, run_failure, with_own_weights
from blockc.backends.runner import BoundCache, EntryRunner, NodeTime, Step, Tensors
from blockc.bundle.manifest import Manifest

_REMEDY = "use version 1.30 or later, or compile with --no-fuse for an older one"


def cpu_options(manifest: Manifest, threads: int | None = None, spin: bool = True) -> Any:
    options = new_options(threads)
    # Threads that spin while they outnumber the cores take the time of those that work.
    if not spin or (threads and threads > (usable_cores() or threads)):
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if manifest.quantization:  # these would round activations where the graph does not, or in another way
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("mlas.disable_kleidiai", "1")
    return options


class CpuRunner(EntryRunner):
    device = f"cpu ({platform.machine()}, {NAME})"

    def __init__(self, graph: Path | bytes, options: Any, weights: Path | None = None) -> None:
        """With `weights`, the session keeps its own copy of that file's tensors."""
        with with_own_weights(options, weights):
            self._session = open_session(graph, options, "CPUExecutionProvider", {}, _REMEDY)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        try:
            results = self._session.run(self._outputs, inputs)
        except Exception as error:  # its exception types share no other base
            raise run_failure(error) from error
        return dict(zip(self._outputs, results, strict=True))

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        return bind_caches(self._session, caches)

    def end_profiling(self) -> list[NodeTime]:
        origin = self._session.get_profiling_start_time_ns()
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        return [NodeTime(x["name"], origin + 1000 * x["ts"], x["dur"]) for x in events if x["cat"] == "Node"]
