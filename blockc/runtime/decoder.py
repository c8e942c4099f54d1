"""A model that generates: its entries `encode` and `decode`, and the caches that join them."""

from collections.abc import Collection, Sequence

import numpy as np

from blockc.backends.runner import BoundCache, EntryRunner, Tensors
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import ADAPTER_IDS, MEMORY, SEQUENCE
from blockc.runtime.cache import Cache, Memory, Results
from blockc.runtime.cache_pool import CachePool
from blockc.runtime.inputs import right_padded
from blockc.runtime.packing import ALL_ROWS, Packer, Rows, in_order, select


class Decoder:
    def __init__(self, runner: EntryRunner, encoder: Packer | None, manifest: Manifest) -> None:
        self.runner = runner
        self.encoder = encoder
        self.manifest = manifest
        self._pool = CachePool(runner, manifest)

    def new_cache(self, capacity: int, adapters: np.ndarray, sources: Sequence[np.ndarray] = ()) -> Cache:
        """A row for each of the adapter ids. Any encoder reads its `sources` now."""
        memory = self._pool.making_room(self._encode, sources, adapters)
        return Cache(self.runner, self._pool, self.manifest, capacity, adapters, memory)

    def run(
        self,
        inputs: Tensors,
        outputs: Collection[str] = (),
        calls: Sequence[Rows] = ALL_ROWS,
        in_pieces: bool = False,
    ) -> Results:
        """A padded batch, with a new cache for each call. Default: all outputs, and the check's inner values.

        With `in_pieces`, a row goes in as two parts and then three single tokens, to test the cache.
        """
        signature = self.manifest.signature
        shape = signature.mask(inputs).shape
        found = {
            name: np.zeros(signature.outputs[name].sized(*shape), np.float32)
            for name in outputs or signature.outputs
        }
        for call in calls:
            own = select(inputs, call)
            places, rows = self._unpadded(own, SEQUENCE)
            adapters = own.get(ADAPTER_IDS, np.zeros(len(rows), np.int64))
            sources = self._unpadded(own, MEMORY)[1] if self.encoder else []
            memory = self._pool.making_room(self._encode, sources, adapters)
            found |= memory.inner_values if memory else {}
            cache = Cache(self.runner, self._pool, self.manifest, max(1, *map(len, rows)), adapters, memory)
            in_batch = np.arange(shape[0])[call]
            for pieces in zip(*(_pieces(ids) if in_pieces else [ids] for ids in rows), strict=True):
                for row, results in cache.feed(pieces, everywhere=True):
                    columns, places[row] = np.split(places[row], [len(results["logits"])])
                    for name in outputs or results:
                        if name not in found:
                            found[name] = np.zeros((*shape, results[name].shape[1]), np.float32)
                        found[name][in_batch[row], columns] = results[name]
        return found

    def _encode(self, sources: Sequence[np.ndarray], adapters: np.ndarray) -> Memory | None:
        if not (self.encoder and self.manifest.decoding):
            return None
        calls = in_order(len(sources), self.manifest.signature.max_batch)
        found = self.encoder.run(right_padded(sources) | {ADAPTER_IDS: adapters}, (), calls)
        caches = []
        for spec in self.manifest.decoding.memories:
            x = found.pop(spec.past)
            by_head = np.ascontiguousarray(x.reshape(*x.shape[:2], int(spec.shape[1]), -1).swapaxes(1, 2))
            caches.append(BoundCache(spec.past, None, self.runner.hold(spec.past, by_head)))
        return Memory(caches, np.array([len(ids) for ids in sources], np.int64), found)

    def _unpadded(self, inputs: Tensors, axis: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each row's real columns, and its ids there."""
        signature = self.manifest.signature
        places = [np.flatnonzero(row) for row in signature.mask(inputs, axis)]
        return places, [ids[real] for ids, real in zip(inputs[signature.mains[axis]], places, strict=True)]


def _pieces(ids: np.ndarray) -> list[np.ndarray]:
    cuts = [(len(ids) - 2) // 2, len(ids) - 3, len(ids) - 2, len(ids) - 1]
    return np.split(ids, [max(0, cut) for cut in cuts])
