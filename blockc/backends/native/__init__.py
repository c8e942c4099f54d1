"""Kernels that are generated from the IR, through LLVM, for the CPU that loads the bundle.

lowering     at compile time: writes the IR, with each weight's place in the data file
scheduler    at load: turns an entry's IR into a list of kernels, through `fusion` and `operands`
kernels/     each emits its own code, in the vector language of `codegen/`
schedule     compiles that list; `workspace` plans its buffers
runner       binds a call's arrays, and `decoding` its caches
thread_pool  starts the threads, which share each kernel's jobs as `work_sharing` says
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from blockc.backends.base import QuantizedProduct, WorkingTypes
from blockc.backends.native import isa
from blockc.backends.onnxruntime import OnnxRuntimeCpu
from blockc.backends.runner import EntryRunner, NodeTime
from blockc.bundle.folder import EXPORT_GRAPHS, Bundle
from blockc.bundle.kernels import KernelList
from blockc.bundle.manifest import Fusion
from blockc.bundle.signature import DECODE, Entry
from blockc.dtypes import DType

if TYPE_CHECKING:
    from blockc.backends.native.runner import NativeRunner
    from blockc.frontend.weights import Parameters
    from blockc.ir.entries import Program
    from blockc.onnx.config import LoweringConfig
    from blockc.onnx.lowering import Lowered
    from blockc.spec import Spec


class Native(OnnxRuntimeCpu):
    """Its bundle is also one of `cpu`: the same graphs, formats and weights serve ONNX Runtime and Triton."""

    name = "native"
    dtypes = (DType.FP32, DType.BF16)
    graphs_run_on = OnnxRuntimeCpu.name
    pads_rows = False
    rounds_only_matrices = True
    formats: ClassVar = {
        "int8": replace(OnnxRuntimeCpu.formats["int8"], fits_input_zero=True),
        "int4": replace(OnnxRuntimeCpu.formats["int4"], has_bf16_scales=True),
    }
    decoding_formats: ClassVar = {
        "int8": replace(OnnxRuntimeCpu.decoding_formats["int8"], has_bf16_scales=True)
    }

    def lacks(self, spec: "Spec") -> str | None:
        for layer in (layer for stack in spec.stacks.values() for layer in stack.layers):
            attention = layer.attention
            if attention.disentangled:
                return "DeBERTa's disentangled attention"
            if layer.convolution:
                return "DeBERTa's convolution"
            if attention.global_tokens:
                return "Longformer's global tokens"
            if attention.sparse:
                return "BigBird's sparse attention"
            if attention.kind == "linear":
                return "linear attention"
        return None

    def require_device(self, device: str) -> None:
        isa.this_cpu()

    def lowering(self, dtype: DType) -> "LoweringConfig":
        from blockc.backends.native.lowering import with_plain_experts

        return with_plain_experts(super().lowering(dtype))

    def write_entries(
        self, folder: Path, program: "Program", lowered: Mapping[str, "Lowered"], parameters: "Parameters"
    ) -> list[Fusion]:
        from blockc.backends.native.lowering import write_entries

        return write_entries(folder, program, lowered, parameters)

    def load(self, bundle: Bundle, entry: Entry, threads: int | None, spin: bool) -> EntryRunner:
        if _is_export(entry):
            return super().load(bundle, entry, threads, spin)
        return self._runner(bundle, entry, threads=threads, spin=spin)

    def trace(self, bundle: Bundle, entry: Entry, values: Sequence[str], exact: bool) -> EntryRunner:
        if _is_export(entry):
            return super().trace(bundle, entry, values, exact)
        return self._runner(bundle, entry, exact, traced=values)

    def profile(
        self, bundle: Bundle, entry: Entry, threads: int, scratch: Path
    ) -> tuple[EntryRunner, Callable[[], list[NodeTime]]]:
        runner = self._runner(bundle, entry, threads=threads)
        times = runner.times = list[NodeTime]()
        return runner, times.copy

    def quantized_products(self, bundle: Bundle) -> Iterable[QuantizedProduct]:
        from blockc.backends.native.lone_products import quantized_products

        return quantized_products(bundle)

    def working_types(self, bundle: Bundle) -> WorkingTypes:
        from blockc.backends.native.weights import StoredTensor, matrices_of

        manifest = bundle.manifest
        types = (DType(x.exact_in) for x in matrices_of(bundle) if isinstance(x, StoredTensor))
        is_coarse = manifest.dtype is DType.BF16 or manifest.rounds_activations
        widest = max(types, key=lambda dtype: dtype.itemsize, default=DType.FP32)
        return WorkingTypes(widest, DType.BF16 if is_coarse else DType.FP32)

    def kernels(self, bundle: Bundle) -> list[KernelList]:
        return [
            self._runner(bundle, entry).schedule.listing(name)
            for name, entry in bundle.manifest.entries.items()
        ]

    def _runner(self, bundle: Bundle, entry: Entry, exact: bool = False, **options: Any) -> "NativeRunner":
        self.require_device(bundle.manifest.device)
        from blockc.backends.native.decoding import DecodeRunner
        from blockc.backends.native.operands import Precision
        from blockc.backends.native.runner import NativeRunner

        manifest = bundle.manifest
        precision = (
            Precision() if exact else Precision(manifest.dtype is DType.BF16, manifest.rounds_activations)
        )
        name = next(name for name, each in manifest.entries.items() if each.graph == entry.graph)
        return (DecodeRunner if name == DECODE else NativeRunner)(bundle, name, precision, **options)


def _is_export(entry: Entry) -> bool:
    return entry.graph in EXPORT_GRAPHS.values()
