"""Builds a plan for each graph that a bundle serves."""

from dataclasses import replace

import onnx_ir as ir
import torch

from blockc.backends.buckets import COARSE, SMALLEST
from blockc.backends.inductor.aot.compiling import for_all_sizes, package
from blockc.backends.inductor.aot.exporting import dtype_of, export
from blockc.backends.inductor.aot.pieces import cut
from blockc.backends.inductor.aot.tracer import Tracer
from blockc.backends.inductor.grouped import has_grouped_kernel
from blockc.backends.inductor.machine import require_tools, this_machine
from blockc.backends.inductor.program import Call, Program, StoredWeight
from blockc.backends.plans import PlanInfo
from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import MEMORY, SEQUENCE
from blockc.devices import CUDA
from blockc.frontend.weights.tensors import torch_dtype
from blockc.progress import Progress, track


def build_plans(bundle: Bundle, progress: Progress) -> PlanInfo:
    """Writes them, and their packages, into the bundle's folder."""
    manifest = bundle.manifest
    machine, device = this_machine(manifest.device_kind), torch.device(manifest.device_kind)
    require_tools(manifest.device_kind)
    on_gpu = manifest.device_kind == CUDA
    flash = on_gpu and manifest.dtype != "fp32" and torch.cuda.get_device_capability(0) >= (8, 0)
    notes = ["no flash attention, which takes fp16 or bf16 and a GPU from SM80 on"] * (on_gpu and not flash)
    for graph, name in bundle.served_graphs.items():
        model = ir.load(bundle.path / graph)
        program = _program(model, _calls(model, bundle, machine, flash, progress), manifest, device)
        (bundle.path / name).write_text(program.model_dump_json(), encoding="utf-8")
        if on_gpu and program.waits_for_the_device:
            notes.append("no CUDA graphs: experts run one by one, unless in bf16 on SM90 or SM100")
    return replace(machine, notes=tuple(dict.fromkeys(notes)))


def size_limits(manifest: Manifest) -> dict[str, int]:
    """Of each axis, once it is rounded up to its bucket. They say where 32-bit indices are safe."""
    batch, limits = manifest.signature.max_batch, {}
    for axis in (SEQUENCE, MEMORY):
        limits[axis] = manifest.signature.limit(axis)
        limits[f"{axis}_tokens"] = COARSE.tokens(batch * limits[axis])
    return limits | {
        "batch": COARSE.rows(2 * batch + SMALLEST),
        "capacity": COARSE.length(limits[SEQUENCE]),
        "reads": max(batch, manifest.decoding.most_tokens if manifest.decoding else 0),
    }


def _calls(model: ir.Model, bundle: Bundle, machine: PlanInfo, flash: bool, progress: Progress) -> list[Call]:
    device, limits = torch.device(bundle.manifest.device_kind), size_limits(bundle.manifest)
    tracer, pieces, in_place = (
        Tracer(model, device, flash),
        cut(model.graph),
        _in_place(bundle.manifest),
    )
    distinct = list({piece.identity: piece for piece in pieces}.values())
    with for_all_sizes():
        packages = {
            piece.identity: package(export(piece, tracer, device, limits, in_place), machine, bundle.path)
            for piece in track(distinct, "Compiling the kernels", progress)
        }
    return [
        Call(
            package=packages[piece.identity],
            inputs=tuple(str(x.name) for x in piece.inputs),
            outputs=tuple(str(x.name) for x in piece.outputs if x.name not in in_place),
        )
        for piece in pieces
    ]


def _in_place(manifest: Manifest) -> dict[str, str]:
    return {str(cache.present): cache.past for cache in manifest.decoding.caches} if manifest.decoding else {}


def _program(model: ir.Model, calls: list[Call], manifest: Manifest, device: torch.device) -> Program:
    def type_name(value: ir.Value) -> str:
        return str(dtype_of(value)).removeprefix("torch.")

    graph, used = model.graph, {name for call in calls for name in call.inputs}
    spec, dtype = manifest.spec, torch_dtype(manifest.dtype)
    experts = {(spec["width"], layer["ffn"]["hidden"]) for layer in spec["layers"] if layer["ffn"]["experts"]}
    return Program(
        inputs={str(x.name): type_name(x) for x in graph.inputs if x.name in used},
        growing=tuple(_in_place(manifest).values()),
        states=tuple(str(each.present) for each in manifest.decoding.states) if manifest.decoding else (),
        weights={
            name: StoredWeight(dtype=type_name(x), shape=tensor.shape.numpy(), offset=tensor.offset or 0)
            for name, x in graph.initializers.items()
            if name in used and isinstance(tensor := x.const_value, ir.ExternalTensor)
        },
        calls=tuple(calls),
        outputs=tuple(str(x.name) for x in graph.outputs if x.name not in _in_place(manifest)),
        waits_for_the_device=not all(has_grouped_kernel(device, dtype, sizes) for sizes in experts),
    )
