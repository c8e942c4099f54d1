"""ONNX Runtime itself."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blockc.backends.cores import usable_cores
from blockc.backends.forks import never_free_in_a_child
from blockc.errors import LESS_MEMORY, MachineError, is_lack_of_memory

# Its official builds report usage to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

try:
    import onnxruntime
except ImportError as error:
    raise MachineError(f"ONNX Runtime does not import: {error}", "run `pip install onnxruntime`") from error

__all__ = ["onnxruntime"]

NAME = f"ONNX Runtime {onnxruntime.__version__}"
_ERRORS_ONLY = 3


def new_options(threads: int | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores() or 0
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
        remedy = "free some memory, or use a larger machine" if is_lack_of_memory(error) else remedy
        raise MachineError(f"{NAME} cannot load the graph with {provider}: {error}", remedy) from error
    never_free_in_a_child(session)
    # A provider that fails to start is dropped without an error, and the CPU takes over.
    if session.get_providers()[0] != provider:
        raise MachineError(f"{NAME} could not start {provider}", remedy)
    return session


@contextmanager
def with_own_weights(options: Any, weights: Path | None) -> Iterator[None]:
    """A session that is opened meanwhile copies them. Left to itself it maps the file, which may change."""
    if weights is None or not weights.exists() or not weights.stat().st_size:
        yield
        return
    with weights.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        options.add_external_initializers_from_files_in_memory([weights.name], [content], [len(content)])
        yield


def run_failure(error: Exception) -> MachineError:
    remedy = LESS_MEMORY if is_lack_of_memory(error) else ""
    return MachineError(f"{NAME} could not run the graph: {error}", remedy)


def run_binding(session: Any, binding: Any, options: Any = None) -> None:
    try:
        session.run_with_iobinding(binding, options)
    except Exception as error:  # its exception types share no other base
        raise run_failure(error) from error
