"""Random, unpadded inputs of a given size, to warm an engine up or to time it."""

import numpy as np

from blockc.backends.runner import Tensors
from blockc.bundle.signature import MEMORY, SEQUENCE, Signature, sized
from blockc.errors import InputError
from blockc.runtime.arguments import whole_number
from blockc.runtime.inputs import prepare_inputs

_USUAL_LENGTH, _MAX_TOKENS = 128, 2**20


def sample_inputs(signature: Signature, batch: int, length: int | None, generates: bool) -> Tensors:
    most = signature.max_sequence - generates
    if not most or (not signature.masks and length not in (None, most)):
        cause = f"an image is {most} tokens" if most else "this decoder has no room for a further token"
        raise InputError(cause, "give no length" if most else "compile with a higher `limits.sequence`")
    usual = min(_USUAL_LENGTH, most, max(1, _MAX_TOKENS // batch))
    length = usual if length is None else whole_number("length", length)
    if not 0 < length <= most or batch * length > _MAX_TOKENS:
        raise InputError(
            f"{batch} rows of {length} tokens are too many",
            f"give rows of up to {most}, and {_MAX_TOKENS:,} in all",
        )
    random, given = np.random.default_rng(0), {}
    for name in signature.mains.values() or ["pixel_values"]:
        spec = signature.inputs[name]
        shape = sized(
            spec.shape, {"batch": batch, SEQUENCE: length, MEMORY: min(length, signature.limit(MEMORY))}
        )
        given[name] = (
            random.integers(spec.below, size=shape)
            if spec.below
            else random.standard_normal(shape, np.float32)
        )
    return prepare_inputs(signature, given)
