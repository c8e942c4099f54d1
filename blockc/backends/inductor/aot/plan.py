"""Builds a plan for each entry of a bundle."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import onnx_ir as ir
import torch

from blockc.backends.buckets import axis_limits
from blockc.backends.inductor.aot.compiling import for_all_sizes, launched_kernels, package
from blockc.backends.inductor.aot.exporting import dtype_of, export
from blockc.backends.inductor.aot.pieces import cut
from blockc.backends.inductor.aot.tracer import Tracer
from blockc.backends.inductor.grouped import has_grouped_kernel
from blockc.backends.inductor.machine import require_tools, this_machine
from blockc.backends.inductor.plan_format import Call, Plan, StoredWeight
from blockc.bundle.folder import Bundle
from blockc.bundle.kernels import PREFILL, STEP, Kernel, KernelList, write_kernels
from blockc.bundle.manifest import Manifest, PlanInfo
from blockc.bundle.signature import DECODE
from blockc.devices import CUDA
from blockc.dtypes import DType
from blockc.frontend.weights.tensors import torch_dtype
from blockc.progress import Progress, track


def build_plans(bundle: Bundle, progress: Progress) -> PlanInfo:
    """Writes the plans and their packages into the bundle's folder."""
    manifest = bundle.manifest
    machine = this_machine(manifest.device)
    require_tools(manifest.device)
    on_gpu = manifest.device == CUDA
    flash = on_gpu and manifest.dtype is not DType.FP32 and torch.cuda.get_device_capability(0) >= (8, 0)
    notes = (
        ["no flash attention, which takes fp16 or bf16 and a GPU from SM80 on"]
        if on_gpu and not flash
        else []
    )
    device = torch.device(manifest.device)
    in_place = (
        {str(cache.present): cache.past for cache in manifest.decoding.caches} if manifest.decoding else {}
    )
    kernels = []
    for name, entry in manifest.entries.items():
        model = ir.load(bundle.path / entry.graph)
        pieces = cut(model)
        distinct = list({x.identity: x for x in pieces}.values())
        limits = axis_limits(manifest, entry)
        phases = _phases(name, manifest.device)
        packages = {}
        with for_all_sizes():
            for phase, piece in track(list(product(phases, distinct)), "Compiling the kernels", progress):
                tracer = Tracer(model, device, flash, is_step=phase == STEP)
                program = export(piece, tracer, device, limits, in_place, manifest.plan_options.optimize_for)
                packages[phase, piece.identity] = package(program, machine, bundle.path, tracer.is_step)
        calls = [
            Call(
                package=packages[phases[0], piece.identity],
                step_package=packages.get((STEP, piece.identity)),
                inputs=tuple(str(x.name) for x in piece.inputs),
                outputs=tuple(str(x.name) for x in piece.outputs if x.name not in in_place),
            )
            for piece in pieces
        ]
        plan = _plan(model.graph, calls, manifest, device, in_place)
        (bundle.path / entry.plan).write_text(plan.model_dump_json(), encoding="utf-8")
        launched = {key: launched_kernels(bundle.path / file) for key, file in packages.items()}
        for phase in phases:
            own = tuple(Kernel(name=x) for piece in pieces for x in launched[phase, piece.identity])
            kernels.append(KernelList(entry=name, phase=phase, kernels=own))
    write_kernels(bundle, kernels)
    if on_gpu and plan.waits_for_the_device:
        notes.append("no CUDA graphs: experts run one by one, unless in bf16 on SM90 or SM100")
    return replace(machine, notes=tuple(notes))


def _phases(entry: str, device: str) -> Sequence[str | None]:
    """On a GPU, a step needs other kernels than a prompt does."""
    return [PREFILL, STEP] if entry == DECODE and device == CUDA else [None]


def _plan(
    graph: ir.Graph, calls: list[Call], manifest: Manifest, device: torch.device, in_place: dict[str, str]
) -> Plan:
    def type_name(value: ir.Value) -> str:
        return str(dtype_of(value)).removeprefix("torch.")

    used = {name for call in calls for name in call.inputs}
    spec = manifest.spec
    experts = {(spec["width"], layer["ffn"]["hidden"]) for layer in spec["layers"] if layer["ffn"]["experts"]}
    return Plan(
        inputs={str(x.name): type_name(x) for x in graph.inputs if x.name in used},
        weights={
            name: StoredWeight(dtype=type_name(x), shape=tensor.shape.numpy(), offset=tensor.offset or 0)
            for name, x in graph.initializers.items()
            if name in used and isinstance(tensor := x.const_value, ir.ExternalTensor)
        },
        calls=tuple(calls),
        outputs=tuple(str(x.name) for x in graph.outputs if x.name not in in_place),
        waits_for_the_device=not all(
            has_grouped_kernel(device, torch_dtype(manifest.dtype), x) for x in experts
        ),
    )
