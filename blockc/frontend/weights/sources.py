"""From `weights.source` to checkpoint files on this machine."""

import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from blockc.errors import InputError, listing
from blockc.frontend.hub.repository import CHECKPOINT_SUFFIXES, Folder, HubModel, Repository

STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Source:
    """Checkpoint files, as they were when they were found."""

    def __init__(
        self,
        repository: Folder | HubModel,
        names: tuple[str, ...] = STANDARD_NAMES,
        modules: Sequence[str] = (),
    ) -> None:
        self.repository = repository
        self.files = dict.fromkeys(_shards(_entry(repository, names), repository), "")
        """Each with its module's folder, or with "" for the model's own."""
        self.files |= {_module_file(repository, folder): folder for folder in modules}
        self._stamps = {path: _stamp(path) for path in self.files}

    def require_unchanged(self, *files: Path) -> None:
        """Tensors are read again at each stage, and a training run may save over its checkpoint meanwhile."""
        for path in files or self.files:
            if not path.exists() or _stamp(path) != self._stamps[path]:
                raise InputError(f"{path} changed during the compile", "compile a copy of it")


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _entry(repository: Folder | HubModel, names: tuple[str, ...]) -> Path:
    if isinstance(repository, Folder):
        return _entry_in(repository.path, names) if repository.path.is_dir() else repository.path
    if entry := next(filter(None, map(repository.file, names)), None):
        return entry
    raise repository.missing(holding=f"one of {listing(names)}")


def _module_file(repository: Repository, folder: str) -> Path:
    if PurePosixPath(folder).is_absolute() or ".." in PurePosixPath(folder).parts:
        raise InputError(f"the module `{folder}` lies outside the model's folder", "keep it inside")
    names = [f"{folder}/{name}" for name in STANDARD_NAMES if not name.endswith(".json")]
    if path := next(filter(None, map(repository.file, names)), None):
        return path
    raise InputError(f"{repository.name} holds neither {' nor '.join(names)}", "copy the whole folder")


def _entry_in(folder: Path, names: tuple[str, ...]) -> Path:
    for name in names:
        if (folder / name).exists():
            return folder / name
    found = sorted(folder.glob("*.index.json")) or sorted(
        path for path in folder.iterdir() if path.suffix in CHECKPOINT_SUFFIXES
    )
    if len(found) == 1:
        return found[0]
    held = f"several checkpoints: {listing(path.name for path in found)}" if found else "no checkpoint"
    raise InputError(f"{folder} holds {held}", "name the file itself")


def _shards(entry: Path, repository: Repository) -> tuple[Path, ...]:
    if entry.suffix != ".json":
        return (entry,)
    try:
        weight_map = json.loads(entry.read_bytes())["weight_map"]
        names = sorted({PurePosixPath(name) for name in weight_map.values()})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        remedy = "give the model's folder, or JSON with a `weight_map` from tensors to files"
        raise InputError(f"{entry} is not a shard index", remedy) from None
    if outside := [str(name) for name in names if name.is_absolute() or ".." in name.parts]:
        cause = f"{entry} points outside its folder: {listing(outside)}"
        raise InputError(cause, "keep the shards beside it")
    shards = {str(name): repository.file(str(name)) for name in names}
    if missing := [name for name, path in shards.items() if not path]:
        raise InputError(f"{entry} lists shards that are missing: {listing(missing)}", "fetch them again")
    return tuple(path for path in shards.values() if path)
