"""Random, unpadded inputs of a given size, to warm an engine up or to time it."""

import numpy as np

from blockc.backends.runner import Tensors
from blockc.bundle.signature import MEMORY, SEQUENCE, Signature, sized
from blockc.errors import InputError
from blockc.runtime.arguments import whole_number
from blockc.runtime.inputs import prepare_inputs

_DEFAULT_LENGTH = 128
_MAX_TOKENS = 2**20


def sample_inputs(signature: Signature, batch: int, length: int | None, generates: bool) -> Tensors:
    limit = signature.max_sequence - (1 if generates else 0)
    if not limit or (not signature.masks and length not in (None, limit)):
        cause = f"an image is {limit} tokens" if limit else "this decoder has no room for a further token"
        raise InputError(cause, "give no length" if limit else "compile with a higher `limits.sequence`")
    default = min(_DEFAULT_LENGTH, limit, max(1, _MAX_TOKENS // batch))
    length = default if length is None else whole_number("length", length)
    if not 0 < length <= limit or batch * length > _MAX_TOKENS:
        remedy = f"give rows of up to {limit}, and {_MAX_TOKENS:,} in all"
        raise InputError(f"{batch} rows of {length} tokens are too many", remedy)
    sizes = {"batch": batch, SEQUENCE: length, MEMORY: min(length, signature.limit(MEMORY))}
    rng = np.random.default_rng(0)
    given: dict[str, np.ndarray] = {}
    for name in signature.mains.values() or ["pixel_values"]:
        spec = signature.inputs[name]
        if spec.below:
            given[name] = rng.integers(spec.below, size=sized(spec.shape, sizes))
        else:
            given[name] = rng.standard_normal(sized(spec.shape, sizes), np.float32)
    return prepare_inputs(signature, given)
