"""The spec and the checkpoint that a bundle was compiled from."""

import os
from dataclasses import replace
from pathlib import Path

from blockc.bundle.folder import SPEC, Bundle, require_spec
from blockc.bundle.manifest import Provenance
from blockc.driver.describe import provenance
from blockc.errors import InputError, Problem, listing
from blockc.frontend.weights import Weights, load_weights
from blockc.frontend.weights.layout import recorded_layout
from blockc.spec import SpecFile, read_spec
from blockc.spec.file import assignments


def pinned_spec(bundle: Bundle, weights: str | os.PathLike[str] | None = None) -> SpecFile:
    """The bundle's spec, with its sources pinned as at compile time. `weights` locates a moved checkpoint."""
    manifest = bundle.manifest
    origin = manifest.weights
    require_spec(bundle)
    pins: dict[str, object] = {"name": manifest.name}
    if weights is not None and origin.source is None:
        raise InputError(f"{bundle.path} has random weights, and no checkpoint", "remove --weights")
    if origin.source is not None:
        where = _where(origin) if weights is None else {"source": os.fspath(weights)}
        pins["weights"] = {**where, "key": origin.key}
    if origin.source is not None and origin.lora:
        pins["lora"] = {
            "mode": "switchable" if manifest.signature.adapters else "merged",
            "adapters": {name: _where(each) for name, each in origin.lora.items()},
        }
    file = read_spec(bundle.path / SPEC, [*manifest.settings, *assignments(pins)])
    return replace(file, source_folder=Path())


def pinned_weights(bundle: Bundle, file: SpecFile) -> Weights:
    """Raises `InputError` unless the weights are, byte for byte, those that were compiled."""
    origin = bundle.manifest.weights
    try:
        weights = load_weights(file, layout=recorded_layout(origin.layout) if origin.layout else None)
    except InputError as error:
        remedy = "the reference is recomputed from that checkpoint; if it has moved, give --weights"
        raise InputError([Problem(each.cause, remedy) for each in error.problems]) from None
    found = provenance(file, weights)
    if _contents(found) != _contents(origin):
        raise InputError(
            f"the weights are not those that {bundle.path} was compiled from: "
            f"it has {_describe(origin)}, and these are {_describe(found)}",
            "give the original checkpoint with --weights, or compile again",
        )
    return weights


def _where(origin: Provenance) -> dict[str, str | None]:
    return {"source": origin.source, "revision": origin.revision}


def _contents(origin: Provenance) -> object:
    return origin.seed, sorted(origin.sha256.values()), [_contents(each) for each in origin.lora.values()]


def _describe(origin: Provenance) -> str:
    sources = [origin, *origin.lora.values()]
    files = [f"{name} ({digest[:12]})" for each in sources for name, digest in each.sha256.items()]
    return listing(files, 4) if origin.source else f"random, from seed {origin.seed}"
