"""A bundle's folder, and the names of its files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from blockc.bundle.manifest import CheckResult, Manifest
from blockc.bundle.signature import DECODE, ENCODE, FORWARD
from blockc.bundle.summary import summarize
from blockc.errors import InputError

MANIFEST, SPEC, PROGRAM, PROBES = "manifest.json", "spec.yaml", "program.json", "probes.npz"
KERNELS = "kernels.json"
TOKENIZER, CHAT_TEMPLATE = "tokenizer.json", "chat_template.jinja"
GRAPH, WEIGHTS = "model.onnx", "model.onnx.data"
EXPORT_GRAPHS = {FORWARD: GRAPH, ENCODE: "encoder.onnx"}
ENTRY_GRAPHS = {FORWARD: "packed.onnx", ENCODE: "packed.onnx", DECODE: "step.onnx"}
PLANS = {FORWARD: "model.plan", ENCODE: "encoder.plan", DECODE: "model.plan"}


@dataclass(frozen=True, repr=False)
class Bundle:
    """A compiled model's folder. It can be passed wherever a path can."""

    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"

    def passed_check(self) -> CheckResult:
        if self.manifest.check is None:
            raise InputError(
                f"{self.path} is from a compile that did not finish its check", "compile it again"
            )
        return self.manifest.check

    def summary(self) -> str:
        return summarize(self.manifest, self.path)


def require_spec(bundle: Bundle) -> None:
    if SPEC not in bundle.manifest.files:
        raise InputError(f"{bundle.path} holds no {SPEC}", "compile it again, or validate it with --spec")


def is_built(name: str) -> bool:
    """Whether the file is part of a plan, which `build` can make again from the rest."""
    return name == KERNELS or name.endswith((".plan", ".pt2"))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
