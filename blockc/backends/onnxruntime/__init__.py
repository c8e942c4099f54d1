"""ONNX Runtime: its CPU provider with and without contrib operators, and its CUDA provider."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from blockc.backends.base import Backend
from blockc.backends.onnxruntime.settings import provider_settings
from blockc.backends.runner import EntryRunner, NodeTime
from blockc.bundle.folder import WEIGHTS, Bundle
from blockc.bundle.kernels import KernelList
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import Entry
from blockc.devices import CUDA
from blockc.dtypes import DType
from blockc.quantization.formats import Format

if TYPE_CHECKING:
    from blockc.onnx.config import LoweringConfig

_TRITON = {
    "backend": "onnxruntime",
    "parameters": {"key": "enable_mem_pattern", "value": {"string_value": "0"}},
}
# Triton's numbers for ONNX Runtime's levels of optimisation.
_BASIC_PASSES, _NO_PASSES = -1, 2


class _OnnxRuntime(Backend):
    def kernels(self, bundle: Bundle) -> list[KernelList]:
        from blockc.backends.onnxruntime.kernels import graph_kernels

        return graph_kernels(bundle)


class OnnxRuntimeCpu(_OnnxRuntime):
    name = "cpu"
    formats: ClassVar = {
        "int8": Format(8, None, "token"),
        "int4": Format(4, 32, "block", has_zero_points=True),
    }
    decoding_formats: ClassVar[Mapping[str, Format]] = {"int8": Format(8, 64, "block")}
    can_trace = True

    def lowering(self, dtype: DType) -> "LoweringConfig":
        from blockc.backends.onnxruntime.lowering import CPU_CONFIG

        return CPU_CONFIG

    def load(self, bundle: Bundle, entry: Entry, threads: int | None, spin: bool) -> EntryRunner:
        from blockc.backends.onnxruntime.cpu_runner import CpuRunner, cpu_options

        options = cpu_options(bundle.manifest, threads, spin)
        # Nothing can change a staged bundle's files, so its weights need no copy.
        weights = bundle.path / WEIGHTS if bundle.manifest.check else None
        return CpuRunner(bundle.path / entry.graph, options, weights)

    def trace(self, bundle: Bundle, entry: Entry, values: Sequence[str], exact: bool) -> EntryRunner:
        from blockc.backends.onnxruntime.tracing import traced

        return traced(bundle, entry, values, exact)

    def profile(
        self, bundle: Bundle, entry: Entry, threads: int, scratch: Path
    ) -> tuple[EntryRunner, Callable[[], list[NodeTime]]]:
        from blockc.backends.onnxruntime.cpu_runner import CpuRunner, cpu_options

        options = cpu_options(bundle.manifest, threads)
        options.enable_profiling, options.profile_file_prefix = True, str(scratch / entry.graph)
        runner = CpuRunner(bundle.path / entry.graph, options)
        return runner, runner.end_profiling

    def triton_config(self, manifest: Manifest) -> dict[str, Any]:
        return _TRITON | (
            {"optimization": {"graph": {"level": _BASIC_PASSES}}} if manifest.quantization else {}
        )


class StandardOnnx(OnnxRuntimeCpu):
    name = "onnx"
    formats: ClassVar = {"int8": Format(8, None), "int4": Format(4, 32)}
    decoding_formats: ClassVar[Mapping[str, Format]] = {}

    def lowering(self, dtype: DType) -> "LoweringConfig":
        from blockc.backends.onnxruntime.lowering import STANDARD_CONFIG

        return STANDARD_CONFIG


class OnnxRuntimeCuda(_OnnxRuntime):
    name = "cuda"
    devices = (CUDA,)
    dtypes = (DType.FP16, DType.BF16, DType.FP32)
    formats: ClassVar = {"int8": Format(8, 32), "int4": Format(4, 32)}
    """The only ones that its kernel for batches takes: blocks of 32, and no zero points."""

    def lowering(self, dtype: DType) -> "LoweringConfig":
        from blockc.backends.onnxruntime.lowering import cuda_config

        return cuda_config(dtype)

    def require_device(self, device: str) -> str:
        from blockc.backends.cuda.driver import find_gpu
        from blockc.backends.onnxruntime.cuda_runner import require_provider

        gpu = find_gpu()
        require_provider()
        return gpu.architecture

    def load(self, bundle: Bundle, entry: Entry, threads: int | None, spin: bool) -> EntryRunner:
        self.require_device(CUDA)
        from blockc.backends.onnxruntime.cuda_runner import CudaRunner

        return CudaRunner(bundle, entry)

    def triton_config(self, manifest: Manifest) -> dict[str, Any]:
        settings = [{"key": key, "value": value} for key, value in provider_settings(manifest).items()]
        accelerators = {"gpu_execution_accelerator": {"name": "cuda", "parameters": settings}}
        return _TRITON | {
            "optimization": {"graph": {"level": _NO_PASSES}, "execution_accelerators": accelerators}
        }
