"""ONNX Runtime itself."""

import os
import re
from pathlib import Path
from typing import Any

from blockc.errors import MachineError

# Its official builds report usage to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

try:
    import onnxruntime
except ImportError as error:
    raise MachineError(f"ONNX Runtime does not import: {error}", "run `pip install onnxruntime`") from error

__all__ = ["NAME", "new_options", "onnxruntime", "open_session", "run_binding"]

NAME = f"ONNX Runtime {onnxruntime.__version__}"
_ERRORS_ONLY = 3
_OUT_OF_MEMORY = re.compile("Failed to allocate|out of memory|bad.alloc|ALLOC_FAILED")


def new_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    # Memory plans are keyed by input shape, but the number of real tokens changes from call to call.
    options.enable_mem_pattern = False
    return options


def open_session(
    graph: Path | bytes, options: Any, provider: str, settings: dict[str, str], remedy: str
) -> Any:
    try:
        session = onnxruntime.InferenceSession(graph, options, [provider], [settings], enable_fallback=False)
    except Exception as error:  # its exception types share no other base
        raise MachineError(f"{NAME} cannot load the graph with {provider}: {error}", remedy) from error
    # A provider that fails to start is dropped without an error, and the CPU takes over.
    if session.get_providers()[0] != provider:
        raise MachineError(f"{NAME} could not start {provider}", remedy)
    return session


def run_binding(session: Any, binding: Any) -> None:
    try:
        session.run_with_iobinding(binding)
    except Exception as error:  # its exception types share no other base
        remedy = "send smaller batches, or lower `limits`" if _OUT_OF_MEMORY.search(str(error)) else ""
        raise MachineError(f"{NAME} could not run the graph: {error}", remedy) from error
    binding.synchronize_outputs()
