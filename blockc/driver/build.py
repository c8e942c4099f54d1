"""Finishes a bundle on the machine that will serve it, with no checkpoint, and torch only for `inductor`."""

import os
import shutil
from itertools import filterfalse
from pathlib import Path

from blockc.backends import backend_of
from blockc.backends.runner import DEVICE_PASSES
from blockc.bundle.folder import Bundle, is_built, write_manifest
from blockc.bundle.manifest import Manifest, PlanOptions
from blockc.bundle.opening import open_bundle
from blockc.bundle.publish import staged
from blockc.driver.built_files import add_plan, add_sampler
from blockc.driver.plan_options import (
    Architectures,
    Shape,
    read_plan_options,
    require_among,
    require_dtype,
    require_format,
)
from blockc.errors import reporting_lack_of_memory
from blockc.progress import Progress, silent
from blockc.runtime.loading import replay_probes, start_engine


@reporting_lack_of_memory
def build(
    bundle: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    arch: Architectures = (),
    optimize_for: Shape = None,
    progress: Progress = silent,
) -> Bundle:
    """Build the bundle's plan if its target has one, and run all its probes on this machine's engine.

    If they pass, the result records the device, and replaces the bundle or else is written to `output`.
    `arch` and `optimize_for` are `compile`'s. Default: what the bundle was last built with.

    Raises:
        InputError: The folder is not a whole, unchanged bundle.
        MachineError: This machine lacks the target's library, driver or GPU.
        CheckError: The engine gives wrong numbers here.
    """
    source = open_bundle(Path(bundle))
    source = Bundle(source.path, _with_options(source.manifest, arch, optimize_for))
    destination = source.path if output is None else Path(output)
    with staged(destination) as folder:
        manifest = build_into(folder, source, progress)
    return Bundle(destination, manifest)


def _with_options(manifest: Manifest, arch: Architectures, optimize_for: Shape) -> Manifest:
    backend = backend_of(manifest.target)
    limits = manifest.signature.max_batch, manifest.signature.max_sequence
    given = read_plan_options(backend, arch, optimize_for, limits)
    gpu = backend.require_builder(manifest.device)
    require_among(given, gpu)
    earlier = manifest.plan_options
    # To build here is to ask for a plan that runs here, whatever was named before.
    inherited = tuple(dict.fromkeys([*earlier.architectures, str(gpu)])) if earlier.architectures else ()
    options = PlanOptions(
        architectures=given.architectures or inherited,
        optimize_for=given.optimize_for or earlier.optimize_for,
    )
    require_dtype(manifest.dtype, given)
    require_format(manifest.quantization.kind if manifest.quantization else None, given, gpu)
    return manifest.model_copy(update={"plan_options": options})


def build_into(folder: Path, source: Bundle, progress: Progress) -> Manifest:
    """Copy the bundle into an empty folder, with a new plan, and run all its probes there."""
    manifest = source.manifest
    check = source.passed_check()
    backend = backend_of(manifest.target)
    architecture = backend.require_builder(manifest.device)
    backend.require_dtype(manifest.dtype, architecture)
    for name in filterfalse(is_built, manifest.files):
        shutil.copyfile(source.path / name, folder / name)
    manifest = add_sampler(Bundle(folder, manifest))
    if backend.builds_plans:
        manifest = add_plan(Bundle(folder, manifest), architecture, progress)
    write_manifest(folder, manifest)
    progress("Running the probes", 0, 1)
    engine = start_engine(open_bundle(folder))
    for _ in range(DEVICE_PASSES if architecture else 1):
        outputs = replay_probes(engine, everything=True)
    manifest = manifest.model_copy(update={"check": check.confirmed_on(engine.device, outputs)})
    write_manifest(folder, manifest)
    return manifest
