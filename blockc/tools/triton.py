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

from blockc.bundle.folder import GRAPH, PLAN, WEIGHTS, Bundle, open_bundle
from blockc.bundle.manifest import Manifest
from blockc.bundle.publish import writing
from blockc.bundle.signature import TensorSpec
from blockc.devices import CUDA
from blockc.errors import InputError

# The backend's numbers for ONNX Runtime's levels of optimisation.
_BASIC_PASSES, _NO_PASSES = -1, 2


class _Word(str):
    """A value of an enum, which has no quotes."""


def export_triton(
    bundle: str | os.PathLike[str], repository: str | os.PathLike[str], *, name: str | None = None
) -> Path:
    """Add the bundle to a model repository, which is made if need be. Returns the model's folder.

    Raises:
        InputError: The bundle is damaged or its target has no backend in Triton, or the folder holds
            something else.
    """
    source = open_bundle(Path(bundle))
    source.passed_check()
    files, name = _files(source), _model_name(source.manifest.name if name is None else name)
    destination = Path(repository, name)
    with writing(f"the model {destination}"):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".blockc-", dir=destination.parent) as work:
            folder = Path(work, name)
            for own, theirs in files.items():
                (folder / theirs).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source.path / own, folder / theirs)
            (folder / "config.pbtxt").write_text(
                "".join(_text(_config(source.manifest, name))), encoding="utf-8"
            )
            names = ["config.pbtxt", *files.values()]
            if not os.path.lexists(destination):
                folder.rename(destination)
            elif filecmp.cmpfiles(folder, destination, names, shallow=False)[0] != names:
                raise InputError(
                    f"{destination} holds another model, or was edited", "delete it, or give a --name"
                )
    return destination


def _model_name(name: str) -> str:
    """It goes into URLs and is a folder's name."""
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII)):
        raise InputError(
            f"`{name}` cannot be a model's name", "give a --name of letters, digits, `_`, `.` and `-`"
        )
    return name


def _files(bundle: Bundle) -> dict[str, str]:
    """Each one's place in the model's folder."""
    manifest = bundle.manifest
    if manifest.target in ("cpu", "onnx", "cuda"):
        return {name: f"1/{GRAPH}/{name}" for name in (GRAPH, WEIGHTS) if name in manifest.files}
    if manifest.target != "tensorrt" or manifest.decoding:
        what = (
            "a decoder's plan, which needs a cache"
            if manifest.target == "tensorrt"
            else f"`{manifest.target}`"
        )
        raise InputError(
            f"Triton has no backend for {what}", "use `blockc serve`, or compile with --target cuda"
        )
    if not (bundle.path / PLAN).exists():
        raise InputError(
            f"{bundle.path} has no plan", "run `blockc build` with Triton's own version of TensorRT"
        )
    return {PLAN: f"1/{PLAN}"}


def _config(manifest: Manifest, name: str) -> dict[str, Any]:
    signature, on_gpu = manifest.signature, manifest.device_kind == CUDA
    config = {
        "name": name,
        "backend": "tensorrt" if manifest.plan else "onnxruntime",
        "max_batch_size": signature.max_batch,
        "input": [_tensor(*each) for each in signature.inputs.items()],
        "output": [_tensor(*each) for each in signature.outputs.items()],
        "dynamic_batching": {},
        "instance_group": {"count": 1, "kind": _Word("KIND_GPU" if on_gpu else "KIND_CPU")},
    }
    if manifest.plan:
        return config
    # These make the session the one that was checked.
    config["parameters"] = {"key": "enable_mem_pattern", "value": {"string_value": "0"}}
    if on_gpu:
        cuda = {"name": "cuda", "parameters": {"key": "use_tf32", "value": str(int(manifest.tf32))}}
        accelerators = {"gpu_execution_accelerator": cuda}
        config["optimization"] = {"graph": {"level": _NO_PASSES}, "execution_accelerators": accelerators}
    elif manifest.quantization:
        config["optimization"] = {"graph": {"level": _BASIC_PASSES}}
    return config


def _tensor(name: str, spec: TensorSpec) -> dict[str, Any]:
    """Without its batch axis. Triton has no scalars, so a row's number is sent as [1] and reshaped."""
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
