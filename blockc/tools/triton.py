"""Writes a bundle as a model of Triton Inference Server."""

import filecmp
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from blockc.backends import backend_of
from blockc.bundle.folder import GRAPH, WEIGHTS, Bundle
from blockc.bundle.manifest import Manifest
from blockc.bundle.opening import open_bundle
from blockc.bundle.publish import writing
from blockc.bundle.signature import FORWARD, TensorSpec
from blockc.devices import CUDA
from blockc.driver.build import build_into
from blockc.errors import InputError
from blockc.progress import silent


class _Word(str):
    """A value of an enum, which has no quotes."""


def export_triton(
    bundle: str | os.PathLike[str], repository: str | os.PathLike[str], *, name: str | None = None
) -> Path:
    """Add the bundle to a model repository, which is made if need be. Returns the model's folder.

    Raises:
        InputError: The bundle is damaged or its target has no backend in Triton, or the folder holds
            something else.
        MachineError: The target needs a plan, and this machine cannot build or run one.
    """
    source = open_bundle(Path(bundle))
    source.passed_check()
    name = _model_name(source.manifest.name if name is None else name)
    config = "".join(_text(_config(source.manifest, name)))
    destination = Path(repository, name)
    if backend_of(source.manifest.target).builds_plans and os.path.lexists(destination):
        cause = f"{destination} exists, and no two builds of a plan are alike, so it may hold another model"
        raise InputError(cause, "delete it, or give a --name")
    with writing(f"the model {destination}"):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".blockc-", dir=destination.parent) as work:
            folder = Path(work, "model")
            files = _files(source, Path(work, "built"))
            for theirs, own in files.items():
                (folder / theirs).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(own, folder / theirs)
            (folder / "config.pbtxt").write_text(config, encoding="utf-8")
            names = ["config.pbtxt", *files]
            if not os.path.lexists(destination):
                folder.rename(destination)
            elif filecmp.cmpfiles(folder, destination, names, shallow=False)[0] != names:
                raise InputError(
                    f"{destination} holds another model, or was edited", "delete it, or give a --name"
                )
    return destination


def _model_name(name: str) -> str:
    """The name goes into URLs and names a folder."""
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII)):
        raise InputError(
            f"`{name}` cannot be a model's name", "give a --name of letters, digits, `_`, `.` and `-`"
        )
    return name


def _files(bundle: Bundle, scratch: Path) -> dict[str, Path]:
    """The files by their places in the model's folder."""
    manifest = bundle.manifest
    if not backend_of(manifest.target).builds_plans:
        return {
            f"1/{GRAPH}/{name}": bundle.path / name for name in (GRAPH, WEIGHTS) if name in manifest.files
        }
    # Triton sends padded batches, so it needs a plan of the masked graph. The probes must pass on that too.
    scratch.mkdir()
    build_into(scratch, Bundle(bundle.path, manifest.as_exported()), silent)
    plan = manifest.exports[FORWARD].plan
    return {f"1/{plan}": scratch / plan}


def _config(manifest: Manifest, name: str) -> dict[str, Any]:
    signature = manifest.signature
    return {
        "name": name,
        **backend_of(manifest.target).triton_config(manifest),
        "max_batch_size": signature.max_batch,
        "input": [_tensor(*each) for each in signature.inputs.items()],
        "output": [_tensor(*each) for each in signature.outputs.items()],
        "dynamic_batching": {},
        "instance_group": {"count": 1, "kind": _Word("KIND_GPU" if manifest.device == CUDA else "KIND_CPU")},
    }


def _tensor(name: str, spec: TensorSpec) -> dict[str, Any]:
    """The dims leave out the batch. Triton has no scalars, so a row's number is sent as [1] and reshaped."""
    dims = {"dims": spec.dims[1:]} if spec.dims[1:] else {"dims": [1], "reshape": {}}
    return {"name": name, "data_type": _Word("TYPE_INT64" if spec.dtype == "int64" else "TYPE_FP32"), **dims}


def _text(message: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    """In protobuf's text format."""
    for key, value in message.items():
        for item in [value] if key == "dims" or not isinstance(value, list) else value:
            if isinstance(item, Mapping):
                yield from [f"{indent}{key} {{\n", *_text(item, f"{indent}  "), f"{indent}}}\n"]
            else:
                yield f"{indent}{key}: {item if isinstance(item, _Word) else json.dumps(item)}\n"
