"""Starts the runner that a bundle was compiled for, and no other."""

import shlex

from blockc.engines import GPU_TARGETS, PLAN_TARGETS, GraphRunner
from blockc.engines.availability import require_gpu
from blockc.engines.trt_library import SYSTEM, library
from blockc.errors import MachineError
from blockc.runtime.bundle import PLAN, Bundle


def start_runner(bundle: Bundle, threads: int | None = None) -> GraphRunner:
    manifest = bundle.manifest
    if manifest.target in PLAN_TARGETS:
        return _start_plan(bundle)
    if manifest.target in GPU_TARGETS:
        gpu = require_gpu(manifest.target)
        from blockc.engines import ort_cuda

        return ort_cuda.Session(bundle.served_graph, manifest.tf32, gpu)
    if manifest.target not in ("cpu", "onnx"):
        raise MachineError(f"this version of blockc has no engine for `{manifest.target}`", "upgrade blockc")
    from blockc.engines import ort_cpu

    return ort_cpu.Session(bundle.served_graph, threads)


def _start_plan(bundle: Bundle) -> GraphRunner:
    target, plan = bundle.manifest.target, bundle.manifest.plan
    remedy = f"on the serving GPU, run `blockc build {shlex.quote(str(bundle.path))}`"
    if plan is None or not (bundle.path / PLAN).exists():
        raise MachineError(f"{bundle.path} needs a {target} plan, and has only its graph", remedy)
    mismatches = plan.mismatches(library(target).name, SYSTEM, None) or plan.mismatches(
        plan.library, plan.system, require_gpu(target).architecture
    )
    if mismatches:
        raise MachineError(
            f"the plan in {bundle.path} does not suit this machine: {'; '.join(mismatches)}", remedy
        )
    from blockc.engines import trt_runner

    return trt_runner.Session(target, bundle.path / PLAN, remedy)
