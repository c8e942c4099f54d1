"""What this machine can do for a compile, settled before any long work."""

from dataclasses import dataclass, replace

from blockc.backends import BACKENDS
from blockc.backends.base import Backend
from blockc.bundle.manifest import PlanOptions
from blockc.devices import CPU, CUDA
from blockc.driver.plan_options import require_among
from blockc.dtypes import DType
from blockc.errors import InputError, MachineError, listing, suggest


@dataclass(frozen=True)
class Capabilities:
    builds_plan: bool = False
    architecture: str | None = None
    """Set if the engine can run on a GPU here."""
    why_not_run: str | None = None


def device_for(backend: Backend, named: str | None, wants_gpu: bool = False) -> str:
    if named not in (None, CPU, CUDA):
        is_numbered = str(named).startswith("cuda:")
        remedy = "CUDA_VISIBLE_DEVICES chooses the GPU" if is_numbered else suggest(str(named), (CPU, CUDA))
        raise InputError(f"there is no device `{named}`", remedy)
    if named and named not in backend.devices:
        cause = f"the target `{backend.name}` runs on `{backend.devices[0]}`, not `{named}`"
        raise InputError(cause, "remove --device or --target")
    return named or backend.default_device(wants_gpu)


def default_dtype(backend: Backend, device: str, checkpoint_is_bf16: bool) -> DType:
    """A bf16 model may hold values that fp16 cannot."""
    half = DType.BF16 if checkpoint_is_bf16 else DType.FP16
    preferred = [DType.FP32] if device == CPU else [half, DType.FP32]
    return next(dtype for dtype in (*preferred, *backend.dtypes) if dtype in backend.dtypes)


def survey(
    backend: Backend, device: str, graph_only: bool, require_device: bool, options: PlanOptions
) -> Capabilities:
    if graph_only:
        if not backend.builds_plans:
            cause = f"the target `{backend.name}` has no plan for --graph-only to leave out"
            names = listing(name for name, each in BACKENDS.items() if each.builds_plans)
            raise InputError(cause, f"name one of the targets {names}, or remove it")
        if require_device:
            cause = "with --graph-only there is no engine to run on a device"
            raise InputError(cause, "remove it or --require-device")
        return Capabilities(why_not_run="its plan is not built")
    try:
        architecture = backend.require_builder(device)
        require_among(options, architecture)
        return Capabilities(backend.builds_plans, architecture)
    except MachineError as error:
        if require_device or backend.runs_the_ir:  # then the graphs say nothing of the engine
            raise
        if backend.builds_plans and not backend.builds_without_device():
            hint = "or compile with --graph-only here, and run `blockc build` on the serving machine"
            *others, last = error.problems
            raise MachineError([*others, replace(last, remedy=f"{last.remedy}; {hint}")]) from None
        return Capabilities(backend.builds_plans, why_not_run=error.problems[0].cause)
