"""Adds to a staged bundle what is built for a device: its plan, and the kernels that choose tokens."""

from blockc.backends import backend_of
from blockc.backends.cuda.sampler_compiler import write_sampler
from blockc.bundle.folder import Bundle, is_built, sha256
from blockc.bundle.manifest import SAMPLER, Manifest
from blockc.progress import Progress


def add_sampler(bundle: Bundle) -> Manifest:
    """A decoder for a GPU gets the kernels that choose its tokens there."""
    manifest = bundle.manifest
    if not (manifest.lacks_sampler and write_sampler(bundle.path)):
        return manifest
    return manifest.model_copy(update={"files": manifest.files | {SAMPLER: sha256(bundle.path / SAMPLER)}})


def add_plan(bundle: Bundle, architecture: str | None, progress: Progress) -> Manifest:
    plan = backend_of(bundle.manifest.target).build(bundle, architecture, progress)
    files = {name: digest for name, digest in bundle.manifest.files.items() if not is_built(name)}
    files |= {path.name: sha256(path) for path in sorted(bundle.path.iterdir()) if is_built(path.name)}
    return bundle.manifest.model_copy(update={"plan": plan, "files": files})
