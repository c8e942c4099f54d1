"""TensorRT and TensorRT-RTX, which share one graph, one builder and one runner."""

from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from blockc.backends.base import Backend, no_triton_backend
from blockc.backends.buckets import COARSE, Buckets
from blockc.backends.plans import SYSTEM, has_fp8, require_match, require_plan
from blockc.backends.runner import EntryRunner
from blockc.backends.tensorrt.build_log import read_log
from blockc.backends.tensorrt.builder import build_plan
from blockc.backends.tensorrt.library import RTX, library
from blockc.backends.tensorrt.profiles import profiles_for
from blockc.bundle.folder import Bundle
from blockc.bundle.kernels import write_kernels
from blockc.bundle.manifest import Manifest, PlanInfo
from blockc.bundle.signature import Entry
from blockc.devices import CUDA
from blockc.dtypes import FP8, DType
from blockc.errors import MachineError, Problem
from blockc.onnx.conventions import TRT_ATTENTION
from blockc.progress import Progress
from blockc.quantization.formats import Format

if TYPE_CHECKING:
    from blockc.onnx.config import LoweringConfig

# One TensorRT-RTX plan serves all of these. Turing has fewer kernels, so it is not among them by default.
_PORTABLE = ("SM80", "SM86", "SM89", "SM120", "SM121")
_ALLOCATES = "at these `limits` the plan allocates as it runs, so its calls may get no CUDA graphs"


class TensorRT(Backend):
    name = "tensorrt"
    devices = (CUDA,)
    dtypes = (DType.FP16, DType.BF16, DType.FP32)
    formats: ClassVar = {
        "int8": Format(8, None, "token", has_signed_inputs=True),
        "int4": Format(4, 64, smallest_block=64),
        FP8: Format(8, None, "token", has_signed_inputs=True, is_float=True),
    }
    decoding_formats: ClassVar = {"int8": Format(8, None)}
    builds_plans = True

    def lowering(self, dtype: DType) -> "LoweringConfig":
        from blockc.backends.tensorrt.lowering import config

        try:
            has_key_lengths = library(self.name).has_key_lengths
        except MachineError:  # another machine will build the plan
            has_key_lengths = True
        return config(dtype, self.name == RTX, has_key_lengths)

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

    def buckets(self, manifest: Manifest) -> Buckets:
        return COARSE

    def build(self, bundle: Bundle, architecture: str | None, progress: Progress) -> PlanInfo:
        manifest = bundle.manifest
        lib = library(self.name)
        if not lib.has_key_lengths and any(x.kernel == TRT_ATTENTION for x in manifest.fusions):
            raise MachineError(
                f"this decoder's attention needs TensorRT 11, and this machine has {lib.name}",
                "run `pip install --upgrade tensorrt`, or compile where that older version is installed",
            )
        architectures = self._plan_architectures(manifest, architecture)
        kernels = []
        notes: tuple[str, ...] = ()
        for name, entry in manifest.entries.items():
            files = bundle.path / entry.graph, bundle.path / entry.plan
            profiles = profiles_for(manifest, entry)
            build = partial(
                build_plan, lib, *files, profiles.values(), architectures, manifest.tf32, progress
            )
            try:
                log = build()
            except MachineError as error:
                # With very high limits, a plan that may not allocate asks for more than the whole workspace.
                if not (lib.is_rtx and "OutOfMemory" in str(error)):
                    raise
                log = build(may_allocate=True)
                notes = (_ALLOCATES,)
            kernels += read_log(log, name, list(profiles))
        write_kernels(bundle, kernels)
        return PlanInfo(lib.name, SYSTEM, architectures, notes=notes)

    def _plan_architectures(self, manifest: Manifest, current: str | None) -> tuple[str, ...]:
        return (str(current),)

    def load(self, bundle: Bundle, entry: Entry, threads: int | None, spin: bool) -> EntryRunner:
        require_plan(bundle)
        lib = library(self.name)
        require_match(bundle, PlanInfo(lib.name, SYSTEM, ()))  # first, since it says more than a missing GPU
        require_match(bundle, PlanInfo(lib.name, SYSTEM, (self.require_device(CUDA),)))
        from blockc.backends.tensorrt.runner import TensorRTRunner

        return TensorRTRunner(lib, bundle, entry)

    def triton_config(self, manifest: Manifest) -> dict[str, Any]:
        if manifest.decoding:
            raise no_triton_backend("a decoder's plan, which needs a cache")
        return {"backend": "tensorrt"}


class TensorRTRtx(TensorRT):
    name = RTX
    architectures = ("SM75", *_PORTABLE)
    triton_config = Backend.triton_config

    def _plan_architectures(self, manifest: Manifest, current: str | None) -> tuple[str, ...]:
        if named := manifest.plan_options.architectures:
            return named
        if current not in (None, *_PORTABLE):
            return (str(current),)
        needs_fp8 = manifest.quantization and manifest.quantization.kind == FP8
        return tuple(name for name in _PORTABLE if has_fp8(name) or not needs_fp8)

    def builds_without_device(self) -> bool:
        try:
            return library(self.name).is_rtx
        except MachineError:
            return False
