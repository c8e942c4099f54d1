"""A bundle on disk: its files, and the proof that they are the ones that were checked."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from blockc.backends.runner import INDUCTOR
from blockc.bundle.manifest import FORMAT_VERSION, CheckResult, Manifest, Ownership
from blockc.bundle.summary import summarize
from blockc.errors import InputError, listing

MANIFEST, GRAPH, PLAN, PROBES = "manifest.json", "model.onnx", "model.plan", "probes.npz"
STEP_GRAPH, READING_GRAPH, WEIGHTS = "step.onnx", "reading.onnx", "model.onnx.data"
ENCODER_GRAPH, ENCODER_PLAN, PACKED_GRAPH = "encoder.onnx", "encoder.plan", "packed.onnx"
TOKENIZER, CHAT_TEMPLATE, SPEC = "tokenizer.json", "chat_template.jinja", "spec.yaml"

_REMEDY = "copy the whole bundle again, or delete it and recompile"


@dataclass(frozen=True, repr=False)
class Bundle:
    """A compiled model's folder. It can be passed wherever a path can."""

    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"

    @property
    def served_graphs(self) -> dict[str, str]:
        """What the engine runs, and the name of each one's plan. A decoder needs no whole graph."""
        if not (decoding := self.manifest.decoding):
            usual = PACKED_GRAPH if self.manifest.target == INDUCTOR else GRAPH
            return {READING_GRAPH if self.manifest.head_alone else usual: PLAN}
        return ({ENCODER_GRAPH: ENCODER_PLAN} if decoding.memories else {}) | {STEP_GRAPH: PLAN}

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
    return name.endswith((".plan", ".pt2"))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")


def open_bundle(folder: Path) -> Bundle:
    """Read the manifest, and verify every file against it."""
    try:
        manifest = _read_manifest(folder)
        wanted = [
            GRAPH,
            PROBES,
            *Bundle(folder, manifest).served_graphs,
            *([TOKENIZER] if manifest.text else []),
        ]
        if unlisted := [name for name in dict.fromkeys(wanted) if name not in manifest.files]:
            raise InputError(f"{folder / MANIFEST} is damaged: it does not list {listing(unlisted)}", _REMEDY)
        needed = [name for name in manifest.files if not is_built(name) or (folder / name).exists()]
        if missing := [name for name in needed if not (folder / name).is_file()]:
            raise InputError(f"the bundle {folder} lacks {listing(missing)}", _REMEDY)
        if changed := [name for name in needed if sha256(folder / name) != manifest.files[name]]:
            raise InputError(
                f"the bundle {folder} is damaged: {listing(changed)} changed since the check",
                f"delete {listing(changed)} and run `blockc build`"
                if all(map(is_built, changed))
                else _REMEDY,
            )
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}", "check its permissions") from None
    return Bundle(folder, manifest)


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        found = (
            f"it has no {MANIFEST}"
            if folder.is_dir()
            else "it is a file"
            if folder.exists()
            else "there is no such folder"
        )
        raise InputError(f"{folder} is not a bundle: {found}", "give the folder that `blockc compile` wrote")
    content = path.read_bytes()
    try:
        version = Ownership.model_validate_json(content).format_version
        if not 1 <= version <= FORMAT_VERSION:
            cause = (
                f"{folder} has bundle format {version}, and this blockc reads formats up to {FORMAT_VERSION}"
            )
            raise InputError(cause, "upgrade blockc")
        return Manifest.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        detail = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"{path} is damaged or is not blockc's ({detail})", _REMEDY) from None
