"""A LoRA adapter that is given to import: which model it is for, and which head it was trained with."""

from dataclasses import dataclass
from pathlib import Path

from blockc.errors import InputError
from blockc.hub.repository import Folder, HubModel, find_repository
from blockc.spec.model import HeadKind
from blockc.weights.lora import CONFIG, read_adapter

_HEADS = {
    "CAUSAL_LM": HeadKind.LANGUAGE_MODEL,
    "SEQ_2_SEQ_LM": HeadKind.LANGUAGE_MODEL,
    "SEQ_CLS": HeadKind.SEQUENCE_CLASSIFICATION,
    "TOKEN_CLS": HeadKind.TOKEN_CLASSIFICATION,
}
_CLASSIFIERS = ("classifier.weight", "score.weight", "out_proj.weight")


@dataclass(frozen=True)
class Adapted:
    adapter: Folder | HubModel
    base: Folder | HubModel
    head: HeadKind | None
    labels: int | None


def read_adapted(repository: Folder | HubModel) -> Adapted | None:
    if repository.file("config.json") or not (config := repository.json(CONFIG)):
        return None
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"{CONFIG} names no base model", "import that model, and add `lora:` to its spec")
    retrained = read_adapter(repository.name, repository.revision, Path()).retrained
    labels = next(
        (x.shape[0] for key, x in retrained.items() if key.endswith(_CLASSIFIERS) and x.shape), None
    )
    revision = config.get("revision")
    base = find_repository(str(name), revision and str(revision), Path())
    if not base.file("config.json"):
        raise InputError(
            f"the adapter's base model, {name}, has no config.json", "correct `base_model_name_or_path`"
        )
    return Adapted(repository, base, _HEADS.get(str(config.get("task_type"))), labels)
