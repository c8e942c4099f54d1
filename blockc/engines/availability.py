"""Which targets can run on this machine."""

from typing import TYPE_CHECKING

from blockc.engines import GPU_TARGETS, PLAN_TARGETS
from blockc.engines.trt_library import library
from blockc.errors import MachineError, Problem

if TYPE_CHECKING:
    from blockc.engines.driver import Gpu


def require_gpu(target: str) -> "Gpu":
    """Raises `MachineError` with everything that the target lacks here."""
    problems: list[Problem] = []
    if target in PLAN_TARGETS:
        try:
            library(target)
        except MachineError as error:
            problems += error.problems
    try:
        gpu = _find_gpu()
    except MachineError as error:
        problems += error.problems
    if problems:
        raise MachineError(problems)
    if target not in PLAN_TARGETS:
        from blockc.engines.ort_cuda import require_provider

        require_provider()
    elif library(target).is_rtx and not hasattr(library(target).trt.ComputeCapability, gpu.architecture):
        cause = f"{library(target).name} does not support this GPU, {gpu.name} ({gpu.architecture})"
        raise MachineError(cause, "use --target tensorrt or --target cuda")
    return gpu


def best_target(require_device: bool) -> str:
    problems: list[Problem] = []
    try:
        _find_gpu()  # first, so that a machine without one imports no GPU runtime
        for target in GPU_TARGETS:
            try:
                require_gpu(target)
                return target
            except MachineError as error:
                problems += error.problems
        raise MachineError(problems)
    except MachineError:
        if require_device:
            raise
        return "cpu"


def _find_gpu() -> "Gpu":
    from blockc.engines.driver import find_gpu

    return find_gpu()
