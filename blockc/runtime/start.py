"""Starts the runner that a bundle was compiled for, and no other."""

import shlex
from collections.abc import Callable
from functools import partial

from blockc.backends.availability import require_gpu
from blockc.backends.buckets import buckets_for
from blockc.backends.plans import SYSTEM, PlanInfo
from blockc.backends.runner import INDUCTOR, TENSORRT_TARGETS, GraphRunner
from blockc.backends.tensorrt.library import library
from blockc.bundle.folder import ENCODER_GRAPH, STEP_GRAPH, WEIGHTS, Bundle, is_built
from blockc.bundle.signature import MEMORY, SEQUENCE
from blockc.errors import MachineError
from blockc.runtime.memory import Paired
from blockc.runtime.packing import Packed


def start_runner(bundle: Bundle, threads: int | None = None, spin: bool = True) -> GraphRunner:
    return served_by(bundle, partial(_start, bundle, threads, spin))


def served_by(bundle: Bundle, start: Callable[[str], GraphRunner]) -> GraphRunner:
    """The graphs that an engine runs, as one runner. `start` is given each one's file name."""
    manifest = bundle.manifest

    def runner(graph: str) -> GraphRunner:
        if manifest.target != INDUCTOR or graph == STEP_GRAPH:
            return start(graph)
        axes = [MEMORY] * (MEMORY in manifest.signature.masks) + [SEQUENCE] * (graph != ENCODER_GRAPH)
        return Packed(start(graph), manifest.signature, axes, buckets_for(manifest.device_kind))

    runners = list(map(runner, bundle.served_graphs))
    return Paired(*runners) if len(runners) > 1 else runners[0]


def _start(bundle: Bundle, threads: int | None, spin: bool, graph: str) -> GraphRunner:
    manifest = bundle.manifest
    if manifest.target in TENSORRT_TARGETS:
        return _start_tensorrt(bundle, graph)
    if manifest.target == INDUCTOR:
        return _start_inductor(bundle, graph, threads)
    if manifest.target == "cuda":
        require_gpu(manifest.target)
        from blockc.backends.cuda import driver
        from blockc.backends.onnxruntime import cuda_runner

        return cuda_runner.Session(
            bundle.path / graph, manifest.tf32, driver.find_gpu(), bundle.path / WEIGHTS
        )
    if manifest.target not in ("cpu", "onnx"):
        raise MachineError(f"this version of blockc has no engine for `{manifest.target}`", "upgrade blockc")
    from blockc.backends.onnxruntime import cpu_runner

    return cpu_runner.Session(
        bundle.path / graph,
        threads,
        is_quantized=manifest.quantization is not None,
        spin=spin,
        weights=bundle.path / WEIGHTS,
    )


def _start_tensorrt(bundle: Bundle, graph: str) -> GraphRunner:
    target, plan, axis = bundle.manifest.target, _plan(bundle), MEMORY if graph == ENCODER_GRAPH else SEQUENCE
    _require_none(bundle, plan.mismatches(library(target).name, SYSTEM, None))
    _require_none(bundle, plan.mismatches(plan.library, plan.system, require_gpu(target)))
    from blockc.backends.tensorrt import runner

    path, mask_of = (
        bundle.path / bundle.served_graphs[graph],
        partial(bundle.manifest.signature.mask, axis=axis),
    )
    return runner.Session(target, path, _remedy(bundle), mask_of)


def _start_inductor(bundle: Bundle, graph: str, threads: int | None) -> GraphRunner:
    manifest, plan = bundle.manifest, _plan(bundle)
    from blockc.backends.inductor import machine, runner

    here = machine.this_machine(manifest.device_kind)
    _require_none(
        bundle, plan.mismatches(here.library, here.system, here.architectures[0], here.instructions)
    )
    path = bundle.path / bundle.served_graphs[graph]
    return runner.Session(path, bundle.path / WEIGHTS, manifest.device_kind, manifest.tf32, threads)


def _plan(bundle: Bundle) -> PlanInfo:
    manifest = bundle.manifest
    files = {*bundle.served_graphs.values(), *filter(is_built, manifest.files)}
    if manifest.plan is None or not all(
        name in manifest.files and (bundle.path / name).exists() for name in files
    ):
        raise MachineError(
            f"{bundle.path} needs a plan for {manifest.target}, and has only its graph", _remedy(bundle)
        )
    return manifest.plan


def _require_none(bundle: Bundle, mismatches: list[str]) -> None:
    if mismatches:
        cause = f"the plan in {bundle.path} does not suit this machine: {'; '.join(mismatches)}"
        raise MachineError(cause, _remedy(bundle))


def _remedy(bundle: Bundle) -> str:
    return f"on the serving machine, run `blockc build {shlex.quote(str(bundle.path))}`"
