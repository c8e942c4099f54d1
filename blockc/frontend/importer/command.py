"""From a model's id or path to a spec file."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from blockc.errors import InputError, SourceLocation, real_path, reporting_lack_of_memory
from blockc.frontend.hub.repository import Folder, HubModel, find_repository
from blockc.frontend.importer.adapted import Adapted, read_adapted
from blockc.frontend.importer.drafts.completion import complete
from blockc.frontend.importer.drafts.drafter import draft_spec
from blockc.frontend.importer.drafts.inventory import saved_settings
from blockc.frontend.importer.family import choose_family
from blockc.frontend.importer.proof import Oracle, Unproved, prove
from blockc.frontend.importer.published import Published, describe_published
from blockc.frontend.importer.writing import CommentedSpec, in_schema_order
from blockc.frontend.weights import Parameters, bind_tensors, load_weights
from blockc.frontend.weights.checkpoint import read_checkpoint
from blockc.frontend.weights.layout import FAMILIES
from blockc.frontend.weights.lora import CONFIG as ADAPTER_CONFIG
from blockc.frontend.weights.proof import digest
from blockc.frontend.weights.sources import STANDARD_NAMES, Source
from blockc.spec import SpecFile, parse_spec
from blockc.spec.file import spec_from
from blockc.spec.model import HeadKind
from blockc.verify.against import Subject


@reporting_lack_of_memory
def import_model(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    family: str | os.PathLike[str] | None = None,
    head: str | None = None,
    ignore: Iterable[str] = (),
    key: str | None = None,
    against: Subject | None = None,
    force: bool = False,
) -> Path:
    """Write a spec for a Hugging Face model, or draft one for a bare checkpoint, and return its path.

    Args:
        source: A Hugging Face id, a folder, or a checkpoint file. A peft adapter is merged into its base.
        output: The spec. Default: the model's name with `.yaml`, in the current folder.
        revision: A branch, tag or commit on the hub. The spec gets the commit.
        family: A family file of your own, or a shipped family for a checkpoint that holds several models.
        head: `none` or a `head.kind`, in place of the checkpoint's.
        ignore: Settings in `config.json` that you know to have no effect.
        key: Which state dict to take from a training checkpoint.
        against: For a bare checkpoint, your model as a module, a function or an `.npz` file of its inputs and
            outputs. The draft's blanks then get the values under which the spec matches it.
        force: Replace `output` if it exists.

    Raises:
        InputError: The model is missing or damaged, or has something that blockc does not model.
        CheckError: The spec does not compute what transformers or your model does. Nothing is written.
        MachineError: The hub cannot be reached.
    """
    repository = find_repository(os.fspath(source), revision, Path())
    destination = Path(output or f"{_name(repository)}.yaml")
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    try:
        if against is not None and (repository.file(ADAPTER_CONFIG) or _is_published(repository)):
            cause = f"{repository.name} has a config, so its spec has no blanks for `against` to fill"
            raise InputError(cause, "import it without, and give `against` to `compile`")
        if adapted := read_adapted(repository):
            text = _published(adapted.base, destination, family, head or adapted.head, ignored, key, adapted)
        elif _is_published(repository):
            text = _published(repository, destination, family, head, ignored, key)
        else:
            checkpoint = Source(repository)
            if family or head or ignored:
                cause = f"{repository.name} has no config.json for --family, --head or --ignore to apply to"
                raise InputError(cause, "give the model's folder, or remove the option")
            text = _bare(checkpoint, destination, key, against)
        _write(destination, text, force)
    except OSError as error:
        cause = f"cannot use {error.filename or destination}: {error.strerror}"
        raise InputError(cause, "check the path and its permissions") from None
    return destination


def _name(repository: Folder | HubModel) -> str:
    path = Path(repository.name)
    return path.stem if isinstance(repository, Folder) and path.is_file() else real_path(path).name


def _is_published(repository: Folder | HubModel) -> bool:
    """A config.json that merely lies beside a training checkpoint does not describe the checkpoint."""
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
    whole_config = repository.json("config.json")
    embeds = head == HeadKind.POOLING or repository.file("modules.json") is not None
    family = choose_family(whole_config, own_family, embeds)
    config = family.own_config(whole_config)
    layout = family.path.stem if family.path.parent == FAMILIES else _relative(family.path, destination)
    model = Published(repository, config, family, layout, head, ignored)

    def described(model: Published) -> CommentedSpec:
        return _with_weights(describe_published(model), repository, destination, key)

    def parsed(spec: CommentedSpec) -> SpecFile:
        return parse_spec(spec.text(), destination)

    if adapted:
        spec = described(
            replace(model, config=family.own_config(adapted.config(family.path)), adapter=adapted.adapter)
        )
        spec.data["lora"] = {"adapters": {"adapter": _origin(adapted.adapter, destination)}}
    else:
        spec = described(model)
    try:
        file = parsed(spec)
        weights = load_weights(file, repository)
        if adapted:  # transformers alone runs only the base model, which may lack the head
            sizes = {key: value for key, value in config.items() if key == "vocab_size"}
            config = {**family.own_config(adapted.config(family.path)), **sizes}
            model = replace(model, config=config, head="none", with_text=False)
            weights = load_weights(parsed(described(model)), repository)
    except InputError as error:  # the problems point into a spec file that will not be written
        place = SourceLocation(str(own_family)) if own_family else None
        raise InputError([replace(problem, place=place) for problem in error.problems]) from None

    def with_layers(count: int) -> SpecFile:
        return parsed(described(replace(model, max_layers=count, with_text=False, for_proof=True)))

    container = family.container(whole_config)
    if container and container.config:
        spec.preface.append(
            f"Only the {family.path.stem} part of this {whole_config['model_type']} checkpoint."
        )
    oracle = Oracle(config, family.written.classes, container.prefix if container else "", ignored)
    try:
        proof = prove(with_layers, file, weights, oracle)
    except Unproved as reason:
        spec.preface.append(f"NOT COMPARED with transformers: {reason}.")
    else:
        spec.data["proof"] = proof | {"digest": digest(file, weights)}
        spec.notes["proof"] = "it matched transformers" + (" before the adapter" if adapted else "")
    return spec.text()


def _bare(checkpoint: Source, destination: Path, key: str | None, against: Subject | None) -> str:
    tensors = read_checkpoint(checkpoint, key)
    spec, choices = draft_spec(tensors, saved_settings(checkpoint))
    spec = _with_weights(spec, checkpoint.repository, destination, key)
    if against is None:
        return spec.text()

    def load(data: dict[str, Any]) -> tuple[SpecFile, Parameters]:
        try:
            file = spec_from(data, destination)
            return file, bind_tensors(file, tensors)
        except InputError as error:  # the problems point into a spec file that will not be written
            remedy = "import without `against`, and complete the draft by hand"
            raise InputError(f"the draft cannot be completed: {error.problems[0].cause}", remedy) from None

    data, comparison = complete(spec.data, choices, load, against)
    spec = CommentedSpec(
        in_schema_order(data),
        [f"Drafted from names and shapes, and completed by comparing it with {comparison.subject}."],
    )
    if not callable(against) and "limits" in spec.data:
        spec.notes["limits.sequence"] = "no longer row was recorded"
    file = parse_spec(spec.text(), destination)
    spec.data["proof"] = {
        "layers": file.spec.depth,
        "tokens": comparison.longest,
        "head": bool(file.spec.head),
        "subject": comparison.subject,
        "digest": digest(file, load_weights(file, checkpoint.repository)),
    }
    return spec.text()


def _with_weights(
    spec: CommentedSpec, repository: Folder | HubModel, destination: Path, key: str | None
) -> CommentedSpec:
    where = _origin(repository, destination) | ({"key": key} if key else {})
    spec.data["weights"] = where | spec.data["weights"]
    return spec


def _origin(repository: Folder | HubModel, spec: Path) -> dict[str, str]:
    source = _relative(repository.path, spec) if isinstance(repository, Folder) else repository.name
    return {"source": source} | ({"revision": repository.revision} if repository.revision else {})


def _relative(path: Path, spec: Path) -> str:
    """The path from the spec's folder. A leading dot keeps it from being taken for a Hugging Face id."""
    # Files in the hub cache are links, so only the folder is resolved.
    real = real_path(path) if path.is_dir() else real_path(path.parent) / path.name
    relative = Path(os.path.relpath(real, real_path(spec.parent))).as_posix()
    return relative if relative.startswith(".") else f"./{relative}"


def _write(destination: Path, text: str, force: bool) -> None:
    content = text.encode()
    if not force and destination.exists() and destination.read_bytes() != content:
        raise InputError(f"{destination} exists", "choose another name with -o, or replace it with --force")
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(content)
