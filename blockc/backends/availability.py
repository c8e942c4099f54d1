"""Which targets can run on this machine."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from blockc.backends.runner import GPU_TARGETS, INDUCTOR, TENSORRT_TARGETS
from blockc.backends.tensorrt.library import library
from blockc.devices import CPU, CUDA
from blockc.errors import InputError, MachineError, Problem, suggest

if TYPE_CHECKING:
    from blockc.backends.cuda.driver import Gpu


def require_gpu(target: str) -> str:
    """Its architecture. Raises `MachineError` with everything that the target lacks here."""
    if target == INDUCTOR:
        from blockc.backends.inductor.machine import architecture

        return architecture(CUDA)
    problems: list[Problem] = []
    if target in TENSORRT_TARGETS:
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
    if target not in TENSORRT_TARGETS:
        from blockc.backends.onnxruntime.cuda_runner import require_provider

        require_provider()
    elif library(target).is_rtx and not hasattr(library(target).trt.ComputeCapability, gpu.architecture):
        cause = f"{library(target).name} does not support this GPU, {gpu.name} ({gpu.architecture})"
        raise MachineError(cause, "use --target tensorrt or --target cuda")
    return gpu.architecture


def require_builder(target: str, device: str) -> str | None:
    """All that building and running the engine takes. Returns the architecture of any GPU."""
    architecture = require_gpu(target) if device == CUDA else None
    if target == INDUCTOR:
        from blockc.backends.inductor import machine

        machine.architecture(device)
        machine.require_tools(device)
    return architecture


def require_dtype(target: str, architecture: str | None, dtype: str) -> None:
    if target == INDUCTOR and dtype == "bf16" and architecture and int(architecture.removeprefix("SM")) < 80:
        raise MachineError(
            f"Inductor compiles bf16 only for GPUs from SM80 on, and this one is {architecture}",
            "compile with --dtype fp16, or with --dtype fp32 if the model overflows that",
        )


def best_target(require_device: bool, candidates: Iterable[str] = GPU_TARGETS) -> str:
    problems: list[Problem] = []
    try:
        _find_gpu()  # first, so that a machine without one imports no GPU runtime
        for target in candidates:
            try:
                require_builder(target, CUDA)
                return target
            except MachineError as error:
                problems += error.problems
        raise MachineError(problems)
    except MachineError:
        if require_device:
            raise
        return "cpu"


def device_for(target: str, named: str | None, is_for_a_gpu: bool = False) -> str:
    """Only `inductor` has a choice. Unless one is named, it takes a GPU if there is one or one is meant."""
    if named not in (None, CPU, CUDA):
        remedy = (
            "CUDA_VISIBLE_DEVICES chooses the GPU"
            if str(named).startswith("cuda:")
            else suggest(str(named), (CPU, CUDA))
        )
        raise InputError(f"there is no device `{named}`", remedy)
    if target == INDUCTOR:
        from blockc.backends.inductor.machine import has_gpu

        return named or (CUDA if is_for_a_gpu or has_gpu() else CPU)
    own = CUDA if target in GPU_TARGETS else CPU
    if named not in (None, own):
        raise InputError(
            f"the target `{target}` runs on `{own}`, not `{named}`", "remove --device or --target"
        )
    return own


def _find_gpu() -> "Gpu":
    from blockc.backends.cuda.driver import find_gpu

    return find_gpu()
