"""Builds and runs a graph: one module per runtime, imported on demand, behind one protocol."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from blockc.backends.cuda.dlpack import DeviceArray

Tensors = Mapping[str, np.ndarray]
Arrays = Mapping[str, np.ndarray | DeviceArray]
Step = Callable[[Tensors], dict[str, np.ndarray]]

TOKENS, PAST_LENGTHS, READ, MEMORY_LENGTHS = "token_ids", "past_lengths", "read_tokens", "memory_lengths"
"""A step graph's inputs, beside its caches."""
DRAWS, CHOSEN = "draws", "chosen"
"""For a runner that `samples`: a step's further input, and the token ids that it then gives for logits."""
LAYOUT = ("starts", "counts", "owners", "positions", "sources", "columns")
"""In place of a mask, a packed graph takes these, each as `AXIS.PART`: each row's first slot and number of
tokens; each slot's row, its place in it, and its column in the inputs; and the columns, counted."""
READ_ALL = "read_all"
"""A reading graph's further input: [1] to compute every token's last state, [0] for the head alone."""

INDUCTOR = "inductor"
TENSORRT_TARGETS = ("tensorrt", "tensorrt-rtx")
PLAN_TARGETS = (*TENSORRT_TARGETS, INDUCTOR)
"""Those whose engine is built from the graph, for one kind of machine."""
GPU_TARGETS = (*TENSORRT_TARGETS, "cuda", INDUCTOR)
"""In order of preference. The last also serves a CPU."""
DEVICE_PASSES = 5
"""How often a check runs its probes on a GPU. A shape must recur before a CUDA graph replays it."""


class BoundCache(NamedTuple):
    past: str
    present: str | None
    """None for one that is only read."""
    buffer: Any


class Runner(Protocol):
    device: str
    groups_rows: bool
    """Whether rows of like length are worth a call of their own."""

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        """Trusts its inputs, returns fresh arrays, and may be called from many threads."""
        ...


class GraphRunner(Runner, Protocol):
    """One graph on one runtime."""

    samples: bool
    """Whether a step takes `DRAWS`, so that its logits need not leave the device."""

    def zeros(self, name: str, shape: tuple[int, ...]) -> Any:
        """For a step graph: a cache where it computes and in its type. A slice of rows shares the memory."""
        ...

    def hold(self, name: str, values: np.ndarray) -> Any:
        """Likewise, with these float32 values, which its type holds exactly."""
        ...

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        """Like `run`, for one thread and a step graph, with these caches updated in place.

        The next step may overwrite the results.
        """
        ...


@runtime_checkable
class SelectiveRunner(Protocol):
    def run_for(self, inputs: Tensors, outputs: Collection[str]) -> dict[str, np.ndarray]:
        """Like `run`, but it spares the copies of other outputs."""
        ...


@runtime_checkable
class DeviceRunner(Protocol):
    """A runner whose inputs and outputs may stay in GPU memory."""

    def empty(self, shape: tuple[int, ...]) -> DeviceArray: ...

    def borrow(self, name: str, tensor: object) -> np.ndarray | DeviceArray: ...

    def run_into(self, inputs: Arrays, outputs: Arrays) -> None:
        """Any of the arrays may be on the host or the GPU. All are contiguous."""
