"""Finishes a bundle on the machine that will serve it, with no checkpoint, and torch only for `inductor`."""

import os
import shutil
from itertools import filterfalse
from pathlib import Path

from blockc.backends.availability import require_builder, require_dtype
from blockc.backends.plans import PlanInfo
from blockc.backends.runner import DEVICE_PASSES, INDUCTOR, PLAN_TARGETS
from blockc.backends.tensorrt.builder import build_plan
from blockc.bundle.folder import Bundle, is_built, open_bundle, sha256, write_manifest
from blockc.bundle.manifest import Manifest
from blockc.bundle.publish import staged
from blockc.errors import reporting_lack_of_memory
from blockc.progress import Progress, silent
from blockc.runtime.engine import Engine
from blockc.runtime.loading import probing
from blockc.runtime.replay import replay
from blockc.runtime.start import start_runner


@reporting_lack_of_memory
def build(
    bundle: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    progress: Progress = silent,
) -> Bundle:
    """Build the bundle's plan if its target has one, and run all its probes on this machine's engine.

    If they pass, the result records the device, and replaces the bundle or else is written to `output`.

    Raises:
        InputError: The folder is not a whole, unchanged bundle.
        MachineError: This machine lacks the target's library, driver or GPU.
        CheckError: The engine gives wrong numbers here.
    """
    source = open_bundle(Path(bundle))
    manifest, check = source.manifest, source.passed_check()
    architecture = require_builder(manifest.target, manifest.device_kind)
    require_dtype(manifest.target, architecture, manifest.dtype)
    destination = source.path if output is None else Path(output)
    with staged(destination) as folder:
        for name in filterfalse(is_built, manifest.files):
            shutil.copyfile(source.path / name, folder / name)
        if manifest.target in PLAN_TARGETS:
            manifest = add_plan(folder, manifest, architecture, progress)
        write_manifest(folder, manifest)
        progress("Running the probes", 0, 1)
        candidate = open_bundle(folder)
        runner = start_runner(candidate)
        run = probing(Engine(candidate, runner), runner)
        for _ in range(DEVICE_PASSES if architecture else 1):
            outputs = replay(run, candidate, everything=True)
        manifest = manifest.model_copy(update={"check": check.confirmed_on(runner.device, outputs)})
        write_manifest(folder, manifest)
    return Bundle(destination, manifest)


def add_plan(folder: Path, manifest: Manifest, architecture: str | None, progress: Progress) -> Manifest:
    if manifest.target == INDUCTOR:
        from blockc.backends.inductor.aot import build_plans

        plan = build_plans(Bundle(folder, manifest), progress)
    else:
        plan = _tensorrt_plans(Bundle(folder, manifest), architecture, progress)
    files = {name: digest for name, digest in manifest.files.items() if not is_built(name)}
    files |= {path.name: sha256(path) for path in sorted(folder.iterdir()) if is_built(path.name)}
    return manifest.model_copy(update={"plan": plan, "files": files})


def _tensorrt_plans(bundle: Bundle, architecture: str | None, progress: Progress) -> PlanInfo:
    manifest, folder = bundle.manifest, bundle.path
    batch, sequence = manifest.signature.max_batch, manifest.signature.max_sequence
    limits = {"batch": batch, "sequence": sequence, "memory": manifest.signature.limit("memory")}
    if decoding := manifest.decoding:
        limits |= {"sequence": min(sequence, decoding.most_tokens), "reads": max(batch, decoding.most_tokens)}
    for graph, name in bundle.served_graphs.items():
        plan = build_plan(
            manifest.target, folder / graph, folder / name, limits, manifest.tf32, architecture, progress
        )
    return plan
