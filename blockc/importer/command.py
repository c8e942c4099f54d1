"""From a model's id or path to a spec file."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from blockc.errors import InputError, Place
from blockc.hub.repository import Folder, HubModel, find_repository
from blockc.importer.adapted import Adapted, read_adapted
from blockc.importer.draft import draft
from blockc.importer.family import choose_family
from blockc.importer.published import describe_published
from blockc.importer.writing import Manuscript
from blockc.spec import parse_spec
from blockc.weights import load_weights
from blockc.weights.checkpoint import read_checkpoint
from blockc.weights.layout import FAMILIES
from blockc.weights.sources import STANDARD_NAMES, Source


def import_model(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    family: str | os.PathLike[str] | None = None,
    head: str | None = None,
    ignore: Iterable[str] = (),
    key: str | None = None,
    force: bool = False,
) -> Path:
    """Write a spec for a Hugging Face model, or draft one for a bare checkpoint, and return its path.

    Args:
        source: A Hugging Face id, a folder, or a checkpoint file. A peft adapter is merged into its base.
        output: The spec. Default: the model's name with `.yaml`, in the current folder.
        revision: A branch, tag or commit on the hub. The spec gets the commit.
        family: A family file of your own.
        head: `none` or a `head.kind`, in place of the checkpoint's.
        ignore: Settings in `config.json` that you know to have no effect.
        key: Which state dict to take from a training checkpoint.
        force: Replace `output` if it exists.

    Raises:
        InputError: The model is missing or damaged, or has something that blockc does not model.
        MachineError: The hub cannot be reached.
    """
    repository = find_repository(os.fspath(source), revision, Path())
    destination = Path(output or f"{_name(repository)}.yaml")
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    try:
        if adapted := read_adapted(repository):
            text = _published(adapted.base, destination, family, head or adapted.head, ignored, key, adapted)
        elif _is_published(repository):
            text = _published(repository, destination, family, head, ignored, key)
        else:
            tensors = read_checkpoint(Source(repository), key)
            if family or head or ignored:
                cause = f"{repository.name} has no config.json for --family, --head or --ignore to apply to"
                raise InputError(cause, "give the model's folder, or remove the option")
            text = _with_weights(draft(tensors), repository, destination, key)
        _write(destination, text, force)
    except OSError as error:
        cause = f"cannot use {error.filename or destination}: {error.strerror}"
        raise InputError(cause, "check the path and its permissions") from None
    return destination


def _name(repository: Folder | HubModel) -> str:
    path = Path(repository.name)
    return path.stem if isinstance(repository, Folder) and path.is_file() else path.resolve().name


def _is_published(repository: Folder | HubModel) -> bool:
    """A config.json that merely lies beside a training checkpoint is not about it."""
    if isinstance(repository, Folder) and repository.path.is_file():
        return repository.path.name in STANDARD_NAMES and repository.file("config.json") is not None
    return repository.file("config.json") is not None


def _published(
    repository: Folder | HubModel,
    destination: Path,
    own_family: str | os.PathLike[str] | None,
    head: str | None,
    ignored: list[str],
    key: str | None,
    adapted: Adapted | None = None,
) -> str:
    config = repository.json("config.json")
    if adapted and adapted.labels not in (None, len(config.get("id2label") or ())):
        config |= {"id2label": None, "num_labels": adapted.labels}
    family = choose_family(config.get("model_type"), None if own_family is None else Path(own_family))
    layout = family.path.stem if family.path.parent == FAMILIES else _relative(family.path, destination)
    manuscript = describe_published(repository, config, family, layout, head, ignored)
    if adapted:
        manuscript.data["lora"] = {"adapters": {"adapter": _origin(adapted.adapter, destination)}}
    text = _with_weights(manuscript, repository, destination, key)
    try:
        load_weights(parse_spec(text, destination), repository)
    except InputError as error:  # its places are in a file that will not be written
        place = Place(str(own_family)) if own_family else None
        raise InputError([replace(problem, place=place) for problem in error.problems]) from None
    return text


def _with_weights(
    manuscript: Manuscript, repository: Folder | HubModel, destination: Path, key: str | None
) -> str:
    where = _origin(repository, destination) | ({"key": key} if key else {})
    manuscript.data["weights"] = where | manuscript.data["weights"]
    return manuscript.text()


def _origin(repository: Folder | HubModel, spec: Path) -> dict[str, str]:
    source = _relative(repository.path, spec) if isinstance(repository, Folder) else repository.name
    return {"source": source} | ({"revision": repository.revision} if repository.revision else {})


def _relative(path: Path, spec: Path) -> str:
    """It starts with a dot, so that it is never taken for a Hugging Face id."""
    # A hub cache links its files.
    real = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    relative = Path(os.path.relpath(real, spec.parent.resolve())).as_posix()
    return relative if relative.startswith(".") else f"./{relative}"


def _write(destination: Path, text: str, force: bool) -> None:
    content = text.encode()
    if not force and destination.exists() and destination.read_bytes() != content:
        raise InputError(f"{destination} exists", "choose another name with -o, or replace it with --force")
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(content)
