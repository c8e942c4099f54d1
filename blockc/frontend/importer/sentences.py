"""What sentence-transformers adds around a model: pooling, prompts, a length limit, a score activation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from blockc.errors import InputError
from blockc.frontend.hub.repository import Repository

_POOLS = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_OLD_POOLS = {"cls_token": "cls", "mean_tokens": "mean"}
_ORDER = ["Transformer", "Pooling", "Normalize"]
# All but the first are from before sentence-transformers 0.4.
_TRANSFORMER_FILES = [
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_SCORE_OF_A_PROBLEM = {"regression": "identity", "multi_label_classification": "sigmoid"}
_PLAIN_TEXT = [
    {"text": {"method": "forward", "method_output_name": name}} for name in ("last_hidden_state", "logits")
]
# For each file, the values that a key may have besides an empty value. None admits any value.
_Allowed = dict[str, list[object] | None]
_TRANSFORMER: _Allowed = {
    **dict.fromkeys(("max_seq_length", "do_lower_case", "unpad_inputs")),
    "transformer_task": ["feature-extraction", "sequence-classification"],
    "modality_config": [*_PLAIN_TEXT],
    "module_output_name": ["token_embeddings", "scores"],
}
_MODEL: _Allowed = {
    **dict.fromkeys(("__version__", "prompts", "default_prompt_name", "similarity_fn_name", "activation_fn")),
    "keep_in_fp32_modules": None,
    "model_type": ["SentenceTransformer", "CrossEncoder"],
}
_NORMALIZE: _Allowed = {name: ["sentence_embedding"] for name in ("module_input_name", "module_output_name")}


@dataclass(frozen=True)
class SentenceConfig:
    pooling: dict[str, Any] | None = None
    """The `head` section."""
    text: dict[str, Any] = field(default_factory=dict)
    activation: str | None = None


def read_sentence_config(repository: Repository) -> SentenceConfig:
    modules = _modules(repository)
    if not modules:
        return SentenceConfig()
    file = next(filter(repository.file, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0])
    transformer = _settings(repository, file, _TRANSFORMER)
    model = _settings(repository, "config_sentence_transformers.json", _MODEL)
    prompts, default = model.get("prompts") or {}, model.get("default_prompt_name")
    has_prompts = any(prompts.values())
    text = {
        "truncate": transformer.get("max_seq_length"),
        "lowercase": transformer.get("do_lower_case") or None,
        "prompts": prompts if has_prompts else None,
        "default_prompt": default if has_prompts else None,
    }
    if "Pooling" not in modules:
        return SentenceConfig(None, text, model.get("activation_fn"))
    if "Normalize" in modules:
        _settings(repository, f"{modules['Normalize']}/config.json", _NORMALIZE)
    pool = _pool(repository, f"{modules['Pooling']}/config.json", has_prompts)
    return SentenceConfig({"kind": "pooling", "pool": pool, "normalize": "Normalize" in modules}, text)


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


def _modules(repository: Repository) -> dict[str, str]:
    """Each module's folder, by its class."""
    modules: dict[str, str] = {}
    for at, module in enumerate(repository.json("modules.json", list)):
        kind, folder = str(module["type"]), PurePosixPath(module["path"])
        name = kind.rpartition(".")[2]
        if not kind.startswith("sentence_transformers.") or _ORDER[at : at + 1] != [name]:
            raise InputError(
                f"the sentence-transformers module `{kind}` is not modelled as module {at}",
                "blockc has Transformer, Pooling and Normalize, in turn; --head none imports the first alone",
            )
        if folder.is_absolute() or ".." in folder.parts or (name == "Transformer" and folder.parts):
            cause = f"modules.json puts `{name}` in `{folder}`"
            raise InputError(cause, "save the model anew with sentence-transformers")
        modules[name] = str(folder)
    return modules


def _settings(repository: Repository, file: str, allowed: _Allowed) -> dict[str, Any]:
    settings: dict[str, Any] = repository.json(file)
    for key, value in settings.items():
        if value and (values := allowed.get(key, [])) is not None and value not in values:
            cause = f"`{key}: {json.dumps(value)[:80]}` in {file} is not modelled"
            raise InputError(cause, "--head none imports the Transformer alone")
    return settings


def _pool(repository: Repository, file: str, has_prompts: bool) -> str:
    if not (settings := repository.json(file)):
        raise InputError(f"{repository.name} lacks {file}, which says how it pools", "copy the whole folder")
    prefix = "pooling_mode_"
    old = [key.removeprefix(prefix) for key, on in settings.items() if on and key.startswith(prefix)]
    stated = settings.get("pooling_mode") or [_OLD_POOLS.get(mode, mode) for mode in old] or "mean"
    mode = stated if isinstance(stated, str) else " + ".join(stated)
    if mode not in _POOLS:
        cause = f"the pooling mode `{mode}` in {file} is not modelled"
        raise InputError(cause, "blockc has cls, mean and lasttoken")
    if has_prompts and settings.get("include_prompt") is False:
        cause = f"`include_prompt: false` in {file} is not modelled"
        raise InputError(cause, "blockc pools the prompt's tokens too")
    return _POOLS[mode]
