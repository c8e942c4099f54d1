"""Holds a runner that chooses tokens itself to the host's choices."""

import numpy as np

from blockc.backends.runner import DEVICE_PASSES, Sampler
from blockc.errors import CheckError
from blockc.runtime.decoder import Decoder
from blockc.runtime.sampling import Draw

_REMEDY = "upgrade the runtime and any driver, or use another --target"
_FLAT = 1e30
"""A temperature at which the uniform number alone decides."""


def check_sampler(sampler: Sampler, vocab: int) -> None:
    """Raises `CheckError` unless it chooses the host's token in each way of sampling."""
    draws = [
        Draw(),
        Draw(1.0, 0, 1.0, 0.37),
        Draw(0.7, 5, 1.0, 0.93),
        Draw(1.3, 0, 0.8, 0.81),
        Draw(1, 40, 0.9, 0.6),
    ]
    logits = 3 * np.random.default_rng(0).standard_normal((len(draws), vocab), np.float32)
    found = sampler.choose(logits, np.array(draws, np.float64)).tolist()
    if found != (expected := [draw.choose(row) for draw, row in zip(draws, logits, strict=True)]):
        cause = f"on this machine the engine chooses the tokens {found}, where the host chooses {expected}"
        raise CheckError(cause, _REMEDY)


def check_sampling_steps(decoder: Decoder, vocab: int) -> None:
    """A step that chooses its token is another call, and another CUDA graph, than one that gives logits.

    Two calls may round differently, so the draws are those for which rounding matters least.
    """
    cache = decoder.new_cache(1, np.zeros(1, np.int64), [np.zeros(1, np.int64)])
    for step, uniform in enumerate(np.linspace(0.1, 0.9, DEVICE_PASSES + 1).tolist()):
        tokens = [[int(uniform * vocab)]]
        draw = Draw(_FLAT, 0, 1.0, uniform) if step % 2 else Draw()
        (logits,) = cache.extend(tokens)
        cache.clear(0)
        (found,) = cache.choose(tokens, [draw])
        cache.clear(0)
        expected = draw.choose(logits)
        if draw.temperature:
            is_near = abs(found - expected) <= 1 + vocab // 1000
        else:
            is_near = 0 <= found < vocab and logits[expected] - logits[found] <= 0.02 * np.ptp(logits)
        if not is_near:
            cause = f"on this machine a step chooses the token {found}, where the host chooses {expected}"
            raise CheckError(cause, _REMEDY)
