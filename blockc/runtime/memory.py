"""An encoder's result, as each layer of its decoder reads it. It is computed once for all steps."""

from collections.abc import Sequence

import numpy as np

from blockc.backends.runner import BoundCache, GraphRunner, Step, Tensors
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import ADAPTER_IDS, MASK
from blockc.onnx.conventions import MEMORY_SLOTS
from blockc.runtime.inputs import right_padded


class Paired:
    """An encoder's graph and its decoder's step graph as one runner. `run` is the encoder."""

    groups_rows = False

    def __init__(self, encoder: GraphRunner, step: GraphRunner) -> None:
        self._encoder, self._step, self.device = encoder, step, step.device
        self.samples = step.samples

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        return self._encoder.run(inputs)

    def zeros(self, name: str, shape: tuple[int, ...]) -> object:
        return self._step.zeros(name, shape)

    def hold(self, name: str, values: np.ndarray) -> object:
        return self._step.hold(name, values)

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        return self._step.bind(caches)


class Memory:
    def __init__(
        self, runner: GraphRunner, manifest: Manifest, sources: Sequence[np.ndarray], adapters: np.ndarray
    ) -> None:
        assert manifest.decoding
        self.lengths = np.array([len(ids) for ids in sources], np.int64)
        inputs = right_padded(sources) | {ADAPTER_IDS: adapters}
        mask = inputs[MASK]
        wanted, batch = (
            inputs.keys() & {MASK, *manifest.decoding.encoder_inputs},
            manifest.signature.max_batch,
        )
        parts = [
            _by_token(runner.run({name: inputs[name][start : start + batch] for name in wanted}))
            for start in range(0, len(mask), batch)
        ]
        found = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
        self.caches = []
        for spec in manifest.decoding.memories:
            by_head = found.pop(spec.past).reshape(*mask.shape, int(spec.shape[1]), -1).swapaxes(1, 2)
            self.caches.append(
                BoundCache(spec.past, None, runner.hold(spec.past, np.ascontiguousarray(by_head)))
            )
        self.inner_values = found
        """Those that the check has asked the graph for, as [rows, longest, width]."""


def _by_token(found: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    slots = found.pop(MEMORY_SLOTS, None)
    return {name: x if slots is None or x.ndim == 3 else x[slots - 1] for name, x in found.items()}
