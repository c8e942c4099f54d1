"""Sizes are rounded up to a few buckets, so that shapes recur and a CUDA graph can replay them."""

from typing import NamedTuple

from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import (
    BATCH,
    KEY_BLOCKS,
    KEYS_PER_BLOCK,
    MEMORY,
    READS,
    SEQUENCE,
    TOKENS,
    Entry,
    Signature,
    token_axis,
)

MIN_TOKENS = 16
MIN_LENGTH = 2
"""A row has room for this many tokens, whatever the limit. PyTorch and TensorRT treat a size of 1 apart."""


class Buckets(NamedTuple):
    """How many buckets there are from one power of two to the next."""

    for_tokens: int
    for_rows_and_lengths: int

    def tokens(self, count: int) -> int:
        return _rounded_up(max(count, MIN_TOKENS), self.for_tokens)

    def rows(self, count: int) -> int:
        return _rounded_up(count, self.for_rows_and_lengths)

    def length(self, count: int) -> int:
        return -(-self.rows(count) // MIN_TOKENS) * MIN_TOKENS


COARSE = Buckets(4, 2)
"""For a GPU, where a launch costs more than spare tokens do."""
FEW = Buckets(4, 1)
"""For a GPU whose attention skips spare rows and columns, so that they cost next to nothing."""
FINE = Buckets(16, 16)


def axis_limits(manifest: Manifest, entry: Entry) -> dict[str, int]:
    """The largest size that each of the entry's axes can have, after any rounding up."""
    signature = manifest.signature
    batch = signature.max_batch
    lengths = {axis: signature.limit(axis) for axis in (SEQUENCE, MEMORY)}
    if entry.packed_axes:
        tokens = {token_axis(axis): COARSE.tokens(batch * length) for axis, length in lengths.items()}
        rows = max_rows(signature)
        return lengths | tokens | {BATCH: rows, READS: max(rows, tokens[token_axis(SEQUENCE)])}
    if manifest.decoding and TOKENS in entry.inputs:
        chunk = manifest.decoding.most_tokens
        step = {SEQUENCE: min(lengths[SEQUENCE], chunk), READS: max(batch, chunk)}
        step[KEY_BLOCKS] = key_blocks(lengths[SEQUENCE])
        return lengths | step | {BATCH: batch, "capacity": COARSE.length(lengths[SEQUENCE])}
    return lengths | {BATCH: batch}


def key_blocks(keys: int) -> int:
    """The length of the input `KEY_BLOCKS` for a call whose longest row has so many keys."""
    return COARSE.rows(-(-keys // KEYS_PER_BLOCK))


def max_rows(signature: Signature) -> int:
    """The most rows in a packed batch.

    Rounding up adds at most a quarter more tokens, or `MIN_TOKENS`. They go into rows of their own.
    """
    shortest = min(signature.limit(axis) for axis in (SEQUENCE, MEMORY))
    spare_rows = max(-(-signature.max_batch // 4), -(-MIN_TOKENS // shortest))
    return COARSE.rows(signature.max_batch + spare_rows)


def _rounded_up(count: int, per_doubling: int) -> int:
    step = max(1, (1 << (count - 1).bit_length()) // (2 * per_doubling))
    return -(-count // step) * step
