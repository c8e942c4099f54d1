"""A plan's optimisation profiles: for each axis, the sizes that it may have and the one to tune for."""

from typing import NamedTuple

from blockc.backends.buckets import COARSE, MIN_LENGTH, axis_limits, key_blocks
from blockc.bundle.folder import PROGRAM
from blockc.bundle.kernels import PREFILL, STEP
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import BATCH, KEY_BLOCKS, MEMORY, READS, SEQUENCE, TOKENS, Entry, token_axis
from blockc.dtypes import DType

DEFAULT_SHAPE = 8, 128
MAX_STEP_KEYS = 16384
"""TensorRT-RTX 1.7 fails to build its kernel for steps from about 24,000 keys on."""


class Bounds(NamedTuple):
    least: int
    tuned: int
    most: int


Profile = dict[str, Bounds]


def profiles_for(manifest: Manifest, entry: Entry) -> dict[str | None, Profile]:
    """By phase, in the plan's order. A call runs on the last one that takes its shapes."""
    limits = axis_limits(manifest, entry)
    rows, length = manifest.plan_options.optimize_for or DEFAULT_SHAPE
    rows = min(rows, manifest.signature.max_batch)

    def profile(tuned: dict[str, int]) -> Profile:
        # An axis that can only be 1 is dropped, and attention then finds no kernel.
        return {
            axis: Bounds(1, min(size, limits[axis]), max(limits[axis], MIN_LENGTH))
            for axis, size in ({MEMORY: length, KEY_BLOCKS: key_blocks(length)} | tuned).items()
            if axis in limits
        }

    if TOKENS not in entry.inputs:
        tokens = {
            token_axis(axis): COARSE.tokens(rows * min(length, limits[axis])) for axis in (SEQUENCE, MEMORY)
        }
        # Likewise BigBird's axis of blocks, so a row has room for several.
        blocks = (layer["attention"].get("sparse") for layer in manifest.spec["layers"])
        limits[SEQUENCE] = max([limits[SEQUENCE], *(4 * each["size"] for each in blocks if each)])
        return {None: profile({BATCH: rows, SEQUENCE: length, READS: rows} | tokens)}
    # Prompts of different lengths are read one at a time.
    prefill = profile({BATCH: 1, SEQUENCE: length, READS: 1})
    if not _has_a_kernel_for_steps(manifest):
        return {PREFILL: prefill}
    # Only with exactly one token in each row does TensorRT pick the kernel that reads the cache in place.
    limits[MEMORY] = min(limits[MEMORY], MAX_STEP_KEYS)
    limits[KEY_BLOCKS] = key_blocks(MAX_STEP_KEYS)
    step = profile({BATCH: rows, READS: rows})
    return {PREFILL: prefill, STEP: step | {SEQUENCE: Bounds(1, 1, 1), READS: step[BATCH]}}


def _has_a_kernel_for_steps(manifest: Manifest) -> bool:
    """Otherwise a profile of single tokens would fail the build."""
    reads_whole_cache = PROGRAM not in manifest.files  # as a graph of format 3 does, however long
    if reads_whole_cache and manifest.signature.max_sequence > MAX_STEP_KEYS:
        return False
    sublayers = (
        layer.get(name) for layer in manifest.spec["layers"] for name in ("attention", "cross_attention")
    )
    # That kernel needs four heads. A single head is never fused.
    return manifest.dtype is DType.FP32 or all(each["heads"] not in (2, 3) for each in sublayers if each)
