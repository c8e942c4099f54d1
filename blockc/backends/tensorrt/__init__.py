"""TensorRT and TensorRT-RTX, which share one graph, one builder and one runner."""

from typing import TYPE_CHECKING, Any, ClassVar

from blockc.backends.base import Backend, no_triton_backend
from blockc.backends.buckets import COARSE, Buckets, axis_limits
from blockc.backends.plans import SYSTEM, rebuild, require_match, require_plan
from blockc.backends.runner import EntryRunner
from blockc.backends.tensorrt.builder import build_plan
from blockc.backends.tensorrt.library import RTX, library
from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import Manifest, PlanInfo
from blockc.bundle.signature import Entry
from blockc.devices import CUDA
from blockc.dtypes import DType
from blockc.errors import MachineError, Problem
from blockc.progress import Progress
from blockc.quantization.formats import Format

if TYPE_CHECKING:
    from blockc.onnx.config import LoweringConfig


class TensorRT(Backend):
    name = "tensorrt"
    devices = (CUDA,)
    dtypes = (DType.FP16, DType.BF16, DType.FP32)
    formats: ClassVar = {"int8": Format(8, None), "int4": Format(4, 64, smallest_block=64)}
    builds_plans = True

    def lowering(self, dtype: DType) -> "LoweringConfig":
        from blockc.backends.tensorrt.lowering import config

        return config(dtype, is_rtx=self.name == RTX)

    def require_device(self, device: str) -> str:
        problems: list[Problem] = []
        try:
            library(self.name)
        except MachineError as error:
            problems += error.problems
        try:
            from blockc.backends.cuda.driver import find_gpu

            gpu = find_gpu()
        except MachineError as error:
            problems += error.problems
        if problems:
            raise MachineError(problems)
        lib = library(self.name)
        if lib.is_rtx and not hasattr(lib.trt.ComputeCapability, gpu.architecture):
            cause = f"{lib.name} does not support this GPU, {gpu.name} ({gpu.architecture})"
            raise MachineError(cause, "use --target tensorrt or --target cuda")
        return gpu.architecture

    def buckets(self, device: str) -> Buckets:
        return COARSE

    def build(self, bundle: Bundle, architecture: str | None, progress: Progress) -> PlanInfo:
        manifest = bundle.manifest
        for entry in manifest.entries.values():
            files = bundle.path / entry.graph, bundle.path / entry.plan
            limits = axis_limits(manifest, entry)
            plan = build_plan(self.name, *files, limits, manifest.tf32, architecture, progress)
        return plan

    def load(self, bundle: Bundle, entry: Entry, threads: int | None, spin: bool) -> EntryRunner:
        require_plan(bundle)
        lib = library(self.name)
        require_match(bundle, PlanInfo(lib.name, SYSTEM, ()))  # first, since it says more than a missing GPU
        require_match(bundle, PlanInfo(lib.name, SYSTEM, (self.require_device(CUDA),)))
        from blockc.backends.tensorrt.runner import TensorRTRunner

        return TensorRTRunner(lib, bundle.path / entry.plan, entry, bundle.manifest.dtype, rebuild(bundle))

    def triton_config(self, manifest: Manifest) -> dict[str, Any]:
        if manifest.decoding:
            raise no_triton_backend("a decoder's plan, which needs a cache")
        return {"backend": "tensorrt"}


class TensorRTRtx(TensorRT):
    name = RTX
    triton_config = Backend.triton_config

    def builds_without_device(self) -> bool:
        try:
            return library(self.name).is_rtx
        except MachineError:
            return False
