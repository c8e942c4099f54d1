"""What this machine can do for a compile, settled before any long work."""

from dataclasses import dataclass, replace

from blockc.engines import GPU_TARGETS, PLAN_TARGETS
from blockc.engines.availability import require_gpu
from blockc.engines.trt_library import library
from blockc.errors import InputError, MachineError


@dataclass(frozen=True)
class Abilities:
    builds_plan: bool = False
    architecture: str | None = None
    """Set if the engine can run on a GPU here."""
    why_not_run: str | None = None


def survey(target: str, graph_only: bool, require_device: bool) -> Abilities:
    if graph_only:
        if target not in PLAN_TARGETS:
            raise InputError(
                f"the target `{target}` has no plan for --graph-only to leave out",
                "name a TensorRT target, or remove it",
            )
        if require_device:
            raise InputError(
                "with --graph-only there is no engine to run on a device", "remove it or --require-device"
            )
        return Abilities(why_not_run="its plan is not built")
    if target not in GPU_TARGETS:
        return Abilities()
    builds_plan = target in PLAN_TARGETS
    try:
        return Abilities(builds_plan, require_gpu(target).architecture)
    except MachineError as error:
        if require_device:
            raise
        if builds_plan and not _builds_without_gpu(target):
            hint = "or compile with --graph-only here, and run `blockc build` on the serving GPU"
            *others, last = error.problems
            raise MachineError([*others, replace(last, remedy=f"{last.remedy}; {hint}")]) from None
        return Abilities(builds_plan, why_not_run=error.problems[0].cause)


def _builds_without_gpu(target: str) -> bool:
    try:
        return library(target).is_rtx
    except MachineError:
        return False
