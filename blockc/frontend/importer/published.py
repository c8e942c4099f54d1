"""The spec of a model in Hugging Face's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from blockc.errors import InputError, listing, suggest
from blockc.frontend.hub.repository import Overlay, Repository
from blockc.frontend.hub.tokenizer import Tokenization, read_tokenization
from blockc.frontend.importer.conventions import ARCHITECTURES
from blockc.frontend.importer.family import Family
from blockc.frontend.importer.layers import Section, factor_layers, without_nulls
from blockc.frontend.importer.sentence_modules import ModuleHead
from blockc.frontend.importer.sentences import SentenceConfig, read_sentence_config, score_activation
from blockc.frontend.importer.writing import CommentedSpec, in_schema_order
from blockc.frontend.weights.layout import read_layout
from blockc.spec.model import HeadKind
from blockc.spec.schema import MAX_LAYERS

# TensorRT attends over the whole cache, and the check must outgrow every window below the limit.
_USUAL_LIMIT = 4096
_NO_LIMIT = 1e20  # transformers writes 1e30 for a tokenizer that has none
_WITHOUT_HEAD = "--head none imports the model without it"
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
    """The adapter's files win over the base model's files."""
    max_layers: int = MAX_LAYERS
    with_text: bool = True
    for_proof: bool = False
    """Leaves out what transformers' own model does not compute."""


def describe_published(model: Published) -> CommentedSpec:
    """The whole spec, except for the source of the weights."""
    try:
        return _Description(model).build()
    except InputError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InputError(
            f"a setting of {model.repository.name}, or a section of {model.family.path.name}, "
            f"has an unexpected form: {error!r}",
            "compare its JSON files with those that transformers writes",
        ) from error


class _Description:
    def __init__(self, model: Published) -> None:
        self.model = model
        self.config, self.family = model.config, model.family
        self.repository = Overlay(model.adapter, model.repository) if model.adapter else model.repository
        self.settings = self.family.settings(self.config, model.ignored)
        self.notes: dict[str, str] = {}
        name = Path(model.repository.name).resolve().name
        self.preface = [f"{name}, a `{self.config['model_type']}` model."]
        if model.ignored:
            self.preface.append(f"Taken to have no effect: {listing(model.ignored)}.")

    def build(self) -> CommentedSpec:
        asked_head = self.model.head
        st_config = SentenceConfig() if asked_head == "none" else read_sentence_config(self.sentence_files())
        kind = self.head_kind(asked_head, st_config)
        added = st_config.head if st_config.head and st_config.head.kind is kind else None
        if kind and self.model.for_proof:
            kind, added = None if added and added.is_whole else kind.base, None
        spec = self.stack()
        context = spec.get("limits", {}).get("sequence")
        text = self.text(kind, st_config, context) if self.model.with_text and "patches" not in spec else None
        if "encoder" in spec and kind is HeadKind.LANGUAGE_MODEL:
            spec["embeddings"]["start"] = self.start_tokens(spec["embeddings"].get("start"))
        spec["head"] = self.head(kind, st_config, added, spec) if kind else None
        spec["text"] = text
        if "patches" in spec:
            spec["limits"] = None
            self.take_the_processors_size(spec)
        else:
            spec["limits"] = spec.get("limits", {}) | {"sequence": self.limit(spec, context, text)}
        spec["weights"] = self.weights(kind, bool(asked_head), added)
        return CommentedSpec(in_schema_order(spec), self.preface, self.notes)

    @cached_property
    def tokenization(self) -> Tokenization | None:
        return read_tokenization(self.model.repository, [self.model.adapter] if self.model.adapter else [])

    def take_the_processors_size(self, spec: Section) -> None:
        """A model that resizes its positions is used at the size that its image processor gives."""
        if not spec.get("positions", {}).get("resize"):
            return
        processor = self.repository.json("preprocessor_config.json")
        size = processor.get("crop_size") if processor.get("do_center_crop") else processor.get("size")
        if isinstance(size, dict) and size.keys() == {"height", "width"}:
            spec["patches"]["image"] = [size["height"], size["width"]]
            self.notes["patches"] = "the size in preprocessor_config.json"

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
        spec["block"]["attention"] = {key: x for key, x in attention.items() if implied.get(key) != x}
        return spec | ({"encoder": self.stack("encoder.")} if "encoder" in spec else {})

    def head_kind(self, asked: str | None, st_config: SentenceConfig) -> HeadKind | None:
        choices = ["none", *HeadKind]
        if asked is not None and asked not in choices:
            raise InputError(f"there is no head `{asked}`", suggest(asked, choices))
        if asked:
            return None if asked == "none" else HeadKind(asked)
        if st_config.head:
            return st_config.head.kind
        name = (self.config.get("architectures") or ["Model"])[0]
        for kind, own_name in self.family.written.classes.items():
            if name == own_name:
                return None if kind == "none" else HeadKind(kind)
        ending = next((ending for ending in ARCHITECTURES if name.endswith(ending)), None)
        if ending is None:
            raise InputError(f"the head of `{name}` is not modelled", _WITHOUT_HEAD)
        if ending.startswith("For") and not ARCHITECTURES[ending]:
            self.preface.append(f"The pretraining head of {name} is left out.{self.how_to_keep_it()}")
        return ARCHITECTURES[ending]

    def how_to_keep_it(self) -> str:
        kind = HeadKind.MASKED_LANGUAGE_MODEL
        return f" --head {kind} or {HeadKind.SPLADE} keeps it." if kind in self.family.heads else ""

    def head(
        self, kind: HeadKind, st_config: SentenceConfig, added: ModuleHead | None, spec: Section
    ) -> Section:
        head: Section = {"kind": kind.value}
        head |= {} if added and added.is_whole else self.family_head(kind, spec)
        head |= added.keys if added else self.yes_and_no() if kind is HeadKind.YES_NO else {}
        if kind is HeadKind.LANGUAGE_MODEL:
            head["stop"] = self.stop_tokens() or None
        if kind in (HeadKind.SEQUENCE_CLASSIFICATION, HeadKind.TOKEN_CLASSIFICATION) and not added:
            labels = self.labels()
            are_named = labels != [f"LABEL_{index}" for index in range(len(labels))]
            head["labels"] = labels if are_named else len(labels)
        if kind.scores:
            stated = head.get("labels", 1)
            score = score_activation(
                self.config, st_config, len(stated) if isinstance(stated, list) else stated
            )
            head["score"] = None if score == "identity" else score
        if head.get("dimensions", 0) >= (
            head["dense"][-1]["size"] if added and "dense" in added.keys else spec["width"]
        ):
            del head["dimensions"]
        return without_nulls(head)

    def family_head(self, kind: HeadKind, spec: Section) -> Section:
        if kind.base in self.family.heads:
            section: Section = self.family.part(f"heads.{kind.base}", self.family.variables(0, self.settings))
            return section
        if kind is not HeadKind.POOLING:
            raise InputError(f"the family `{self.family.path.stem}` has no `{kind}` head", _WITHOUT_HEAD)
        # In a causal model, only the last token has seen the whole text.
        return {"pool": "last" if spec["block"]["attention"].get("causal") else "mean", "normalize": False}

    def yes_and_no(self) -> Section:
        """The tokens that sentence-transformers takes when none are stated."""
        found = self.tokenization
        tokens = {
            f"{word}_token": found.tokenizer.token_to_id(word) if found else None for word in ("yes", "no")
        }
        if None in tokens.values():
            raise InputError(
                f"{self.model.repository.name} has no tokenizer with the tokens `yes` and `no`",
                "import it as it is, and then set `head.kind`, `head.yes_token` and `head.no_token`",
            )
        return tokens

    def labels(self) -> list[str]:
        names = self.config.get("id2label") or {}
        count = len(names) or self.config.get("num_labels") or 2
        return [str(names.get(str(index), f"LABEL_{index}")) for index in range(min(count, 2**16))]

    @cached_property
    def generation(self) -> Mapping[str, Any]:
        return self.repository.json("generation_config.json") or self.config

    def start_tokens(self, usual: int | None) -> list[int]:
        start = self.generation.get("decoder_start_token_id", usual)
        return [token for token in (start, self.generation.get("forced_bos_token_id")) if token is not None]

    def stop_tokens(self) -> list[int]:
        preferred = [key for key, x in _PREFERENCES.items() if self.generation.get(key) not in (None, x)]
        if preferred:
            note = f"Generation is greedy by default. The model's {listing(preferred)} do not apply."
            self.preface.append(note)
        stop = self.generation.get("eos_token_id")
        tokens = stop if isinstance(stop, list) else [stop]
        vocab = self.family.part("spec.embeddings.vocab", self.settings)
        # An id outside the vocabulary is never generated, so it stops nothing.
        return [token for token in tokens if token is not None and 0 <= token < vocab]

    def text(
        self, kind: HeadKind | None, st_config: SentenceConfig, context: int | None
    ) -> Section | bool | None:
        if not (found := self.tokenization):
            self.preface.append("It has no tokenizer.json, so the engine takes ids only.")
            return None
        text = without_nulls(st_config.text)
        if kind is HeadKind.YES_NO and not st_config.head and found.chat_template:
            text["template"] = True
            if not all(role in found.chat_template for role in ("query", "document")):
                self.preface.append(
                    "Its chat template has no roles query and document: write `text.template.jinja`."
                )
        if kind and (kind.embeds or kind.scores):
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

    def weights(self, kind: HeadKind | None, is_asked: bool, added: ModuleHead | None) -> Section:
        """The checkpoint's own head is left out only if something else was chosen in its place."""
        layout: Section = {"map": added.map} if added and added.map else {}
        is_replaced = (is_asked and kind in (None, HeadKind.POOLING)) or (added and added.is_whole)
        architecture = (self.config.get("architectures") or ["Model"])[0]
        if is_replaced and (not architecture.endswith("Model") or architecture.endswith("HeadModel")):
            entries = {
                x.destination: x for x in read_layout(self.family.path).for_head(None).entries
            }.values()
            heads = [
                name
                for entry in entries
                if entry.destination.startswith("head.")
                for name in entry.source.name
            ]
            layout["ignore"] = [*dict.fromkeys([*heads, "qa_outputs"])]
        modules = {"modules": added.folders} if added and added.folders else {}
        return modules | {"layout": {"base": self.model.layout, **layout} if layout else self.model.layout}
