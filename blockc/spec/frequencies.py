"""What `base` and `scaling` mean: the frequency of each pair of channels."""

import math

from blockc.kinds import Pairs
from blockc.spec.model import RopeFrequencies, ScalingKind
from blockc.spec.schema import ScalingSection

# Turns over the original context, as published with Llama 3.1 and in YaRN (arXiv 2309.00071).
_SLOW_AND_FAST = {ScalingKind.LLAMA3: (1.0, 4.0), ScalingKind.YARN: (1.0, 32.0)}


def slow_and_fast(scaling: ScalingSection) -> tuple[float, float]:
    slow, fast = _SLOW_AND_FAST[scaling.kind]
    return scaling.slow or slow, scaling.fast or fast


def make_rope(size: int, base: float, pairs: Pairs, scaling: ScalingSection | None = None) -> RopeFrequencies:
    """`scaling` must hold the keys that its kind needs."""
    unscaled = [base ** (-channel / size) for channel in range(0, size, 2)]
    if scaling is None:
        return RopeFrequencies(tuple(unscaled), pairs)
    factor = scaling.factor or 1.0
    original = scaling.original or 1
    magnitude = 1.0
    match scaling.kind:
        case ScalingKind.LINEAR:
            scaled = [frequency / factor for frequency in unscaled]
        case ScalingKind.DYNAMIC:  # scales only beyond the original context, and such lengths are refused
            scaled = unscaled
        case ScalingKind.LONGROPE:
            scaled = [frequency / own for frequency, own in zip(unscaled, scaling.short or (), strict=True)]
            magnitude = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
        case ScalingKind.LLAMA3:
            slow, fast = slow_and_fast(scaling)
            scaled = [_blend(f, factor, _ramp(f * original / math.tau, fast, slow)) for f in unscaled]
        case ScalingKind.YARN:
            turns = slow_and_fast(scaling)
            last, first = (size / 2 * math.log(original / (n * math.tau), base) for n in turns)
            if scaling.truncate is not False:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, size - 1)
            scaled = [_blend(each, factor, _ramp(pair, first, last)) for pair, each in enumerate(unscaled)]
            magnitude = 1 + 0.1 * math.log(max(factor, 1))
    return RopeFrequencies(tuple(scaled), pairs, scaling.magnitude or magnitude)


def _ramp(x: float, zero_at: float, one_at: float) -> float:
    if zero_at == one_at:
        return float(x > zero_at)
    return min(1.0, max(0.0, (x - zero_at) / (one_at - zero_at)))


def _blend(frequency: float, factor: float, share_scaled: float) -> float:
    return frequency * (1 - share_scaled + share_scaled / factor)
