"""A runner takes named inputs and gives named outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from blockc.backends.cuda.dlpack import DeviceArray

if TYPE_CHECKING:
    from blockc.backends.cuda.driver import Gpu

Tensors = Mapping[str, np.ndarray]
Arrays = Mapping[str, np.ndarray | DeviceArray]
Step = Callable[[Tensors], dict[str, np.ndarray]]

DRAWS, CHOSEN = "draws", "chosen"
"""A runner with a `sampler` takes the first as a further input, and gives the second in place of logits."""
DEVICE_PASSES = 5
"""How often a check runs its probes on a GPU. A shape must recur before a CUDA graph replays it."""


class BoundCache(NamedTuple):
    past: str
    present: str | None
    """None for a cache that is only read."""
    buffer: Any


class NodeTime(NamedTuple):
    name: str
    start_ns: int
    microseconds: float


class Runner(Protocol):
    device: str

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]: ...


class Sampler(ABC):
    @abstractmethod
    def choose(self, logits: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """The tokens that a step would choose from these logits. The check holds them to the host's."""


class EntryRunner(ABC):
    """One entry on one runtime. Only `run` is required: the other methods are for speed."""

    device: str
    """The device and the library, for the check's record."""
    sampler: Sampler | None = None
    """Set if a step takes `DRAWS`, so that its logits need not leave the device."""
    gpu: "Gpu | None" = None
    """Set if inputs and outputs may stay on that GPU. Implement `run_on_device`."""

    @abstractmethod
    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        """Trusts its inputs, returns fresh arrays, and may be called from many threads."""

    def run_for(self, inputs: Tensors, outputs: Collection[str]) -> dict[str, np.ndarray]:
        """Like `run`, but it may leave other outputs out."""
        return self.run(inputs)

    def run_on_device(self, inputs: Arrays) -> dict[str, DeviceArray]:
        raise NotImplementedError

    def zeros(self, name: str, shape: tuple[int, ...]) -> Any:
        """A cache for that input, on the runner's device and in its type. A slice of rows shares memory."""
        return np.zeros(shape, np.float32)

    def new_caches(self, shapes: Mapping[str, tuple[int, ...]]) -> Sequence[Any]:
        """The `zeros` of all layers."""
        return [self.zeros(name, shape) for name, shape in shapes.items()]

    def copy_caches(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        """Each is one row of a layer's cache. The shorter of a pair decides how many tokens are copied."""
        for target, source in zip(targets, sources, strict=True):
            tokens = min(target.shape[2], source.shape[2])
            target[:, :, :tokens] = source[:, :, :tokens]

    def hold(self, name: str, values: np.ndarray) -> Any:
        """Like `zeros`, with these float32 values, which the cache's type holds exactly."""
        return values

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        """Like `run`, for one thread, with the caches updated in place. Results last until the next step."""

        def step(inputs: Tensors) -> dict[str, np.ndarray]:
            results = self.run({**inputs, **{cache.past: cache.buffer for cache in caches}})
            for cache in caches:
                if cache.present:
                    cache.buffer[...] = results.pop(cache.present)
            return results

        return step
