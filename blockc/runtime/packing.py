"""A graph that takes packed tokens, as a runner of padded batches.

A batch is filled up to its buckets with rows of its own, some of them empty. No row affects another, so
the graph needs to know nothing of them.
"""

from collections.abc import Collection, Sequence

import numpy as np

from blockc.backends.buckets import SHORTEST, Buckets
from blockc.backends.runner import LAYOUT, BoundCache, GraphRunner, SelectiveRunner, Step, Tensors
from blockc.bundle.signature import Signature


class _Tokens:
    """Where the real tokens lie along one axis."""

    def __init__(self, mask: np.ndarray, limit: int, buckets: Buckets) -> None:
        self.mask = mask
        self.owners, self.columns = mask.nonzero()
        first, end = (self.columns.min(), self.columns.max() + 1) if len(self.columns) else (0, 1)
        self.used = slice(int(first), int(end))
        self.length = max(min(buckets.length(int(end - first)), limit), SHORTEST)
        self._longest = min(self.length, limit)
        self._spare = buckets.tokens(len(self.owners)) - len(self.owners)
        self.rows = len(mask) + -(-self._spare // self._longest)

    def layout(self, rows: int) -> list[np.ndarray]:
        """In the order of `LAYOUT`."""
        spare_rows, spare_columns = np.divmod(np.arange(self._spare), self._longest)
        owners = np.concatenate([self.owners, len(self.mask) + spare_rows])
        counts = np.bincount(owners, minlength=rows)
        starts = counts.cumsum() - counts
        sources = np.concatenate([self.columns - self.used.start, spare_columns])
        return [
            starts,
            counts,
            owners,
            np.arange(len(owners)) - starts[owners],
            sources,
            np.arange(self.length),
        ]

    def unpacked(self, slots: np.ndarray) -> np.ndarray:
        whole = np.zeros((*self.mask.shape, slots.shape[1]), np.float32)
        whole[self.owners, self.columns] = slots[: len(self.owners)]
        return whole


class Packed:
    def __init__(
        self, graph: GraphRunner, signature: Signature, axes: Sequence[str], buckets: Buckets
    ) -> None:
        """The outputs follow the last of the `axes`."""
        self._graph, self._signature, self._axes, self._buckets = graph, signature, axes, buckets
        self.device, self.groups_rows, self.samples = graph.device, graph.groups_rows, graph.samples
        self._selective = graph if isinstance(graph, SelectiveRunner) else None

    def zeros(self, name: str, shape: tuple[int, ...]) -> object:
        return self._graph.zeros(name, shape)

    def hold(self, name: str, values: np.ndarray) -> object:
        return self._graph.hold(name, values)

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        return self._graph.bind(caches)

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        return self.run_for(inputs, ())

    def run_for(self, inputs: Tensors, outputs: Collection[str]) -> dict[str, np.ndarray]:
        signature, selective = self._signature, self._selective
        by_axis = {
            axis: _Tokens(signature.mask(inputs, axis), signature.limit(axis), self._buckets)
            for axis in self._axes
        }
        rows = self._buckets.rows(max(tokens.rows for tokens in by_axis.values()))
        packed = {
            name: self._filled(name, x, rows, by_axis)
            for name, x in inputs.items()
            if name not in signature.masks.values()
        }
        for axis, tokens in by_axis.items():
            packed |= {f"{axis}.{part}": x for part, x in zip(LAYOUT, tokens.layout(rows), strict=True)}
        found = selective.run_for(packed, outputs) if outputs and selective else self._graph.run(packed)
        tokens, by_row = (
            by_axis[self._axes[-1]],
            {name for name, x in signature.outputs.items() if not x.per_token},
        )
        return {
            name: x[: len(tokens.mask)].copy() if name in by_row else tokens.unpacked(x)
            for name, x in found.items()
        }

    def _filled(self, name: str, x: np.ndarray, rows: int, by_axis: dict[str, _Tokens]) -> np.ndarray:
        axes = [by_axis.get(str(axis)) for axis in self._signature.inputs[name].shape[1:]]
        used = x[:, *(tokens.used if tokens else slice(None) for tokens in axes)]
        sizes = (tokens.length if tokens else size for tokens, size in zip(axes, x.shape[1:], strict=True))
        filled = np.zeros((rows, *sizes), x.dtype)
        filled[tuple(map(slice, used.shape))] = used
        return filled
