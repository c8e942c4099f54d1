"""Starts the runner that a bundle was compiled for, and no other."""

import shlex
from collections.abc import Callable
from functools import partial

from blockc.engines import GPU_TARGETS, PLAN_TARGETS, GraphRunner
from blockc.engines.availability import require_gpu
from blockc.engines.trt_library import SYSTEM, library
from blockc.errors import MachineError
from blockc.runtime.bundle import ENCODER_GRAPH, Bundle
from blockc.runtime.memory import Paired
from blockc.runtime.signature import MEMORY, SEQUENCE


def start_runner(bundle: Bundle, threads: int | None = None) -> GraphRunner:
    return served_by(bundle, partial(_start, bundle, threads))


def served_by(bundle: Bundle, start: Callable[[str], GraphRunner]) -> GraphRunner:
    """The graphs that an engine runs, as one runner. `start` is given each one's file name."""
    runners = [start(graph) for graph in bundle.served_graphs]
    return Paired(*runners) if len(runners) > 1 else runners[0]


def _start(bundle: Bundle, threads: int | None, graph: str) -> GraphRunner:
    manifest = bundle.manifest
    if manifest.target in PLAN_TARGETS:
        return _start_plan(bundle, graph)
    if manifest.target in GPU_TARGETS:
        gpu = require_gpu(manifest.target)
        from blockc.engines import ort_cuda

        return ort_cuda.Session(bundle.path / graph, manifest.tf32, gpu)
    if manifest.target not in ("cpu", "onnx"):
        raise MachineError(f"this version of blockc has no engine for `{manifest.target}`", "upgrade blockc")
    from blockc.engines import ort_cpu

    return ort_cpu.Session(bundle.path / graph, threads, is_quantized=manifest.quantization is not None)


def _start_plan(bundle: Bundle, graph: str) -> GraphRunner:
    target, plan = bundle.manifest.target, bundle.manifest.plan
    path, axis = bundle.path / bundle.served_graphs[graph], MEMORY if graph == ENCODER_GRAPH else SEQUENCE
    remedy = f"on the serving GPU, run `blockc build {shlex.quote(str(bundle.path))}`"
    if plan is None or not path.exists():
        raise MachineError(f"{bundle.path} needs a {target} plan, and has only its graph", remedy)
    mismatches = plan.mismatches(library(target).name, SYSTEM, None) or plan.mismatches(
        plan.library, plan.system, require_gpu(target).architecture
    )
    if mismatches:
        raise MachineError(
            f"the plan in {bundle.path} does not suit this machine: {'; '.join(mismatches)}", remedy
        )
    from blockc.engines import trt_runner

    return trt_runner.Session(target, path, remedy, partial(bundle.manifest.signature.mask, axis=axis))
