"""Runs the model in transformers, on its real weights, and compares the spec that was written for it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from blockc.driver.capacity import available_memory
from blockc.driver.describe import signature_for
from blockc.errors import CheckError, InputError, Problem, listing
from blockc.frontend.hub.library import quiet_transformers, transformers_config
from blockc.frontend.weights import Weights
from blockc.frontend.weights.checkpoint import read_checkpoint
from blockc.progress import silent
from blockc.spec import Spec, SpecFile, parameter_count
from blockc.spec.model import HeadKind
from blockc.verify.against import THEY_MATCH, Inconclusive, comparable_rows, compare_recordings
from blockc.verify.golden import record
from blockc.verify.probes import brief_probes

# A larger model would take minutes, and its later layers show little that the first do not.
_MAX_BYTES = 2**33
_CLASSES = {
    HeadKind.LANGUAGE_MODEL: "AutoModelForCausalLM",
    HeadKind.SEQUENCE_CLASSIFICATION: "AutoModelForSequenceClassification",
    HeadKind.TOKEN_CLASSIFICATION: "AutoModelForTokenClassification",
    HeadKind.QUESTION_ANSWERING: "AutoModelForQuestionAnswering",
    HeadKind.MASKED_LANGUAGE_MODEL: "AutoModelForMaskedLM",
}
_LAYER_COUNTS = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers")
_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)\.")


class Unproved(Exception):
    """transformers cannot give a verdict either way."""


@dataclass(frozen=True)
class Oracle:
    """How transformers is to build the model."""

    config: Mapping[str, Any]
    classes: Mapping[Any, str]
    """By head, for those that no `AutoModel` class gives."""
    prefix: str
    """What stands before the model's tensors, in a checkpoint that holds more."""
    ignored_settings: list[str]


def prove(
    with_layers: Callable[[int], SpecFile],
    whole: SpecFile,
    weights: Weights,
    oracle: Oracle,
) -> dict[str, object]:
    """The content of the spec's `proof`. `with_layers(n)` gives the spec cut to at most n layers.

    Raises:
        CheckError: The spec computes something else.
        Unproved: transformers gives no verdict. The message says why.
    """
    layers = _layers_that_fit(whole.spec)
    while True:
        try:
            return _compare(with_layers(layers), weights, oracle)
        except Inconclusive:
            if layers == 1:
                raise Unproved("the model amplifies rounding too much") from None
            layers //= 2  # fewer layers amplify less


def _layers_that_fit(spec: Spec) -> int:
    in_layers = sum(parameter_count(spec, under=f"{prefix}layers.") for prefix in spec.stacks)
    room = min(_MAX_BYTES, available_memory() // 3) / 4 - (parameter_count(spec) - in_layers)
    return min(spec.depth, max(1, int(spec.depth * room / in_layers)))


def _compare(file: SpecFile, weights: Weights, oracle: Oracle) -> dict[str, object]:
    spec = file.spec
    signature = signature_for(spec, weights.parameters)
    with quiet_transformers() as transformers:
        try:
            model = _load(transformers, file, weights, oracle)
            probes = brief_probes(spec, signature, _omitted_window(spec, model.config))
            golden = record(model, comparable_rows(spec, probes), signature)
        except (Unproved, MemoryError):
            raise
        except Exception as error:  # transformers has no error type for a model that fails to build or run
            reason = error.problems[0].cause if isinstance(error, InputError) else repr(error)
            raise Unproved(f"transformers cannot run it: {reason[:300]}") from None
    golden = [replace(each, subject="transformers' model") for each in golden]
    try:
        comparison = compare_recordings(file, weights.parameters, golden, silent, fp32_angles=True)
    except Inconclusive:
        raise
    except CheckError as error:
        (problem,) = error.problems
        raise CheckError(
            [Problem(problem.cause, _remedy(problem, weights, oracle.ignored_settings))]
        ) from None
    return {
        "layers": spec.depth,
        "tokens": comparison.longest,
        "head": bool(spec.head and spec.head.result in comparison.outputs),
    }


def _omitted_window(spec: Spec, config: Any) -> int:
    """A sliding window that transformers may apply and the spec lacks, or else 0."""
    window = getattr(config, "sliding_window", None) or 0
    has_window = any(layer.attention.window for layer in spec.layers)
    return 0 if has_window or window >= spec.limits.sequence else window


def _remedy(problem: Problem, weights: Weights, ignored_settings: list[str]) -> str:
    suspects = [f"the layout ignores {listing(weights.ignored)}"] if weights.ignored else []
    if ignored_settings:
        suspects.append(f"--ignore was given {listing(ignored_settings)}")
    if not suspects or problem.remedy.startswith(THEY_MATCH):
        return problem.remedy
    return (
        f"{', and '.join(suspects)}. If the model uses that, the spec needs a part for it, "
        f"or else blockc cannot compile this model. Otherwise: {problem.remedy}"
    )


def _load(transformers: Any, file: SpecFile, weights: Weights, oracle: Oracle) -> Any:
    """blockc's own reader supplies the tensors, so transformers opens no file."""
    assert weights.source
    spec, settings = file.spec, oracle.config
    if (config := transformers_config(transformers, settings)) is None:
        raise Unproved(f"transformers has no `{settings['model_type']}`")
    layers = spec.depth
    for name in _LAYER_COUNTS:
        if hasattr(config, name) and getattr(config, name) > layers:
            setattr(config, name, layers)
    if all(layer.attention.causal for layer in spec.layers) and not spec.encoder:
        config.pad_token_id = None  # or else a classifier would skip a last token that happens to be this id
    tensors = {
        name.removeprefix(oracle.prefix): stored.load()
        for name, stored in read_checkpoint(weights.source, file.written.weights.key).items()
        if stored.is_float and not ((match := _LAYER_NUMBER.search(name)) and int(match[1]) >= layers)
    }
    kind = _model_class(transformers, spec, config, oracle)
    with torch.random.fork_rng(devices=[]):  # transformers draws the parameters that the checkpoint lacks
        # The default attention kernel leaves out soft caps.
        model, loading = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    if missing := sorted(name for name in loading["missing_keys"] if "pooler" not in name):
        raise Unproved(f"transformers does not find {listing(missing)} in the checkpoint")
    return model


def _model_class(transformers: Any, spec: Spec, config: Any, oracle: Oracle) -> Any:
    head = spec.head.kind if spec.head else "none"
    if name := oracle.classes.get(head) or (head is HeadKind.POOLING and oracle.classes.get("none")):
        kind = getattr(transformers, name, None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            raise Unproved(f"transformers has no model class `{name}`")
        return kind
    auto = getattr(transformers, _auto_class(spec))
    with torch.device("meta"):
        return type(auto.from_config(config, trust_remote_code=False, attn_implementation="eager"))


def _auto_class(spec: Spec) -> str:
    kind = spec.head.kind if spec.head else HeadKind.POOLING
    if spec.encoder:  # transformers' classifier takes one sequence for both stacks; the probes draw two
        return "AutoModelForSeq2SeqLM" if kind is HeadKind.LANGUAGE_MODEL else "AutoModel"
    if spec.patches and kind is HeadKind.SEQUENCE_CLASSIFICATION:
        return "AutoModelForImageClassification"
    return _CLASSES.get(kind, "AutoModel")
