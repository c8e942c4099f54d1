"""The least time that some work can take on a machine."""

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
    """Which limit binds, and the time at it. A step computes one token a row, on a cache of `length`."""
    shapes, stored = parameter_shapes(spec), manifest.quantization.matrices if manifest.quantization else {}
    tokens, parts = 1 if is_step else length, costs(spec, DType.FP32, length)
    flops = sum(each.flops for each in parts if not (spec.generates and each.scope == "head"))
    flops += sum(each.flops // length for each in parts if spec.generates and each.scope == "head")
    if is_step:
        flops = sum(each.flops // length for each in parts if not each.scope.startswith("encoder."))
    narrow, read = 0.0, float(batch * sum(each.cache_bytes for each in parts) if is_step else 0)
    for name, shape in shapes.items():
        if "embeddings." in name or (is_step and name.startswith("encoder.")):
            continue
        count, share = math.prod(shape), _share_of_tokens(spec, name)
        size = (
            stored[name].format["bits"] / 8 + 4 / (stored[name].format["block"] or shape[1])
            if name in stored
            else 4
        )
        read += count * size * min(1, share * batch * tokens)
        if name in stored and manifest.rounds_activations:
            narrow += 2 * count * share * (1 if name.startswith("head.") else tokens)
    computing = batch * (narrow / limits.int8_flops + max(0, flops - narrow) / limits.fp32_flops)
    reading = read / limits.bytes_per_second
    return ("compute", computing) if computing > reading else ("memory", reading)


def _share_of_tokens(spec: Spec, parameter: str) -> float:
    experts = spec.layers[int(parameter.split(".")[1])].ffn.experts if ".experts." in parameter else None
    return experts.top_k / experts.count if experts else 1.0
