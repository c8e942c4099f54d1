"""Finishes a bundle on the machine that will serve it, with neither torch nor the checkpoint."""

import os
import shutil
from pathlib import Path

from blockc.engines import DEVICE_PASSES, GPU_TARGETS, PLAN_TARGETS
from blockc.engines.availability import require_gpu
from blockc.engines.trt_builder import build_plan
from blockc.progress import Progress, silent
from blockc.runtime.bundle import PLANS, Bundle, open_bundle, sha256, write_manifest
from blockc.runtime.engine import Engine
from blockc.runtime.loading import probing
from blockc.runtime.manifest import Manifest
from blockc.runtime.publish import staged
from blockc.runtime.replay import replay
from blockc.runtime.start import start_runner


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
    architecture = require_gpu(manifest.target).architecture if manifest.target in GPU_TARGETS else None
    destination = source.path if output is None else Path(output)
    with staged(destination) as folder:
        for name in manifest.files.keys() - set(PLANS):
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
    batch, sequence = manifest.signature.max_batch, manifest.signature.max_sequence
    limits = {"batch": batch, "sequence": sequence}
    if decoding := manifest.decoding:
        limits |= {"sequence": min(sequence, decoding.most_tokens), "reads": max(batch, decoding.most_tokens)}
    limits["memory"], files = manifest.signature.limit("memory"), dict(manifest.files)
    for graph, name in Bundle(folder, manifest).served_graphs.items():
        plan = build_plan(
            manifest.target, folder / graph, folder / name, limits, manifest.tf32, architecture, progress
        )
        files[name] = sha256(folder / name)
    return manifest.model_copy(update={"plan": plan, "files": files})
