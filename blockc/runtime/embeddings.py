"""Shorter sentence embeddings, for models that were trained to put the most into their first channels."""

import numpy as np

from blockc.bundle.manifest import Manifest
from blockc.errors import InputError
from blockc.runtime.arguments import whole_number


def checked_dimensions(manifest: Manifest, dimensions: int | None) -> int | None:
    if dimensions is None:
        return None
    width = int(manifest.signature.outputs["sentence_embedding"].shape[-1])
    if (count := whole_number("dimensions", dimensions)) > width:
        raise InputError(f"`dimensions` is {count}, and this model's embeddings have {width}", "lower it")
    if count < width and manifest.head["kind"] == "splade":
        raise InputError("each channel of a SPLADE embedding is a token, so none can go", "omit `dimensions`")
    return count


def shortened(manifest: Manifest, vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
    if dimensions is None:
        return vectors
    kept = np.ascontiguousarray(vectors[:, :dimensions])
    if manifest.head["normalize"]:
        return np.asarray(kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12))
    return kept
