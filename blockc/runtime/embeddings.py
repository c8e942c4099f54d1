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


def first_channels(manifest: Manifest, vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
    if dimensions in (None, vectors.shape[1]):
        return vectors
    kept = np.ascontiguousarray(vectors[:, :dimensions])
    return normalized(kept) if manifest.head["normalize"] else kept


def normalized(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))
