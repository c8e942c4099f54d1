"""AOTInductor, on CUDA or the CPU. Its runner is the only part of a service that imports PyTorch."""

from typing import TYPE_CHECKING

from blockc.backends.base import Backend
from blockc.backends.buckets import COARSE, FINE, Buckets
from blockc.backends.plans import require_match, require_plan
from blockc.backends.runner import EntryRunner
from blockc.bundle.folder import WEIGHTS, Bundle
from blockc.bundle.manifest import PlanInfo
from blockc.bundle.signature import Entry
from blockc.devices import CPU, CUDA
from blockc.dtypes import DType
from blockc.errors import MachineError
from blockc.progress import Progress

if TYPE_CHECKING:
    from blockc.onnx.config import LoweringConfig


class Inductor(Backend):
    name = "inductor"
    devices = (CUDA, CPU)
    dtypes = (DType.FP16, DType.BF16, DType.FP32)
    builds_plans = True

    def lowering(self, dtype: DType) -> "LoweringConfig":
        from blockc.backends.inductor.lowering import config

        return config(dtype)

    def default_device(self, wants_gpu: bool) -> str:
        from blockc.backends.inductor.machine import has_gpu

        return CUDA if wants_gpu or has_gpu() else CPU

    def require_device(self, device: str) -> str | None:
        from blockc.backends.inductor.machine import architecture

        found = architecture(device)
        return found if device == CUDA else None

    def require_builder(self, device: str) -> str | None:
        from blockc.backends.inductor.machine import require_tools

        architecture = self.require_device(device)
        require_tools(device)
        return architecture

    def require_dtype(self, dtype: DType, architecture: str | None) -> None:
        if dtype is DType.BF16 and architecture and int(architecture.removeprefix("SM")) < 80:
            raise MachineError(
                f"Inductor compiles bf16 only for GPUs from SM80 on, and this one is {architecture}",
                "compile with --dtype fp16, or with --dtype fp32 if the model overflows that",
            )

    def buckets(self, device: str) -> Buckets:
        return COARSE if device == CUDA else FINE

    def build(self, bundle: Bundle, architecture: str | None, progress: Progress) -> PlanInfo:
        from blockc.backends.inductor.aot.plan import build_plans

        return build_plans(bundle, progress)

    def load(self, bundle: Bundle, entry: Entry, threads: int | None, spin: bool) -> EntryRunner:
        require_plan(bundle)
        from blockc.backends.inductor.machine import this_machine

        manifest = bundle.manifest
        require_match(bundle, this_machine(manifest.device))
        from blockc.backends.inductor.runner import InductorRunner

        files = bundle.path / entry.plan, bundle.path / WEIGHTS
        return InductorRunner(*files, manifest.device, manifest.tf32, threads, self.buckets(manifest.device))
