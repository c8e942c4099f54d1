"""What sentence-transformers adds around a model: a head, prompts, a length limit, a score activation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from blockc.errors import InputError
from blockc.frontend.hub.repository import Repository
from blockc.frontend.importer.conventions import quoted
from blockc.frontend.importer.sentence_modules import (
    ALONE,
    Allowed,
    ModuleHead,
    module_head,
    read_modules,
    read_settings,
)
from blockc.spec.model import HeadKind

# All but the first are from before sentence-transformers 0.4.
_TRANSFORMER_FILES = [
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_MODEL_FILE = "config_sentence_transformers.json"
_SCORE_OF_A_PROBLEM = {"regression": "identity", "multi_label_classification": "sigmoid"}
_TRANSFORMER: Allowed = {
    **dict.fromkeys(
        ("max_seq_length", "do_lower_case", "unpad_inputs", "modality_config", "processing_kwargs")
    ),
    "transformer_task": ["feature-extraction", "sequence-classification", "fill-mask", "text-generation"],
    "module_output_name": ["token_embeddings", "scores", "causal_logits"],
}
_MODEL: Allowed = {
    **dict.fromkeys(("__version__", "prompts", "default_prompt_name", "similarity_fn_name", "activation_fn")),
    **dict.fromkeys(("keep_in_fp32_modules", "truncate_dim")),
    "model_type": ["SentenceTransformer", "CrossEncoder", "SparseEncoder"],
}
_FORWARD = [{"method": "forward", "method_output_name": name} for name in ("last_hidden_state", "logits")]
_MODALITIES = {"text": _FORWARD, "message": [each | {"format": "flat"} for each in _FORWARD]}


@dataclass(frozen=True)
class SentenceConfig:
    head: ModuleHead | None = None
    text: dict[str, Any] = field(default_factory=dict)
    activation: str | None = None


def read_sentence_config(repository: Repository) -> SentenceConfig:
    if not (modules := read_modules(repository)):
        return SentenceConfig()
    file = next(filter(repository.file, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0])
    transformer = read_settings(repository, file, _TRANSFORMER)
    model = read_settings(repository, _MODEL_FILE, _MODEL)
    prompts, default = model.get("prompts") or {}, model.get("default_prompt_name")
    has_prompts = any(prompts.values())
    text = {
        "truncate": transformer.get("max_seq_length"),
        "lowercase": transformer.get("do_lower_case") or None,
        "prompts": prompts if has_prompts else None,
        "default_prompt": default if has_prompts else None,
        "template": _template(transformer, file),
    }
    head = module_head(repository, modules)
    # sentence-transformers knows a prompt's length only if it puts the prompt before the text itself.
    if head and (text["template"] or not has_prompts):
        head.keys.pop("include_prompt", None)
    if size := model.get("truncate_dim"):
        if not (head and head.kind is HeadKind.POOLING):
            raise InputError(f"`truncate_dim` in {_MODEL_FILE} is modelled only after Pooling", ALONE)
        head.keys["dimensions"] = size
    return SentenceConfig(head, text, model.get("activation_fn"))


def _template(settings: Mapping[str, Any], file: str) -> dict[str, bool] | bool | None:
    """sentence-transformers sends every text through the chat template if it lists the modality `message`."""
    modalities = settings.get("modality_config") or {}
    for name, how in modalities.items():
        if how not in _MODALITIES.get(name, ()):
            raise InputError(f"{quoted(f'modality_config.{name}', how)} in {file} is not modelled", ALONE)
    options = {
        f"processing_kwargs.{group}.{key}": value
        for group, own in (settings.get("processing_kwargs") or {}).items()
        for key, value in own.items()
    }
    answers = options.pop("processing_kwargs.chat_template.add_generation_prompt", False)
    if options:
        raise InputError(f"{quoted(*options.popitem())} in {file} is not modelled", ALONE)
    return None if "message" not in modalities else {"generation_prompt": True} if answers else True


def score_activation(config: Mapping[str, Any], st_config: SentenceConfig, labels: int) -> str:
    """The score activation, from any of the three places where `CrossEncoder` looks.

    If none is stated, `problem_type` decides, as in transformers' pipeline.
    """
    stated = (
        st_config.activation
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if not stated:
        default = "sigmoid" if labels == 1 else "identity"
        return _SCORE_OF_A_PROBLEM.get(str(config.get("problem_type")), default)
    name = str(stated).rpartition(".")[2].lower()
    if not str(stated).startswith("torch.") or name not in ("identity", "sigmoid", "tanh"):
        cause = f"the score activation `{stated}` is not modelled"
        raise InputError(cause, "blockc has Identity, Sigmoid and Tanh")
    return name
