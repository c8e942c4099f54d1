"""Reads a bundle, with the proof that its files are the ones that were checked."""

from pathlib import Path

from pydantic import ValidationError

from blockc.bundle.folder import MANIFEST, PROBES, TOKENIZER, Bundle, is_built, sha256
from blockc.bundle.manifest import FORMAT_VERSION, Manifest, Ownership
from blockc.bundle.migration import migrated
from blockc.errors import InputError, listing

_REMEDY = "copy the whole bundle again, or delete it and recompile"


def open_bundle(folder: Path) -> Bundle:
    """Read the manifest, and verify every file against it."""
    try:
        manifest = _read_manifest(folder)
        wanted = [*manifest.graphs, PROBES, *([TOKENIZER] if manifest.text else [])]
        if unlisted := [name for name in wanted if name not in manifest.files]:
            raise InputError(f"{folder / MANIFEST} is damaged: it does not list {listing(unlisted)}", _REMEDY)
        needed = [name for name in manifest.files if not is_built(name) or (folder / name).exists()]
        if missing := [name for name in needed if not (folder / name).is_file()]:
            raise InputError(f"the bundle {folder} lacks {listing(missing)}", _REMEDY)
        if changed := [name for name in needed if sha256(folder / name) != manifest.files[name]]:
            remedy = f"delete {listing(changed)} and run `blockc build`"
            cause = f"the bundle {folder} is damaged: {listing(changed)} changed since the check"
            raise InputError(cause, remedy if all(map(is_built, changed)) else _REMEDY)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}", "check its permissions") from None
    return Bundle(folder, manifest)


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        found = "there is no such folder"
        if folder.exists():
            found = f"it has no {MANIFEST}" if folder.is_dir() else "it is a file"
        raise InputError(f"{folder} is not a bundle: {found}", "give the folder that `blockc compile` wrote")
    content = path.read_bytes()
    try:
        version = Ownership.model_validate_json(content).format_version
        if not 1 <= version <= FORMAT_VERSION:
            cause = (
                f"{folder} has bundle format {version}, and this blockc reads formats up to {FORMAT_VERSION}"
            )
            raise InputError(cause, "upgrade blockc")
        return Manifest.model_validate_json(content) if version == FORMAT_VERSION else migrated(content)
    except ValidationError as error:
        first = error.errors()[0]
        detail = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"{path} is damaged or is not blockc's ({detail})", _REMEDY) from None
