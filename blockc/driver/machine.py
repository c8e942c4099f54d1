"""What this machine can do for a compile, settled before any long work."""

from dataclasses import dataclass, replace

from blockc.backends.availability import best_target, require_builder
from blockc.backends.runner import GPU_TARGETS, INDUCTOR, PLAN_TARGETS, TENSORRT_TARGETS
from blockc.backends.tensorrt.library import library
from blockc.devices import CPU, CUDA
from blockc.errors import InputError, MachineError


@dataclass(frozen=True)
class Capabilities:
    builds_plan: bool = False
    architecture: str | None = None
    """Set if the engine can run on a GPU here."""
    why_not_run: str | None = None


def default_target(device: str | None, require_device: bool, quantizes: bool) -> str:
    candidates = [target for target in GPU_TARGETS if not (quantizes and target == INDUCTOR)]
    return "cpu" if device == CPU else best_target(require_device or device == CUDA, candidates)


def survey(target: str, device: str, graph_only: bool, require_device: bool) -> Capabilities:
    if graph_only:
        if target not in PLAN_TARGETS:
            raise InputError(
                f"the target `{target}` has no plan for --graph-only to leave out",
                "name a TensorRT target or `inductor`, or remove it",
            )
        if require_device:
            raise InputError(
                "with --graph-only there is no engine to run on a device", "remove it or --require-device"
            )
        return Capabilities(why_not_run="its plan is not built")
    builds_plan = target in PLAN_TARGETS
    try:
        return Capabilities(builds_plan, require_builder(target, device))
    except MachineError as error:
        if require_device:
            raise
        if builds_plan and not (target in TENSORRT_TARGETS and _builds_without_gpu(target)):
            hint = "or compile with --graph-only here, and run `blockc build` on the serving machine"
            *others, last = error.problems
            raise MachineError([*others, replace(last, remedy=f"{last.remedy}; {hint}")]) from None
        return Capabilities(builds_plan, why_not_run=error.problems[0].cause)


def _builds_without_gpu(target: str) -> bool:
    try:
        return library(target).is_rtx
    except MachineError:
        return False
