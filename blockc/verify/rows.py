"""A probe is a padded batch of test inputs. A row is one of its sequences, without the padding."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

import numpy as np

from blockc.backends.runner import Tensors
from blockc.bundle.signature import (
    EXPERT_IDS,
    GLOBAL_MASK,
    MEMORY,
    PAIR_MASK,
    SEQUENCE,
    Signature,
    TensorSpec,
)
from blockc.runtime.budget import folded

POSITION_IDS = "position_ids"
"""An extra input that a probe may hold, for external graphs. Positions count from 0."""


def spec_of(name: str, signature: Signature) -> TensorSpec:
    if name == POSITION_IDS:
        return TensorSpec(dtype="int64", shape=("batch", SEQUENCE), below=signature.max_sequence)
    return signature.inputs[name]


@dataclass(frozen=True)
class Probe:
    name: str
    inputs: Tensors
    signature: Signature

    @property
    def real(self) -> np.ndarray:
        return self.signature.mask(self.inputs).astype(bool)

    def batches(self) -> "list[Probe]":
        """The probe, split to fit the limit on the batch size."""
        size = self.signature.max_batch
        return [
            replace(self, inputs={name: x[start : start + size] for name, x in self.inputs.items()})
            for start in range(0, len(self.real), size)
        ]

    def singly(self) -> "list[Probe]":
        """A probe for each row that has real tokens."""
        return [
            replace(self, inputs={name: x[row : row + 1] for name, x in self.inputs.items()})
            for row in np.flatnonzero(self.covered(False))
        ]

    def covered(self, per_token: bool) -> np.ndarray:
        """Where a tensor holds a result: at the real tokens, or else at the rows that have any."""
        return self.real if per_token else np.asarray(self.real.any(axis=1))

    def real_rows(self, tensor: np.ndarray, per_token: bool = True) -> list[np.ndarray]:
        """For each row that has real tokens, the tensor's [tokens, ...] or else its [1, width]."""
        pairs = zip(tensor, self.covered(per_token), strict=True)
        return [row[covered] for row, covered in pairs if covered.any()]

    def outputs_by_row(self, found: Tensors) -> dict[str, list[np.ndarray]]:
        """An engine's outputs in the form of the reference's answers: by row, unpadded and folded."""
        specs = self.signature.outputs
        rows = {name: self.real_rows(found[name], specs[name].per_token) for name in specs}
        return {name: rows[name] if name == EXPERT_IDS else list(map(folded, rows[name])) for name in rows}

    def memory_rows(self, tensor: np.ndarray, is_unpadded: bool) -> list[np.ndarray]:
        """Like `real_rows`, for the memory. With `is_unpadded`, each row's real tokens come first."""
        masks = self.signature.mask(self.inputs, MEMORY).astype(bool)
        rows = [
            row[: real.sum()] if is_unpadded else row[real] for row, real in zip(tensor, masks, strict=True)
        ]
        return [row for row, covered in zip(rows, self.covered(False), strict=True) if covered]


@dataclass(frozen=True)
class Row:
    probe: str
    inputs: Tensors


def rows_of(probes: Iterable[Probe]) -> list[Row]:
    return [
        Row(probe.name, _unpadded(probe, row))
        for probe in probes
        for row in np.flatnonzero(probe.covered(False))
    ]


def with_defaults(row: Row, absent: Container[str], signature: Signature) -> Row:
    """The row with default values for the `absent` inputs, which an external model lacks."""
    inputs = {name: np.zeros_like(x) if name in absent else x.copy() for name, x in row.inputs.items()}
    if GLOBAL_MASK in absent:
        inputs[GLOBAL_MASK][0] = signature.first_token_is_global
    if PAIR_MASK in inputs:
        np.fill_diagonal(inputs[PAIR_MASK], 0)  # PyTorch may give NaN for a query that sees no key
    return Row(row.probe, inputs)


def _unpadded(probe: Probe, row: np.intp) -> Tensors:
    masks = probe.signature.masks
    inputs = {}
    for name in [*probe.signature.inputs, *probe.inputs.keys() & {POSITION_IDS}]:
        if name not in masks.values():
            inputs[name] = np.asarray(probe.inputs[name][row])
            for at, axis in enumerate(spec_of(name, probe.signature).shape[1:]):
                if axis in masks:
                    inputs[name] = inputs[name].compress(probe.inputs[masks[str(axis)]][row], axis=at)
    return inputs
