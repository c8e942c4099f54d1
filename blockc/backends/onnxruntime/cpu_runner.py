"""ONNX Runtime's CPU provider."""

import platform
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from blockc.backends.cores import usable_cores
from blockc.backends.onnxruntime.binding import bind_caches
from blockc.backends.onnxruntime.library import NAME, new_options, open_session, run_failure, with_own_weights
from blockc.backends.runner import BoundCache, Step, Tensors

_REMEDY = "use version 1.30 or later, or compile with --no-fuse for an older one"


class Session:
    device = f"cpu ({platform.machine()}, {NAME})"
    groups_rows, samples = True, False

    def __init__(
        self,
        graph: Path,
        threads: int | None = None,
        edited: bytes | None = None,
        trace: Path | None = None,
        is_quantized: bool = False,
        spin: bool = True,
        prepack: bool = True,
        weights: Path | None = None,
    ) -> None:
        """`edited` stands in for the graph file's own content, and uses the weights beside it.

        With `trace`, every node is timed, into a file whose name starts so.
        With `weights`, the session keeps its own copy of that file's tensors.
        """
        options = new_options(threads)
        # Threads that spin while they outnumber the cores take the time of those that work.
        if not spin or (threads and threads > (usable_cores() or threads)):
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not prepack:
            options.add_session_config_entry("session.disable_prepacking", "1")
        if is_quantized:  # these would round activations where the graph does not, or in another way
            options.add_session_config_entry("session.disable_quant_qdq", "1")
            options.add_session_config_entry("mlas.disable_kleidiai", "1")
        if trace:
            options.enable_profiling, options.profile_file_prefix = True, str(trace)
        if edited:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(graph.parent)
            )
        with with_own_weights(options, weights):
            self._session = open_session(edited or graph, options, "CPUExecutionProvider", {}, _REMEDY)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        try:
            results = self._session.run(self._outputs, inputs)
        except Exception as error:  # its exception types share no other base
            raise run_failure(error) from error
        return dict(zip(self._outputs, results, strict=True))

    def end_trace(self) -> tuple[int, Path]:
        """When it began, in nanoseconds, and its file."""
        return self._session.get_profiling_start_time_ns(), Path(self._session.end_profiling())

    def zeros(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(shape, np.float32)

    def hold(self, name: str, values: np.ndarray) -> np.ndarray:
        return values

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        return bind_caches(self._session, caches, "cpu")
