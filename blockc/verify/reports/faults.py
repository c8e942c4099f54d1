"""Faults that exporters and kernels are known to have, planted in the reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from blockc.frontend.weights import Weight
from blockc.frontend.weights.tensors import Filled, Rounded, Scaled
from blockc.spec.model import Activation, Attention, AttentionKind, Layer, Pairs, Placement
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
    """From a probe's real tokens to those that the faulty model takes for real."""


def faults_in(reference: Reference) -> Iterator[Fault]:
    """Each lies in one sublayer of the middle layer, where it is as hard to see as such a fault gets."""
    spec, parameters = reference.spec, reference.parameters
    index = len(spec.layers) // 2
    layer, scope = spec.layers[index], f"layers.{index}"
    attention, ffn = layer.attention, layer.ffn

    def stage(part: str) -> str:
        return scope if layer.placement.is_parallel else f"{scope}.{part}"

    def changed(name: str, part: str, new: Layer) -> Fault:
        layers = (*spec.layers[:index], new, *spec.layers[index + 1 :])
        return Fault(name, stage(part), replace(reference, spec=replace(spec, layers=layers)))

    def attending(name: str, new: Attention) -> Fault:
        return changed(name, "attention", replace(layer, attention=new))

    def holding(name: str, part: str, weights: dict[str, Weight]) -> Fault:
        return Fault(name, stage(part), replace(reference, parameters={**parameters, **weights}))

    other = _LOOKALIKES.get(ffn.activation, Activation.GELU)
    yield changed(f"{other} for {ffn.activation}", "ffn", replace(layer, ffn=replace(ffn, activation=other)))
    eps = 1e-6 if layer.norm.eps == 1e-5 else 1e-5
    part = "ffn" if layer.placement is Placement.PRE and not attention.input_norm else "attention"
    yield changed(
        f"eps {eps:g} for {layer.norm.eps:g}", part, replace(layer, norm=replace(layer.norm, eps=eps))
    )
    if attention.kind is AttentionKind.SOFTMAX:
        yield attending("a scale that is 1% off", replace(attention, scale=attention.scale * 1.01))
    if attention.causal:
        yield attending("no causal mask", replace(attention, causal=False))
    if attention.window:
        yield attending("a window that is one too wide", replace(attention, window=attention.window + 1))
    if attention.softcap:
        yield attending("no soft cap", replace(attention, softcap=None))
    if attention.alibi:
        yield attending("no ALiBi", replace(attention, alibi=False))
    if waves := attention.rotary:
        pairs = next(each for each in Pairs if each is not waves.pairs)
        yield attending(f"rotary pairs as {pairs}", replace(attention, rotary=replace(waves, pairs=pairs)))
        coarse = tuple(torch.tensor(waves.frequencies).bfloat16().tolist())
        yield attending(
            "rotary frequencies in bf16", replace(attention, rotary=replace(waves, frequencies=coarse))
        )

    network = f"{scope}.ffn.experts.0" if ffn.experts else f"{scope}.ffn"
    gate, up, down, bias = (
        f"{network}.{name}" for name in ("gate.weight", "up.weight", "down.weight", "down.bias")
    )
    if bias in parameters:
        yield holding("a dropped bias", "ffn", {bias: Filled(parameters[bias].shape, 0.0)})
    if gate in parameters:
        yield holding("gate and up swapped", "ffn", {gate: parameters[up], up: parameters[gate]})
    yield holding("a matrix that is 0.1% too large", "ffn", {down: Scaled(parameters[down], 1.001)})
    if not (rounded := Rounded(parameters[down], torch.bfloat16, down)).load().equal(parameters[down].load()):
        yield holding("a matrix rounded to bf16", "ffn", {down: rounded})
    if not spec.patches:
        yield Fault("a dropped mask", None, reference, lambda real: np.ones_like(real))
        yield Fault("one padded token taken for real", None, reference, _one_more)


def _one_more(real: np.ndarray) -> np.ndarray:
    return np.asarray(real | ((~real).cumsum(axis=1) == 1))
