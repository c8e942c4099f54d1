"""A model's files: a local folder, or a Hugging Face model at one commit."""

import json
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from blockc.errors import InputError, MachineError

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TOO_MANY_REQUESTS = 429
_LFS_POINTER = b"version https://git-lfs"


def require_content(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the file itself", "run `git lfs pull`")


class Repository(ABC):
    name: str
    """An absolute path, or a Hugging Face id."""
    revision: str | None = None

    @abstractmethod
    def file(self, name: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""

    def text(self, name: str) -> str | None:
        if not (path := self.file(name)):
            return None
        try:
            require_content(path)
            return path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}", "check its permissions") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text", "save it as UTF-8") from None

    def json(self, name: str, kind: type = dict) -> Any:
        """The file's JSON object or array, which is empty if there is no such file."""
        if (text := self.text(name)) is None:
            return kind()
        try:
            if isinstance(content := json.loads(text), kind):
                return content
            detail = ""
        except (ValueError, RecursionError) as error:
            detail = f": {error}"
        wanted = "object" if kind is dict else "array"
        raise InputError(f"{self.file(name)} is not a JSON {wanted}{detail}", "repair it, or fetch it again")


class Folder(Repository):
    def __init__(self, path: Path) -> None:
        """`path` is the folder, or a file in it."""
        self.path = path
        self.name = str(path)
        self._folder = path if path.is_dir() else path.parent

    def file(self, name: str) -> Path | None:
        path = self._folder / name
        return path if path.is_file() else None


class HubModel(Repository):
    """Finding the first file pins `revision` to a commit, so that all files belong together."""

    def __init__(self, name: str, revision: str | None, tried: Path) -> None:
        self.name = name
        self.revision = revision
        self.tried = tried
        self._is_pinned = False

    def file(self, name: str) -> Path | None:
        # The import is slow, and most specs never reach the hub.
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            # The cache also remembers which files a commit lacks, which is what makes offline use work.
            if self._is_pinned and not isinstance(
                try_to_load_from_cache(self.name, name, revision=self.revision), str | None
            ):
                return None
            path = Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            remedy = "accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN"
            raise InputError(f"the Hugging Face model {self.name} is gated", remedy) from None
        except errors.RevisionNotFoundError:
            cause = f"{self.name} has no revision `{self.revision}`"
            raise InputError(cause, "correct the revision") from None
        except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            status = response.status_code if response else None
            if status == 404 and not isinstance(error, errors.RepositoryNotFoundError):
                return None  # a mirror may not say whether it is the file or the model that is missing
            if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
                raise self.missing() from None
            if self._is_absent_from_the_cached_listing(name):
                return None
            if status == _TOO_MANY_REQUESTS:
                raise MachineError(
                    f"Hugging Face refuses {name} of {self.name}, because it has had too many requests (429)",
                    "wait a few minutes; `hf auth login` or HF_TOKEN raises the limit",
                ) from None
            raise MachineError(
                f"`{self.name}` is not a local path ({self.tried}), "
                f"and Hugging Face cannot be reached for {name}",
                "check the network and HF_HUB_OFFLINE, or download the model and give its folder",
            ) from None
        except Exception as error:  # the HTTP library's errors share no base with huggingface_hub's
            raise MachineError(
                f"the download of {name} from {self.name} failed: {error}",
                "check the network and the free space under HF_HOME, and run the command again",
            ) from error
        self.revision = path.parents[name.count("/")].name
        self._is_pinned = True
        return path

    def _is_absent_from_the_cached_listing(self, name: str) -> bool:
        """`snapshot_download` caches a list of the model's files, but does not mark the absent files."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            return all(each.path != name for each in get_cached_repo_tree(self.name, revision=self.revision))
        except errors.CachedRepoTreeNotFoundError:
            return False

    def missing(self, holding: str = "") -> InputError:
        at = f" at revision `{self.revision}`" if self.revision else ""
        return InputError(
            f"`{self.name}` is not a local path ({self.tried}), and Hugging Face serves no such model{at}"
            + (f" that holds {holding}" if holding else ""),
            "check the spelling; for a private model, run `hf auth login` or set HF_TOKEN",
        )


class Overlay(Repository):
    """An adapter's files, over those of its base model."""

    def __init__(self, adapter: Repository, base: Repository) -> None:
        self.name = base.name
        self._adapter, self._base = adapter, base

    def file(self, name: str) -> Path | None:
        return self._adapter.file(name) or self._base.file(name)


def find_repository(source: str, revision: str | None, folder: Path) -> Folder | HubModel:
    """A local file or folder wins over a Hugging Face model of the same name."""
    if "://" in source:
        remedy = "give a local path, or a Hugging Face id such as `owner/model`"
        raise InputError(f"{source} is a URL", remedy)
    path = (folder / Path(source).expanduser()).absolute()
    if not path.exists():
        is_file_name = source.endswith((*CHECKPOINT_SUFFIXES, ".json"))
        is_local = is_file_name or ("/" in source and path.parent.is_dir())
        if _HUB_ID.fullmatch(source) and not is_local:
            return HubModel(source, revision, path)
        raise InputError(
            f"there is no checkpoint at {path}",
            "a path in a spec is relative to the spec's folder, and one in a command to the current folder",
        )
    if revision:
        raise InputError(f"{path} is local, so it has no revision", "remove the revision")
    return Folder(path)
