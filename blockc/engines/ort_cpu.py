"""ONNX Runtime's CPU provider."""

import os
import platform
from pathlib import Path

import numpy as np

from blockc.engines import Tensors
from blockc.errors import MachineError

# Its official builds report usage to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

try:
    import onnxruntime
except ImportError as error:
    raise MachineError(f"ONNX Runtime does not import: {error}", "run `pip install onnxruntime`") from error

_ERRORS_ONLY = 3


class Session:
    def __init__(self, graph: Path, threads: int | None, edited: bytes | None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = _ERRORS_ONLY
        # Memory plans are keyed by input shape, but the number of real tokens changes from call to call.
        options.enable_mem_pattern = False
        # Hands out work in shrinking blocks, so that no thread waits long for a slower one.
        options.add_session_config_entry("session.dynamic_block_base", "4")
        if edited:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(graph.parent)
            )
        try:
            self._session = onnxruntime.InferenceSession(
                edited or str(graph), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its exception types share no other base
            raise MachineError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {graph}: {error}",
                "use version 1.30 or later, or compile with --no-fuse for an older one",
            ) from error
        self._outputs = [output.name for output in self._session.get_outputs()]
        self.device = f"cpu ({platform.machine()}, ONNX Runtime {onnxruntime.__version__})"

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))
