"""`blockc.inspect`: tells a spec, a bundle and a graph apart, and refuses the options that do not apply."""

import os
from functools import partial
from pathlib import Path

from blockc.backends import backend_of, best_backend, get_backend
from blockc.bundle.opening import open_bundle
from blockc.devices import CUDA
from blockc.driver.compile import compile
from blockc.driver.describe import Choices
from blockc.driver.machine import default_dtype, device_for
from blockc.driver.pinned import pinned_spec
from blockc.dtypes import DType
from blockc.errors import InputError
from blockc.frontend.weights import load_weights
from blockc.progress import Progress, silent
from blockc.spec import Settings, read_spec
from blockc.tools.inspection.base import Files, Inspection
from blockc.tools.inspection.graph_views import CheckedGraphInspection, GraphInspection
from blockc.tools.inspection.views import ModelInspection
from blockc.verify.external.interface import Names


def inspect(
    subject: str | os.PathLike[str],
    spec: str | os.PathLike[str] | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    set: Settings = (),
    map: Names = (),
    target: str | None = None,
    dtype: str | None = None,
    length: int | None = None,
    inputs: Files = (),
    progress: Progress = silent,
) -> Inspection:
    """Describe a spec, a bundle or an ONNX file. Only `html` runs anything, unless a graph has a `spec`.

    Args:
        spec: The YAML file that describes a graph. The graph is then run, as `validate` runs it.
        weights: A checkpoint in place of `weights.source`; for a bundle, where its own has moved to.
        set: Overrides of a spec's keys.
        map: With `spec`, the roles of the graph's unconventional inputs and outputs.
        target: What a spec is lowered for, or what a graph's findings go by.
        dtype: What a spec is lowered in.
        length: The tokens in the row that the costs are for. Default: `limits.sequence`.
        inputs: With `spec`, files of your own inputs to measure the graph on.
        progress: With `spec`, called with the stage's name, the steps done and the steps in all.
    """
    path = Path(subject)
    if spec is not None and (path.is_dir() or path.suffix.lower() in (".yaml", ".yml")):
        cause = f"--spec describes an ONNX graph, and {path} is a {'folder' if path.is_dir() else 'spec'}"
        raise InputError(cause, "remove --spec, or name the .onnx file")
    if spec is None and map:
        raise InputError("--map is for a graph that is compared with a spec", "give --spec, or remove --map")
    if spec is None and inputs:
        cause = "only a graph with a spec is run for its summary"
        raise InputError(cause, "give `spec` for a graph, or else pass the inputs to `html`")
    if path.is_dir():
        if set or target or dtype:
            raise InputError(
                "a bundle states its own target, dtype and settings", "remove them, or give its spec"
            )
        bundle = open_bundle(path)
        manifest = bundle.manifest
        choices = Choices(backend_of(manifest.target), manifest.device, manifest.dtype, fuse=manifest.fuse)
        return ModelInspection(pinned_spec(bundle, weights), bundle, choices, length)
    if spec is not None or path.suffix.lower() == ".onnx":
        if dtype:
            raise InputError("a graph states its own types", "remove --dtype")
        if length is not None:
            cause = "--length is for the costs, which count blockc's work and not this graph's"
            raise InputError(cause, "remove --length; for the costs, inspect the spec alone")
        if target is not None:
            get_backend(target)
        if spec is not None:
            return CheckedGraphInspection(path, target, read_spec(spec, set, weights), map, inputs, progress)
        if weights or set:
            cause = "--weights and --set change a spec, and this graph has none"
            raise InputError(cause, "give --spec, or remove them")
        return GraphInspection(path, target)
    file = read_spec(path, set, weights)
    backend = get_backend(target or best_backend(file.spec).backend.name, dtype)
    device = device_for(backend, None)
    # As `compile` would choose, which takes a look at the checkpoint only where the target has a choice.
    dtype = DType(dtype or default_dtype(backend, device, device == CUDA and load_weights(file).is_bf16))
    build = partial(compile, path, weights=weights, set=file.settings, target=backend.name, dtype=dtype)
    return ModelInspection(file, build, Choices(backend, device, dtype), length)
