"""Faults that exporters and kernels are known to have, planted in the reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from blockc.frontend.weights import Weight
from blockc.frontend.weights.tensors import Filled, Rounded, Scaled
from blockc.kinds import Pairs
from blockc.spec.model import Activation, Attention, AttentionKind, Layer, Placement
from blockc.verify.reference_runner import Reference

_LOOKALIKES = {
    Activation.GELU: Activation.GELU_TANH,
    Activation.GELU_TANH: Activation.GELU,
    Activation.GEGLU: Activation.GEGLU_TANH,
    Activation.GEGLU_TANH: Activation.GEGLU,
    Activation.SWIGLU: Activation.GEGLU,
    Activation.REGLU: Activation.GEGLU,
    Activation.GLU: Activation.SWIGLU,
}


@dataclass(frozen=True)
class Fault:
    name: str
    stage: str | None
    reference: Reference
    mask: Callable[[np.ndarray], np.ndarray] | None = None
    """Maps a probe's attention mask to the mask that the faulty model applies."""


def faults_in(reference: Reference) -> Iterator[Fault]:
    """Each fault lies in a single sublayer of the middle layer, where it is hardest to see."""
    spec, parameters = reference.spec, reference.parameters
    index = len(spec.layers) // 2
    layer, scope = spec.layers[index], f"layers.{index}"
    attention, ffn = layer.attention, layer.ffn

    def stage(part: str) -> str:
        return scope if layer.is_one_stage else f"{scope}.{part}"

    def with_layer(name: str, part: str, new: Layer) -> Fault:
        layers = (*spec.layers[:index], new, *spec.layers[index + 1 :])
        return Fault(name, stage(part), replace(reference, spec=replace(spec, layers=layers)))

    def with_attention(name: str, new: Attention) -> Fault:
        return with_layer(name, "attention", replace(layer, attention=new))

    def with_weights(name: str, weights: dict[str, Weight]) -> Fault:
        return Fault(name, stage("ffn"), replace(reference, parameters={**parameters, **weights}))

    other = _LOOKALIKES.get(ffn.activation, Activation.GELU)
    yield with_layer(
        f"{other} for {ffn.activation}", "ffn", replace(layer, ffn=replace(ffn, activation=other))
    )
    eps = 1e-6 if layer.norm.eps == 1e-5 else 1e-5
    part = "ffn" if layer.placement is Placement.PRE and not attention.input_norm else "attention"
    norm = replace(layer.norm, eps=eps)
    yield with_layer(f"eps {eps:g} for {layer.norm.eps:g}", part, replace(layer, norm=norm))
    if attention.kind is AttentionKind.SOFTMAX:
        yield with_attention("a scale that is 1% off", replace(attention, scale=attention.scale * 1.01))
    if attention.causal:
        yield with_attention("no causal mask", replace(attention, causal=False))
    if attention.window:
        yield with_attention("a window that is one too wide", replace(attention, window=attention.window + 1))
    if attention.softcap:
        yield with_attention("no soft cap", replace(attention, softcap=None))
    if attention.alibi:
        yield with_attention("no ALiBi", replace(attention, alibi=False))
    if bias := attention.relative_bias:
        farther = replace(bias, distance=2 * bias.distance)
        yield with_attention("buckets for twice the distance", replace(attention, relative_bias=farther))
    if rope := attention.rotary:
        pairs = next(each for each in Pairs if each is not rope.pairs)
        yield with_attention(
            f"rotary pairs as {pairs}", replace(attention, rotary=replace(rope, pairs=pairs))
        )
        coarse = replace(rope, frequencies=tuple(torch.tensor(rope.frequencies).bfloat16().tolist()))
        yield with_attention("rotary frequencies in bf16", replace(attention, rotary=coarse))

    mlp = f"{scope}.ffn.experts.0" if ffn.experts else f"{scope}.ffn"
    gate, up, down = (f"{mlp}.{name}.weight" for name in ("gate", "up", "down"))
    if (last_bias := f"{mlp}.down.bias") in parameters:
        yield with_weights("a dropped bias", {last_bias: Filled(parameters[last_bias].shape, 0.0)})
    if (gain := f"{scope}.ffn.layer_scale.weight") in parameters:
        yield with_weights("no LayerScale", {gain: Filled(parameters[gain].shape, 1.0)})
    if gate in parameters:
        yield with_weights("gate and up swapped", {gate: parameters[up], up: parameters[gate]})
    yield with_weights("a matrix that is 0.1% too large", {down: Scaled(parameters[down], 1.001)})
    if not (rounded := Rounded(parameters[down], torch.bfloat16, down)).load().equal(parameters[down].load()):
        yield with_weights("a matrix rounded to bf16", {down: rounded})
    if not spec.patches:
        yield Fault("a dropped mask", None, reference, np.ones_like)
        yield Fault("one padded token taken for real", None, reference, _unmask_first_padding)


def _unmask_first_padding(real: np.ndarray) -> np.ndarray:
    return np.asarray(real | ((~real).cumsum(axis=1) == 1))
