"""A roofline model: the least time that a call can take on a machine."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from blockc.backends import backend_of
from blockc.bundle.folder import Bundle
from blockc.dtypes import DType
from blockc.spec import Spec, parameter_shapes
from blockc.spec.costs import costs
from blockc.tools.timing.limits import Limits


def least_seconds(
    spec: Spec, bundle: Bundle, limits: Limits, batch: int, length: int, is_step: bool
) -> tuple[Literal["compute", "memory"], float]:
    """The binding limit, and the time at that limit. A decode step adds a token to `length` cached ones."""
    manifest = bundle.manifest
    types = backend_of(manifest.target).working_types(bundle)
    stages = costs(spec, types.attention, length)
    if is_step:
        flops = sum(each.flops // length for each in stages if not each.scope.startswith("encoder."))
    else:  # a decoder runs its head on the last token only
        flops = sum(x.flops // length if spec.generates and x.scope == "head" else x.flops for x in stages)
    tokens = 1 if is_step else length
    quantized = manifest.quantization.matrices if manifest.quantization else {}
    bytes_read = float(batch * sum(each.cache_bytes for each in stages) if is_step else 0)
    int8_flops = 0.0
    for name, shape in parameter_shapes(spec).items():
        if "embeddings." in name or (is_step and name.startswith("encoder.")):
            continue
        count = math.prod(shape)
        share = _share_of_tokens(spec, name)
        scheme = quantized[name].format if name in quantized else None
        bytes_each = _bytes_per_weight(scheme, shape[1]) if scheme else types.weights.itemsize
        bytes_read += count * bytes_each * min(1, share * batch * tokens)
        if scheme and manifest.rounds_activations:
            int8_flops += 2 * count * share * (1 if name.startswith("head.") else tokens)
    float_rate = limits.bf16_flops if types.attention is DType.BF16 else limits.fp32_flops
    computing = batch * (int8_flops / limits.int8_flops + max(0, flops - int8_flops) / float_rate)
    reading = bytes_read / limits.bytes_per_second
    return ("compute", computing) if computing > reading else ("memory", reading)


def _bytes_per_weight(scheme: Mapping[str, Any], inputs: int) -> float:
    scale_bytes = 2 if scheme.get("has_bf16_scales") else 4
    return float(scheme["bits"] / 8 + scale_bytes / (scheme["block"] or inputs))


def _share_of_tokens(spec: Spec, parameter: str) -> float:
    if spec.encoder and parameter.startswith("encoder."):
        return _share_of_tokens(spec.encoder, parameter.removeprefix("encoder."))
    experts = spec.layers[int(parameter.split(".")[1])].ffn.experts if ".experts." in parameter else None
    return experts.top_k / experts.count if experts else 1.0
