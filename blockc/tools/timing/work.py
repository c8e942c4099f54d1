"""A roofline model: the least time that a call can take on a machine."""

import math
from typing import Literal

from blockc.bundle.manifest import Manifest
from blockc.dtypes import DType
from blockc.spec import Spec, parameter_shapes
from blockc.spec.costs import costs
from blockc.tools.timing.limits import Limits


def least_seconds(
    spec: Spec, manifest: Manifest, limits: Limits, batch: int, length: int, is_step: bool
) -> tuple[Literal["compute", "memory"], float]:
    """The binding limit, and the time at that limit. A decode step adds a token to `length` cached ones."""
    stages = costs(spec, DType.FP32, length)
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
        bytes_each = scheme["bits"] / 8 + 4 / (scheme["block"] or shape[1]) if scheme else 4
        bytes_read += count * bytes_each * min(1, share * batch * tokens)
        if scheme and manifest.rounds_activations:
            int8_flops += 2 * count * share * (1 if name.startswith("head.") else tokens)
    computing = batch * (int8_flops / limits.int8_flops + max(0, flops - int8_flops) / limits.fp32_flops)
    reading = bytes_read / limits.bytes_per_second
    return ("compute", computing) if computing > reading else ("memory", reading)


def _share_of_tokens(spec: Spec, parameter: str) -> float:
    if spec.encoder and parameter.startswith("encoder."):
        return _share_of_tokens(spec.encoder, parameter.removeprefix("encoder."))
    experts = spec.layers[int(parameter.split(".")[1])].ffn.experts if ".experts." in parameter else None
    return experts.top_k / experts.count if experts else 1.0
