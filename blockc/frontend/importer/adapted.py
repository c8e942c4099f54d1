"""Importing a LoRA adapter: finds the base model, and the head that the adapter was trained with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockc.errors import InputError
from blockc.frontend.hub.repository import Folder, HubModel, Overlay, find_repository
from blockc.frontend.weights.layout import read_layout
from blockc.frontend.weights.lora import CONFIG, read_adapter
from blockc.frontend.weights.sources import STANDARD_NAMES
from blockc.spec.model import HeadKind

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
    shapes: dict[str, tuple[int, ...]]
    """The shapes of the whole tensors that were trained with the adapter."""

    def config(self, family: Path) -> dict[str, Any]:
        """The adapter's config.json or else the base's, with the retrained label and vocabulary sizes."""
        config: dict[str, Any] = Overlay(self.adapter, self.base).json("config.json")
        if (labels := self._rows(_CLASSIFIERS)) not in (None, len(config.get("id2label") or ())):
            config |= {"id2label": None, "num_labels": labels}
        entries = [each for each in read_layout(family).entries if each.destination == "embeddings.token"]
        vocab = self._rows(tuple(f"{name}.weight" for each in entries for name in each.source.name))
        return config | ({"vocab_size": vocab} if vocab else {})

    def _rows(self, endings: tuple[str, ...]) -> int | None:
        rows = (shape[0] for name, shape in self.shapes.items() if name.endswith(endings) and shape)
        return next(rows, None)


def read_adapted(repository: Folder | HubModel) -> Adapted | None:
    if not (config := repository.json(CONFIG)):
        return None
    retrained = read_adapter(repository.name, repository.revision, Path()).retrained
    shapes = {name: tensor.shape for name, tensor in retrained.items()}
    return Adapted(repository, _base(repository, config), _HEADS.get(str(config.get("task_type"))), shapes)


def _base(repository: Folder | HubModel, config: dict[str, Any]) -> Folder | HubModel:
    if repository.file("config.json") and any(map(repository.file, STANDARD_NAMES)):
        return repository  # as in transformers, an adapter beside a whole model applies to that model
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"{CONFIG} names no base model", "import that model, and add `lora:` to its spec")
    revision = config.get("revision")
    base = find_repository(str(name), revision and str(revision), Path())
    if not base.file("config.json"):
        cause = f"the adapter's base model, {name}, has no config.json"
        raise InputError(cause, "correct `base_model_name_or_path`")
    return base
