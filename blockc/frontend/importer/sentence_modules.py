"""The modules that follow the Transformer in sentence-transformers' modules.json, as a spec's `head`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from blockc.errors import InputError, listing
from blockc.frontend.hub.repository import Repository
from blockc.frontend.importer.conventions import quoted
from blockc.frontend.importer.layers import Section
from blockc.spec.model import HeadKind
from blockc.spec.parameters import dense_names

Allowed = dict[str, list[object] | None]
"""The values that each key of a file may have besides an empty value. None admits any value."""

ALONE = "--head none imports the Transformer alone"
_EMBEDDING = "sentence_embedding"
_POOLS = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_OLD_POOLS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_LAYER_NORM = {"kind": "layer", "eps": 1e-5, "bias": True}
_ON_THE_EMBEDDING: Allowed = {"module_input_name": [_EMBEDDING], "module_output_name": [_EMBEDDING]}
_DENSE: Allowed = {
    **dict.fromkeys(("in_features", "out_features", "bias", "activation_function", "use_residual")),
    **_ON_THE_EMBEDDING,
    "module_output_name": [_EMBEDDING, "scores"],
}
_SPLADE: Allowed = {
    **dict.fromkeys(("embedding_dimension", "word_embedding_dimension", "chunk_size")),
    "pooling_strategy": ["max"],
    "activation_function": ["relu"],
}
_LOGIT_SCORE: Allowed = {
    "true_token_id": None,
    "false_token_id": None,
    "module_input_name": ["causal_logits"],
}


class Module(NamedTuple):
    name: str
    folder: str

    @property
    def config(self) -> str:
        return f"{self.folder}/config.json"


@dataclass
class ModuleHead:
    kind: HeadKind
    keys: Section
    """Of the section `head`. With `is_whole`, these are all; otherwise the family gives the others."""
    is_whole: bool = False
    map: dict[str, str] = field(default_factory=dict)
    """The layout's lines for the modules' own weights."""
    folders: list[str] = field(default_factory=list)

    def read_from(self, module: Module, **names: str) -> None:
        self.folders.append(module.folder)
        self.map |= {f"head.{ours}": f"{module.folder}.{theirs}" for theirs, ours in names.items()}


def read_modules(repository: Repository) -> list[Module]:
    modules = []
    for at, module in enumerate(repository.json("modules.json", list)):
        kind, folder = str(module["type"]), PurePosixPath(module["path"])
        name = kind.rpartition(".")[2]
        if not kind.startswith("sentence_transformers.") or (
            not at and name not in ("Transformer", "MLMTransformer")
        ):
            raise _unmodelled(kind, at)
        if folder.is_absolute() or ".." in folder.parts or (not at and folder.parts):
            cause = f"modules.json puts `{name}` in `{folder}`"
            raise InputError(cause, "save the model anew with sentence-transformers")
        modules.append(Module(name, str(folder)))
    return modules


def read_settings(repository: Repository, file: str, allowed: Allowed) -> dict[str, Any]:
    settings: dict[str, Any] = repository.json(file)
    for key, value in settings.items():
        if value and (values := allowed.get(key, [])) is not None and value not in values:
            raise InputError(
                f"{quoted(key, value)} in {file} is not modelled",
                f"remove it, if you can do without; {ALONE}",
            )
    return settings


def module_head(repository: Repository, modules: Sequence[Module]) -> ModuleHead | None:
    """None if the Transformer is the only module."""
    if len(modules) < 2:
        return None
    first = modules[1]
    if first.name == "Pooling":
        head = ModuleHead(HeadKind.POOLING, _pooling(repository, first) | {"normalize": False}, is_whole=True)
    elif first.name == "SpladePooling":
        read_settings(repository, first.config, _SPLADE)
        head = ModuleHead(HeadKind.SPLADE, {})
    elif first.name == "LogitScore":
        tokens = read_settings(repository, first.config, _LOGIT_SCORE)
        head = ModuleHead(
            HeadKind.YES_NO, {"yes_token": tokens["true_token_id"], "no_token": tokens.get("false_token_id")}
        )
    else:
        raise _unmodelled(first.name, 1)
    for at, module in enumerate(modules[2:], start=2):
        if module.name != "Dropout" and not _try_appending(repository, head, module):
            raise _unmodelled(module.name, at)
    return head


def _try_appending(repository: Repository, head: ModuleHead, module: Module) -> bool:
    """Adds the module to the head's end. False if a head has no such place; the head is then spoilt."""
    keys = head.keys
    if head.kind is not HeadKind.POOLING or keys["normalize"]:
        return False
    chain = keys.get("dense", [])
    if module.name == "Normalize":
        read_settings(repository, module.config, _ON_THE_EMBEDDING)
        keys["normalize"] = True
        return True
    if module.name == "LayerNorm":
        owner, key = (chain[-1], "norm") if chain else (keys, "input_norm")
        head.read_from(module, norm=dense_names(len(chain) - 1)[2] if chain else key)
        is_free = key not in owner
        owner[key] = _LAYER_NORM
        return is_free
    if module.name != "Dense":
        return False
    settings = read_settings(repository, module.config, _DENSE)
    dense = _dense(settings, module)
    if settings.get("module_output_name") == "scores":
        head.kind = HeadKind.SEQUENCE_CLASSIFICATION
        keys |= {"normalize": None, "labels": dense["size"], "bias": dense.get("bias")}
        head.read_from(module, linear="output")
        return dense.keys() <= {"size", "bias"}
    product, residual, _ = dense_names(len(chain))
    is_projected = "residual" in dense and settings["in_features"] != dense["size"]
    head.read_from(module, linear=product, **({"residual": residual} if is_projected else {}))
    keys["dense"] = [*chain, dense]
    return True


def _dense(settings: dict[str, Any], module: Module) -> Section:
    stated = str(settings.get("activation_function", "torch.nn.Tanh"))
    if not stated.startswith("torch.") or (name := stated.rpartition(".")[2]) not in _ACTIVATIONS:
        cause = f"the activation `{stated}` in {module.config} is not modelled"
        raise InputError(cause, f"blockc has {listing(_ACTIVATIONS)}")
    dense = {"size": settings["out_features"], "activation": _ACTIVATIONS[name]}
    dense |= {
        "bias": None if settings.get("bias", True) else False,
        "residual": settings.get("use_residual") or None,
    }
    return {key: value for key, value in dense.items() if value is not None}


def _pooling(repository: Repository, module: Module) -> Section:
    if not (settings := repository.json(file := module.config)):
        raise InputError(f"{repository.name} lacks {file}, which says how it pools", "copy the whole folder")
    prefix = "pooling_mode_"
    old = [key.removeprefix(prefix) for key, on in settings.items() if on and key.startswith(prefix)]
    stated = settings.get("pooling_mode") or [_OLD_POOLS.get(mode, mode) for mode in old] or "mean"
    mode = stated if isinstance(stated, str) else " + ".join(stated)
    if mode not in _POOLS:
        raise InputError(
            f"the pooling mode `{mode}` in {file} is not modelled", f"blockc has {listing(_POOLS)}"
        )
    skips_prompt = settings.get("include_prompt") is False and mode != "lasttoken"
    return {"pool": _POOLS[mode], "include_prompt": False if skips_prompt else None}


def _unmodelled(kind: str, at: int) -> InputError:
    return InputError(
        f"the sentence-transformers module `{kind}` is not modelled as module {at}",
        "after the Transformer, blockc has SpladePooling, LogitScore, or Pooling with any Dense and "
        f"LayerNorm modules and a last Normalize; {ALONE}",
    )
