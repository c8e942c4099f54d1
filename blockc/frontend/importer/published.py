"""The spec of a model in Hugging Face's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from blockc.errors import InputError, listing, suggest
from blockc.frontend.hub.repository import Overlay, Repository
from blockc.frontend.hub.tokenizer import read_tokenization
from blockc.frontend.importer.conventions import ARCHITECTURES
from blockc.frontend.importer.family import Family
from blockc.frontend.importer.layers import Section, factor_layers, without_nulls
from blockc.frontend.importer.sentences import Wrapping, read_wrapping, score_activation
from blockc.frontend.importer.writing import Manuscript
from blockc.frontend.weights.layout import read_layout
from blockc.spec.model import HeadKind
from blockc.spec.schema import MAX_LAYERS, SpecSection

# TensorRT attends over the whole cache, and the check must outgrow every window below the limit.
_USUAL_LIMIT = 4096
_NO_LIMIT = 1e20  # transformers writes 1e30 for a tokenizer that has none
_PREFERENCES = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "forced_eos_token_id": None,
}


@dataclass(frozen=True)
class Published:
    """A model's files, and how the user asks for them to be read."""

    repository: Repository
    config: Mapping[str, Any]
    family: Family
    layout: str
    """How the spec is to name the family."""
    head: str | None
    ignored: list[str]
    adapter: Repository | None = None
    """Whatever it holds wins over the base model's files."""
    max_layers: int = MAX_LAYERS
    with_text: bool = True


def describe_published(model: Published) -> Manuscript:
    """All but the source of the weights."""
    repository, family = model.repository, model.family
    try:
        return _Description(model).manuscript(model.layout, model.head)
    except InputError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InputError(
            f"a setting of {repository.name}, or a section of {family.path.name}, "
            f"has an unexpected form: {error!r}",
            "compare its JSON files with those that transformers writes",
        ) from error


class _Description:
    def __init__(self, model: Published) -> None:
        repository, config, family, ignored = model.repository, model.config, model.family, model.ignored
        self.model, self.config, self.family = model, config, family
        self.repository = Overlay(model.adapter, repository) if model.adapter else repository
        self.settings = family.settings(config, ignored)
        self.notes: dict[str, str] = {}
        self.preface = [f"{Path(repository.name).resolve().name}, a `{config['model_type']}` model."]
        if ignored:
            self.preface.append(f"Taken to have no effect: {listing(ignored)}.")

    def manuscript(self, layout: str, asked_head: str | None) -> Manuscript:
        wrapping = Wrapping() if asked_head == "none" else read_wrapping(self.sentence_files())
        kind = self.head_kind(asked_head, wrapping)
        spec = self.stack()
        context = spec.get("limits", {}).get("sequence")
        text = self.text(kind, wrapping, context) if self.model.with_text and "patches" not in spec else None
        if "encoder" in spec and kind is HeadKind.LANGUAGE_MODEL:
            spec["embeddings"]["start"] = self.start_tokens(spec["embeddings"].get("start"))
        spec |= {
            "head": self.head(kind, wrapping, spec) if kind else None,
            "text": text,
            "limits": None
            if "patches" in spec
            else spec.get("limits", {}) | {"sequence": self.limit(spec, context, text)},
            "weights": {"layout": self.layout(layout, kind, bool(asked_head or wrapping.pooling))},
        }
        order = list(SpecSection.model_fields)
        ordered = sorted(spec, key=lambda key: order.index(key) if key in order else len(order))
        return Manuscript(
            {key: spec[key] for key in ordered if spec[key] is not None}, self.preface, self.notes
        )

    def sentence_files(self) -> Repository:
        """An adapter that sentence-transformers saved has all its settings, some of them in its tokenizer."""
        adapter = self.model.adapter
        return adapter if adapter and adapter.file("modules.json") else self.repository

    def stack(self, section: str = "") -> Section:
        count = self.family.part(f"spec.{section}layers", self.settings)
        if type(count) is not int or not 1 <= count <= MAX_LAYERS:
            raise InputError(f"config.json gives {count!r} layers", f"blockc takes 1 to {MAX_LAYERS}")
        wholes = [self.family.spec_for(at, self.settings) for at in range(min(count, self.model.max_layers))]
        spec = factor_layers([whole["encoder"] if section else whole for whole in wholes])
        spec["layers"] = len(wholes)
        attention = spec["block"]["attention"]
        implied = {"kv_heads": attention["heads"], "input_norm": True}
        if attention["heads"] * attention.get("head_size", 0) == wholes[0]["width"]:
            implied["head_size"] = attention["head_size"]
        spec["block"]["attention"] = {
            key: value for key, value in attention.items() if implied.get(key) != value
        }
        return spec | ({"encoder": self.stack("encoder.")} if "encoder" in spec else {})

    def head_kind(self, asked: str | None, wrapping: Wrapping) -> HeadKind | None:
        choices = ["none", *HeadKind]
        if asked is not None and asked not in choices:
            raise InputError(f"there is no head `{asked}`", suggest(asked, choices))
        if asked:
            return None if asked == "none" else HeadKind(asked)
        if wrapping.pooling:
            return HeadKind.POOLING
        name = (self.config.get("architectures") or ["Model"])[0]
        ending = next((ending for ending in ARCHITECTURES if name.endswith(ending)), None)
        if ending is None:
            raise InputError(
                f"the head of `{name}` is not modelled", "--head none imports the model without it"
            )
        if ending.startswith("For") and not ARCHITECTURES[ending]:
            self.preface.append(f"The pretraining head of {name} is left out.")
        return ARCHITECTURES[ending]

    def head(self, kind: HeadKind, wrapping: Wrapping, spec: Section) -> Section:
        if kind is HeadKind.POOLING:
            # In a causal model, only the last token has seen the whole text.
            pool = "last" if spec["block"]["attention"].get("causal") else "mean"
            return wrapping.pooling or {"kind": kind.value, "pool": pool, "normalize": False}
        if self.family.written.heads.get(kind) is None:
            cause = f"the family `{self.family.path.stem}` has no `{kind}` head"
            raise InputError(cause, "--head none imports the model without it")
        head = {"kind": kind.value, **self.family.part(f"heads.{kind}", self.settings)}
        if kind is HeadKind.LANGUAGE_MODEL:
            return without_nulls(head | {"stop": self.stop_tokens() or None})
        labels = self.labels()
        if kind is HeadKind.SEQUENCE_CLASSIFICATION:
            score = score_activation(self.config, wrapping, len(labels))
            head["score"] = None if score == "identity" else score
        are_named = labels != [f"LABEL_{index}" for index in range(len(labels))]
        return without_nulls(head | {"labels": labels if are_named else len(labels)})

    def labels(self) -> list[str]:
        names = self.config.get("id2label") or {}
        count = len(names) or self.config.get("num_labels") or 2
        return [str(names.get(str(index), f"LABEL_{index}")) for index in range(min(count, 2**16))]

    @cached_property
    def generation(self) -> Mapping[str, Any]:
        return self.repository.json("generation_config.json") or self.config

    def start_tokens(self, usual: int | None) -> list[int]:
        tokens = (
            self.generation.get("decoder_start_token_id", usual),
            self.generation.get("forced_bos_token_id"),
        )
        return [token for token in tokens if token is not None]

    def stop_tokens(self) -> list[int]:
        generation = self.generation
        if preferred := [
            key for key, usual in _PREFERENCES.items() if generation.get(key) not in (None, usual)
        ]:
            self.preface.append(
                f"Generation is greedy by default. The model's {listing(preferred)} do not apply."
            )
        stop = generation.get("eos_token_id")
        vocab = self.family.part("spec.embeddings.vocab", self.settings)
        # An id outside the vocabulary is never generated, so it stops nothing.
        return [
            token
            for token in (stop if isinstance(stop, list) else [stop])
            if token is not None and 0 <= token < vocab
        ]

    def text(self, kind: HeadKind | None, wrapping: Wrapping, context: int | None) -> Section | bool | None:
        if not (
            found := read_tokenization(
                self.model.repository, [adapter] if (adapter := self.model.adapter) else []
            )
        ):
            self.preface.append("It has no tokenizer.json, so the engine takes ids only.")
            return None
        text = without_nulls(wrapping.text)
        if kind in (HeadKind.POOLING, HeadKind.SEQUENCE_CLASSIFICATION):
            stated = text.get("truncate") or (found.max_length if found.max_length < _NO_LIMIT else None)
            text["truncate"] = int(min(filter(None, (stated, context)), default=_USUAL_LIMIT))
        return text or True

    def limit(self, spec: Section, context: int | None, text: Section | bool | None) -> int:
        limit = max(_USUAL_LIMIT, text.get("truncate", 0) if isinstance(text, dict) else 0)
        if context and context > limit:
            self.notes["limits"] = f"the model allows {context}"
        for section in (spec, *spec.get("overrides", [])):
            scaling = section.get("positions", {}).get("scaling") or {}
            if scaling.get("kind") in ("dynamic", "longrope") and scaling["original"] <= limit:
                limit = scaling["original"]
                self.notes["limits"] = f"the most for {scaling['kind']} scaling"
        return int(min(limit, context or limit))

    def layout(self, name: str, kind: HeadKind | None, replaces_head: bool) -> Section | str:
        """The checkpoint's own head is left out only if something else was chosen in its place."""
        if not replaces_head or kind not in (None, HeadKind.POOLING):
            return name
        architecture = (self.config.get("architectures") or ["Model"])[0]
        if architecture.endswith("Model") and not architecture.endswith("HeadModel"):
            return name
        entries = read_layout(self.family.path).entries
        heads = [
            each for entry in entries if entry.destination.startswith("head.") for each in entry.source.name
        ]
        return {"base": name, "ignore": [*dict.fromkeys([*heads, "qa_outputs"])]}
