"""From `weights.source` to checkpoint files on this machine."""

import json
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from blockc.errors import InputError, MachineError, listing

_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Source:
    """Checkpoint files, as they were when they were found."""

    def __init__(
        self, name: str, revision: str | None, entry: Path, fetch: Callable[[str], Path | None]
    ) -> None:
        self.name, self.revision = name, revision
        """An absolute path, or a Hugging Face id with its commit."""
        self.files = _shards(entry, fetch)
        self._stamps = {path: _stamp(path) for path in self.files}
        self._fetch = fetch

    def require_unchanged(self, *files: Path) -> None:
        """Tensors are read again at each stage, and a training run may save over its checkpoint meanwhile."""
        for path in files or self.files:
            if not path.exists() or _stamp(path) != self._stamps[path]:
                raise InputError(f"{path} changed during the compile", "compile a copy of it")

    def model_type(self) -> object:
        """What a Hugging Face `config.json` beside the weights calls the model, if there is one."""
        path = self._fetch("config.json")
        try:
            return json.loads(path.read_bytes()).get("model_type") if path and path.is_file() else None
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"{path} is not a JSON object", "repair it, or move it away") from None


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def find_source(source: str, revision: str | None, folder: Path) -> Source:
    """A local file or folder wins over a Hugging Face model of the same name."""
    path = (folder / Path(source).expanduser()).absolute()
    if not path.exists():
        in_local_folder = "/" in source and path.parent.is_dir()
        if _HUB_ID.fullmatch(source) and not source.endswith((*_SUFFIXES, ".json")) and not in_local_folder:
            return _download(source, revision, path)
        raise InputError(
            f"there is no checkpoint at {path}",
            "a path in a spec is relative to the spec's folder; `--weights` is relative to the current one",
        )
    if revision:
        raise InputError(f"{path} is local, so it has no revision", "remove `weights.revision`")
    entry = _entry_in(path) if path.is_dir() else path
    return Source(str(path), None, entry, lambda name: entry.parent / name)


def _entry_in(folder: Path) -> Path:
    for name in _STANDARD_NAMES:
        if (folder / name).exists():
            return folder / name
    found = sorted(folder.glob("*.index.json")) or sorted(
        path for path in folder.iterdir() if path.suffix in _SUFFIXES
    )
    if len(found) == 1:
        return found[0]
    held = f"several checkpoints: {listing(path.name for path in found)}" if found else "no checkpoint"
    raise InputError(f"{folder} holds {held}", "name the file itself")


def _shards(entry: Path, fetch: Callable[[str], Path | None]) -> tuple[Path, ...]:
    if entry.suffix != ".json":
        return (entry,)
    try:
        names = sorted(
            {PurePosixPath(name) for name in json.loads(entry.read_bytes())["weight_map"].values()}
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"{entry} is not a shard index", "it must be JSON with a `weight_map` from tensors to files"
        ) from None
    if outside := [str(name) for name in names if name.is_absolute() or ".." in name.parts]:
        raise InputError(
            f"{entry} points outside its folder: {listing(outside)}", "keep the shards beside it"
        )
    shards = {str(name): fetch(str(name)) for name in names}
    if missing := [name for name, path in shards.items() if not path or not path.is_file()]:
        raise InputError(f"{entry} lists shards that are missing: {listing(missing)}", "fetch them again")
    return tuple(path for path in shards.values() if path)


def _download(model: str, revision: str | None, tried: Path) -> Source:
    # Imported here because it is slow, and most specs never reach the hub.
    from huggingface_hub import errors, hf_hub_download

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(model, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            remedy = "accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN"
            raise InputError(f"the Hugging Face model {model} is gated", remedy) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{model} has no revision `{revision}`", "correct `weights.revision`") from None
        except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
            cause = f"`{model}` is not a local path ({tried}), and Hugging Face"
            at = f" at revision `{revision}`" if revision else ""
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if isinstance(error, errors.HFValidationError) or (
                response and response.status_code in (401, 403, 404)
            ):
                remedy = "check the spelling; for a private model, run `hf auth login` or set HF_TOKEN"
                raise InputError(f"{cause} serves no such model{at}", remedy) from None
            remedy = "check the network and HF_HUB_OFFLINE, or download the model and give its folder"
            raise MachineError(f"{cause} cannot be reached", remedy) from None

    for name in _STANDARD_NAMES:
        if entry := fetch(name):
            # The cache names the folder after the commit. Pinning it keeps all shards on that commit.
            revision = entry.parent.name
            return Source(model, revision, entry, fetch)
    raise InputError(
        f"`{model}` is not a local path ({tried}), and Hugging Face has no weights under that name",
        f"check the spelling; the model must hold one of {listing(_STANDARD_NAMES)}",
    )
