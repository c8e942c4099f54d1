"""Packs a padded batch for an entry, and unpacks the results. The entry's signature says what it takes.

With buckets, a batch is filled up with spare rows, some of them empty. No row affects another, so the
graph needs to know nothing of them.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockc.backends.buckets import MIN_LENGTH, Buckets, max_rows
from blockc.backends.cuda.dlpack import DeviceArray
from blockc.backends.runner import EntryRunner
from blockc.bundle.signature import (
    BATCH,
    FIRST_READS,
    LAST_READS,
    MEMORY,
    READ,
    SEQUENCE,
    Entry,
    Signature,
    layout_inputs,
    sized,
    token_axis,
)

_MEMORY_TOKENS = token_axis(MEMORY)
_SHORT_CALL_TOKENS = 4096
_MAX_KEPT_LAYOUTS = 256

Rows = slice | np.ndarray
"""The rows of a batch that one call takes."""
ALL_ROWS: Sequence[Rows] = (slice(None),)


def in_order(count: int, max_batch: int) -> list[Rows]:
    return [slice(start, start + max_batch) for start in range(0, count, max_batch)]


def select(tensors: Mapping[str, Any], rows: Rows) -> dict[str, Any]:
    return {name: tensor[rows] for name, tensor in tensors.items()}


class _TokenIndex:
    """Where a batch's tokens lie along one axis. An empty row gets a blank token, for the kernels' sake."""

    def __init__(self, mask: np.ndarray, keeps_columns: bool, limit: int, buckets: Buckets | None) -> None:
        """`keeps_columns` says that some input stays padded, so the rows must reach the last used column."""
        self.width = mask.shape[1]
        self.counts = mask.sum(axis=1)
        self.padded_places = occupied = np.flatnonzero(mask)
        """Where the real tokens are in the flattened batch."""
        self.packed_places = np.arange(len(occupied))
        if not self.counts.all():
            occupied = np.union1d(occupied, np.flatnonzero(self.counts == 0) * self.width)
            self.packed_places = occupied.searchsorted(self.padded_places)
        self.owners, self.sources = np.divmod(occupied, self.width)
        self.length = int(self.sources.max()) + 1 if keeps_columns else max(int(self.counts.max()), 1)
        self.rows = len(mask)
        if buckets:
            self.length = min(buckets.length(self.length), limit)
            rows, columns = np.divmod(np.arange(buckets.tokens(len(occupied)) - len(occupied)), self.length)
            self.owners = np.concatenate([self.owners, len(mask) + rows])
            self.sources = np.concatenate([self.sources, columns])
            self.rows = int(self.owners[-1]) + 1
            self.length = max(self.length, MIN_LENGTH)
        self.is_identity = not buckets and len(self.padded_places) == mask.size

    def layout(self, rows: int) -> list[np.ndarray]:
        """In the order of `layout_inputs`."""
        counts = np.bincount(self.owners, minlength=rows)
        starts = counts.cumsum() - counts
        counts[: len(self.counts)] = self.counts  # a blank token does not count
        positions = np.arange(len(self.owners)) - starts[self.owners]
        return [starts, counts, self.owners, positions, self.sources, np.arange(self.length)]


class _Layout(NamedTuple):
    by_axis: dict[str, _TokenIndex]
    rows: int
    inputs: dict[str, np.ndarray]


class Packer:
    """An entry as a function of padded batches. An entry that takes its mask itself gets them as they are."""

    def __init__(
        self, runner: EntryRunner, entry: Entry, signature: Signature, buckets: Buckets | None
    ) -> None:
        self.runner = runner
        self._entry = entry
        self._signature = signature
        self._buckets = buckets if entry.packed_axes else None
        self._given = {name: spec.shape for name, spec in entry.inputs.items() if name in signature.inputs}
        self._keeps_columns = {
            axis: any(axis in x for x in self._given.values()) for axis in entry.packed_axes
        }
        self._short_layouts: dict[object, _Layout] = {}

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Collection[str] = (),
        calls: Sequence[Rows] = ALL_ROWS,
        on_device: bool = False,
    ) -> dict[str, Any]:
        """Default: all outputs, in one call. With `on_device`, they stay on the runner's GPU."""
        results: dict[str, Any] = {}
        batch = next(iter(inputs.values())).shape[0]
        for rows in calls:
            own = inputs if len(calls) == 1 else select(inputs, rows)
            layout = self._layout(own)
            packed = self._packed(own, layout, outputs or self._entry.outputs)
            found: Mapping[str, Any]
            if on_device:
                found = self.runner.run_on_device(packed)
            else:
                found = self.runner.run_for(packed, outputs) if outputs else self.runner.run(packed)
            for name in outputs or self._entry.outputs:
                x = found[name]
                first_axis = self._entry.outputs[name].shape[0]
                index = (
                    None
                    if first_axis == BATCH
                    else layout.by_axis[MEMORY if first_axis == _MEMORY_TOKENS else SEQUENCE]
                )
                shape = (batch, index.width, x.shape[1]) if index else (batch, *x.shape[1:])
                if len(calls) == 1 and (index.is_identity if index else not self._buckets):
                    results[name] = x.reshape(*shape)
                    continue
                if len(calls) == 1 and not (index or on_device):
                    results[name] = x[:batch]
                    continue
                if name not in results:
                    results[name] = self._zeros(shape, like=x)
                self._unpack(
                    x, index, results[name], np.arange(batch)[rows if len(calls) > 1 else slice(None)]
                )
        return results

    def _layout(self, inputs: Mapping[str, Any]) -> _Layout:
        """A layout costs a short call a few percent of its time, so unpadded calls' layouts are kept."""
        masks = {axis: self._signature.mask(inputs, axis) for axis in self._keeps_columns}
        if not all(mask.size <= _SHORT_CALL_TOKENS and mask.all() for mask in masks.values()):
            return self._new_layout(masks)
        key = tuple(mask.shape for mask in masks.values())
        if (layout := self._short_layouts.get(key)) is None:
            if len(self._short_layouts) >= _MAX_KEPT_LAYOUTS:
                self._short_layouts.clear()
            layout = self._short_layouts[key] = self._new_layout(masks)
        return layout

    def _new_layout(self, masks: Mapping[str, np.ndarray]) -> _Layout:
        by_axis = {
            axis: _TokenIndex(mask, self._keeps_columns[axis], self._signature.limit(axis), self._buckets)
            for axis, mask in masks.items()
        }
        rows = max((index.rows for index in by_axis.values()), default=0)
        rows = min(self._buckets.rows(rows), max_rows(self._signature)) if self._buckets else rows
        inputs: dict[str, np.ndarray] = {}
        for axis, index in by_axis.items():
            inputs.update(zip(layout_inputs(axis), index.layout(rows), strict=True))
        return _Layout(by_axis, rows, inputs)

    def _packed(self, inputs: Mapping[str, Any], layout: _Layout, outputs: Collection[str]) -> dict[str, Any]:
        packed = layout.inputs | (self._reads(layout, outputs) if READ in self._entry.inputs else {})
        for name, shape in self._given.items():
            x = inputs[name]
            if shape[0] == BATCH:
                packed[name] = self._resized(x, shape, layout) if layout.by_axis else x
                continue
            index = layout.by_axis[str(self._signature.inputs[name].shape[1])]
            packed[name] = x = x.reshape(-1, *x.shape[2:])
            if not index.is_identity:
                packed[name] = self._zeros((len(index.owners), *x.shape[1:]), like=x)
                self._copy_rows(packed[name], index.packed_places, x, index.padded_places)
        return {name: packed[name] for name in self._entry.inputs}

    def _reads(self, layout: _Layout, outputs: Collection[str]) -> dict[str, np.ndarray]:
        """All tokens are read if any output needs them, and otherwise just the one that each row pools."""
        starts, counts, owners, *_ = map(layout.inputs.__getitem__, layout_inputs(SEQUENCE))
        name = LAST_READS if LAST_READS in self._entry.inputs else FIRST_READS
        pooled = starts + np.maximum(counts - 1, 0) if name == LAST_READS else starts
        pooled = np.minimum(pooled, len(owners) - 1)  # a spare row at the end may have no token
        if any(self._entry.outputs[output].shape[0] != BATCH for output in outputs):
            return {READ: np.arange(len(owners)), name: pooled}
        return {READ: pooled, name: np.arange(len(pooled))}

    def _resized(self, x: Any, axes: tuple[int | str, ...], layout: _Layout) -> Any:
        """An input that stays padded, such as an image or `attn_mask`, cut or filled to fit the layout."""
        lengths = {axis: index.length for axis, index in layout.by_axis.items() if axis in axes}
        if not lengths and layout.rows == x.shape[0]:
            return x
        resized = self._zeros(sized(axes, {BATCH: layout.rows} | lengths), like=x)
        if lengths:
            common = tuple(map(slice, np.minimum(x.shape, resized.shape)))
            resized[common] = x[common]
            resized[np.flatnonzero(layout.by_axis[str(axes[1])].counts == 0)] = 0  # what a blank token reads
        else:
            self._copy_rows(resized, np.arange(x.shape[0]), x, np.arange(x.shape[0]))
        return resized

    def _unpack(self, x: Any, index: _TokenIndex | None, result: Any, rows: np.ndarray) -> None:
        """Writes one call's output into those rows of the whole batch's. Without an index, it is by row."""
        if not index:
            self._copy_rows(result, rows, x, np.arange(len(rows)))
            return
        owners, columns = np.divmod(index.padded_places, index.width)
        places = rows[owners] * index.width + columns
        self._copy_rows(result.reshape(-1, x.shape[1]), places, x, index.packed_places)

    def _zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        gpu = self.runner.gpu
        return gpu.zeros(shape) if gpu and isinstance(like, DeviceArray) else np.zeros(shape, like.dtype)

    def _copy_rows(self, target: Any, to: np.ndarray, source: Any, rows: np.ndarray) -> None:
        """`target[to] = source[rows]`, for rising `rows`, on the host or the GPU."""
        if isinstance(source, DeviceArray) and (gpu := self.runner.gpu):
            gpu.copy_rows(target, to, source, rows)
        elif len(rows) and rows[-1] == len(rows) - 1:
            target[to] = source[: len(rows)]  # a slice spares one copy
        else:
            target[to] = source[rows]
