"""What all of transformers' configs have in common, and the functions that family files may call."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NoReturn

from blockc.errors import InputError, listing
from blockc.spec.model import HeadKind

ARCHITECTURES: dict[str, HeadKind | None] = {
    "ForCausalLM": HeadKind.LANGUAGE_MODEL,
    "LMHeadModel": HeadKind.LANGUAGE_MODEL,
    "ForConditionalGeneration": HeadKind.LANGUAGE_MODEL,
    "ForImageClassification": HeadKind.SEQUENCE_CLASSIFICATION,
    "ForSequenceClassification": HeadKind.SEQUENCE_CLASSIFICATION,
    "ForTokenClassification": HeadKind.TOKEN_CLASSIFICATION,
    "ForQuestionAnswering": HeadKind.QUESTION_ANSWERING,
    # Such a checkpoint is published as a base for other heads.
    "ForMaskedLM": None,
    "ForPreTraining": None,
    "Model": None,
}
"""Keyed by the ending of the model's class name. The first match wins."""

REQUIRED: dict[str, list[object]] = {
    "add_cross_attention": [False],
    "auto_map": [],  # the model comes with code of its own
    "is_decoder": [False],
    "is_encoder_decoder": [False],
    "pruned_heads": [{}],
    "quantization_config": [],
}

# Bookkeeping, training, the choice of kernels, preferences for generation, and what import reads itself.
_HARMLESS = """
    _* *_token_id *_token_ids *dropout* *_pdrop *_version initializer_* output_* unsloth_* transformers*
    architectures attn_implementation cache_implementation chunk_size_feed_forward dtype finetuning_task
    gradient_checkpointing id2label label2id model_type name_or_path num_labels prefix problem_type
    return_dict sbert_ce_default_activation_function sentence_transformers task_specific_params
    tf_legacy_loss tie_encoder_decoder tie_word_embeddings tokenizer_class torch_dtype torchscript
    use_bfloat16 use_cache
    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping *no_repeat_ngram_size
    length_penalty max_length min_length num_beam_groups num_beams num_return_sequences remove_invalid_values
    repetition_penalty return_dict_in_generate suppress_tokens temperature top_k top_p typical_p
"""

_LONGEST_QUOTE = 120
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
_ACTIVATIONS: dict[str, tuple[str, str | None]] = {
    **dict.fromkeys(("gelu", "gelu_python"), ("gelu", "geglu")),
    **dict.fromkeys(_TANH_GELUS, ("gelu_tanh", "geglu_tanh")),
    **dict.fromkeys(("silu", "swish"), ("silu", "swiglu")),
    "relu": ("relu", "reglu"),
    "quick_gelu": ("quick_gelu", None),
    "tanh": ("tanh", None),
}
# For each kind of rotary scaling, the keys that it reads or that cannot matter within the accepted lengths.
_SCALING_KEYS = {
    "default": "",
    "linear": "factor",
    "dynamic": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate finetuned",
    "longrope": "factor attention_factor short_factor long_factor",
}
_ROTARY_KEYS = "rope_type type rope_theta partial_rotary_factor original_max_position_embeddings"


def is_harmless(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _HARMLESS.split())


def _refuse(setting: str, known: Sequence[str] = ()) -> InputError:
    remedy = f"blockc computes {listing(known)}" if known else "blockc has nothing that computes it"
    return InputError(f"{setting} in config.json is not modelled", remedy)


def _activation(name: str, gated: bool) -> str:
    known = {theirs: ours for theirs, forms in _ACTIVATIONS.items() if (ours := forms[gated])}
    if name not in known:
        raise _refuse(f"the activation `{name}`", list(known))
    return known[name]


def unmodelled(setting: str) -> NoReturn:
    raise _refuse(setting)


def quoted(key: str, value: object) -> str:
    """A setting for a message. A long value is left out, since a part of it could mislead."""
    text = json.dumps(value)
    return f"`{key}: {text}`" if len(text) <= _LONGEST_QUOTE else f"`{key}`"


def is_sliding(layer_types: Sequence[str] | None, layer: int, otherwise: bool) -> bool:
    """Older configs have no `layer_types`, and imply it from other settings."""
    known = ("full_attention", "sliding_attention")
    if layer_types and layer_types[layer] not in known:
        raise _refuse(f"`{layer_types[layer]}` among the `layer_types`", known)
    return layer_types[layer] == "sliding_attention" if layer_types else bool(otherwise)


def rotary(
    parameters: Mapping[str, Any] | None,
    base: float,
    context: int,
    fraction: float | None = None,
    original: int | None = None,
    renamed: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """`positions`, from `rope_parameters` or the older `rope_scaling`.

    `base` and `fraction` apply unless `parameters` states them. Without `fraction`, whole heads are rotated.
    """
    given = {key: value for key, value in (parameters or {}).items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    kind = (renamed or {}).get(kind, kind)
    if kind not in _SCALING_KEYS:
        raise _refuse(f"the rotary scaling `{kind}`", list(_SCALING_KEYS))
    if key := min(given.keys() - f"{_ROTARY_KEYS} {_SCALING_KEYS[kind]}".split(), default=None):
        raise _refuse(f"{quoted(key, given[key])} among the rotary parameters")
    if fraction is None and given.get("partial_rotary_factor", 1) != 1:
        raise _refuse("for this family, `partial_rotary_factor`")
    original = original or given.get("original_max_position_embeddings", context)
    return {
        "kind": "rotary",
        "base": given.get("rope_theta", base),
        "fraction": given.get("partial_rotary_factor", fraction),
        "scaling": None if kind == "default" else _scaling(kind, given, original, context),
    }


def _scaling(kind: str, given: Mapping[str, Any], original: int, context: int) -> dict[str, Any]:
    if kind == "dynamic":
        return {"kind": kind, "original": context}
    if kind == "linear":
        return {"kind": kind, "factor": given.get("factor")}
    factor = given.get("factor", context / original)
    magnitude = given.get("attention_factor")
    if magnitude is None and (above := given.get("mscale")) and (below := given.get("mscale_all_dim")):
        above, below = (1 + 0.1 * mscale * math.log(max(factor, 1)) for mscale in (above, below))
        magnitude = above / below
    scaling = {
        "kind": kind,
        "factor": factor,
        "original": original,
        "slow": given.get("low_freq_factor") or given.get("beta_slow"),
        "fast": given.get("high_freq_factor") or given.get("beta_fast"),
        "truncate": given.get("truncate"),
        "short": given.get("short_factor"),
        "magnitude": magnitude,
    }
    return {key: value for key, value in scaling.items() if value is not None}


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "plain": partial(_activation, gated=False),
    "gated": partial(_activation, gated=True),
    "is_sliding": is_sliding,
    "rotary": rotary,
    "unmodelled": unmodelled,
}
