"""AOTInductor, on CUDA or the CPU. Its runner is the only part of a service that imports PyTorch."""

from typing import TYPE_CHECKING, ClassVar

from blockc.backends.base import Backend
from blockc.backends.buckets import COARSE, FEW, FINE, Buckets
from blockc.backends.plans import capability, require_match, require_plan
from blockc.backends.runner import EntryRunner
from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import Manifest, PlanInfo
from blockc.bundle.signature import Entry
from blockc.devices import CPU, CUDA
from blockc.dtypes import DType
from blockc.errors import MachineError
from blockc.progress import Progress
from blockc.quantization.formats import Format

if TYPE_CHECKING:
    from blockc.onnx.config import LoweringConfig


class Inductor(Backend):
    name = "inductor"
    devices = (CUDA, CPU)
    dtypes = (DType.FP16, DType.BF16, DType.FP32)
    formats: ClassVar = {"int8": Format(8, 128), "int4": Format(4, 32)}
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
        if dtype is DType.BF16 and architecture and capability(architecture) < 80:
            raise MachineError(
                f"Inductor compiles bf16 only for GPUs from SM80 on, and this one is {architecture}",
                "compile with --dtype fp16, or with --dtype fp32 if the model overflows that",
            )

    def buckets(self, manifest: Manifest) -> Buckets:
        if manifest.device != CUDA:
            return FINE
        kernels = {x.kernel for x in manifest.fusions if x.pattern.endswith("attention")}
        is_flash = kernels == {"PackedAttention"} and manifest.dtype is not DType.FP32
        architectures = manifest.plan.architectures if manifest.plan else ()
        return FEW if is_flash and all(capability(x) >= 80 for x in architectures) else COARSE

    def build(self, bundle: Bundle, architecture: str | None, progress: Progress) -> PlanInfo:
        from blockc.backends.inductor.aot.plan import build_plans

        return build_plans(bundle, progress)

    def load(self, bundle: Bundle, entry: Entry, threads: int | None, spin: bool) -> EntryRunner:
        require_plan(bundle)
        from blockc.backends.inductor.machine import this_machine

        require_match(bundle, this_machine(bundle.manifest.device))
        from blockc.backends.inductor.runner import InductorRunner

        return InductorRunner(bundle, entry, threads)
