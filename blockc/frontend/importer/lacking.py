"""For a model that no shipped family takes: whether a family file could describe it at all."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from blockc.errors import InputError, listing
from blockc.frontend.hub.library import quiet_transformers, transformers_config

# The parts that a spec lacks, by a pattern for the name of a parameter that only such a part has.
_BY_NAME = {
    "state-space or recurrent layers": r"A_log|dt_bias|dt_proj|time_(decay|mix)|recurrent_|lstm|mlstm",
    "multi-head latent attention": r"kv_[ab]_proj",
    "shared experts": r"shared_(expert|mlp)",
    "a bias on the experts' router": r"(router|\.gate)\.(\w+\.)?bias$|e_score_correction|expert_bias",
    "attention sinks": r"\.sinks$",
    "a position bias in two dimensions": r"relative_position_bias_table|rel_pos_[hw]|continuous_position",
    "Transformer-XL's relative attention": r"r_[rw]_bias|pos_bias_[uv]",
    "embeddings for each layer": r"per_layer_|altup",
    "embeddings of a token's place on a page": r"[xyhw]_position_embeddings",
    "pooling by attention": r"head\.probe$",
    "attention to summaries of blocks": r"global_relative_attention_bias",
    "a norm inside a branch": r"(sub|inner_attn|ffn)_(layer_?norm|ln)\b|_sub_norm",
}
_CONVOLUTIONS = (
    torch.nn.Conv1d,
    torch.nn.Conv2d,
    torch.nn.Conv3d,
    torch.nn.ConvTranspose1d,
    torch.nn.ConvTranspose2d,
)
_MAX_LAYERS = 128


def without_a_family(config: Mapping[str, Any], shipped: Sequence[str]) -> InputError:
    cause = f"blockc has no family for the `model_type` `{config['model_type']}`"
    model = _skeleton(config)
    if model is not None and (parts := _lacking_parts(model)):
        return InputError(
            f"{cause}, and no family file can describe it: a spec has no part for {listing(parts)}",
            "choose a model of a shipped family, or run this one with transformers",
        )
    doubt = (
        "its parameters show no part that a spec lacks"
        if model is not None
        else "blockc cannot tell which parts it has, since transformers cannot build it"
    )
    return InputError(
        f"{cause}; {doubt}",
        "if a spec has a key for all that the model's code does, describe it in a family file, and pass that "
        f"with --family. The shipped ones are for {listing(dict.fromkeys(shipped), most=60)}",
    )


def _skeleton(config: Mapping[str, Any]) -> torch.nn.Module | None:
    """The model's modules without weights. A stack deeper than any real one is cut, to bound the cost."""
    try:
        with quiet_transformers() as transformers, torch.device("meta"):
            settings = transformers_config(transformers, _shallow(config))
            model: torch.nn.Module = transformers.AutoModel.from_config(settings, trust_remote_code=False)
    except Exception:  # transformers has no error type for a model that it cannot build
        return None
    return model


def _shallow(config: Mapping[str, Any]) -> dict[str, Any]:
    cut = {key: _shallow(value) if isinstance(value, dict) else value for key, value in config.items()}
    for key, value in cut.items():
        if re.search(r"(^n|^num|coder)_(hidden_)?layers?$", key) and isinstance(value, int):
            cut[key] = min(value, _MAX_LAYERS)
        elif key == "layer_types" and isinstance(value, list):
            cut[key] = value[:_MAX_LAYERS]
    return cut


def _lacking_parts(model: torch.nn.Module) -> list[str]:
    """Each with the name of a parameter that shows it."""
    names = [name for name, _ in model.named_parameters()]
    evidence = {
        part: [name for name in names if re.search(pattern, name)] for part, pattern in _BY_NAME.items()
    }
    modules = dict(model.named_modules())
    convolutions = [name for name, module in modules.items() if isinstance(module, _CONVOLUTIONS)]
    evidence["convolutions"] = [name for name in convolutions if not _cuts_patches(modules[name])]
    evidence["batch norms"] = [
        name for name, module in modules.items() if "BatchNorm" in type(module).__name__
    ]
    return [f"{part} (`{found[0]}`)" for part, found in evidence.items() if found]


def _cuts_patches(convolution: Any) -> bool:
    """Whether it is an image's first layer, which takes a few colour channels in tiles."""
    is_tiled = convolution.kernel_size == convolution.stride and convolution.in_channels <= 4
    return isinstance(convolution, torch.nn.Conv2d) and bool(is_tiled)
