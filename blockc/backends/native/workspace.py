"""The memory of a call: which buffers share it, and how it grows."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from blockc.backends.native.codegen.instructions import CACHE_LINE
from blockc.backends.native.kernels.base import Size
from blockc.backends.native.memory import Arena, address_of

_HEADROOM = 1.25


@dataclass
class Allocation:
    """Memory that several buffers use, one after the other."""

    rows: Size
    row_bytes: int
    slots: list[int] = field(default_factory=list)


class Workspace:
    """What one call at a time needs: a frame, and buffers that only grow."""

    def __init__(self, frame: np.ndarray, allocations: list[Allocation], scratch_bytes: int) -> None:
        self.frame = frame.data
        self.frame_address = address_of(frame)
        self.filled_with: object = None
        """The inputs whose addresses the frame holds. A step that still has them need not fill it again."""
        self._scratch = Arena().take((scratch_bytes,), np.uint8)
        self.scratch_address = address_of(self._scratch)
        self._allocations = allocations
        self._capacities = dict.fromkeys((each.rows.slot for each in allocations), 0)
        self._memory: list[np.ndarray] = []

    def make_room(self) -> None:
        """For the sizes that the frame now holds."""
        frame = self.frame
        if all(frame[slot] <= capacity for slot, capacity in self._capacities.items()):
            return
        wanted = {
            slot: max(capacity, int(_HEADROOM * frame[slot])) for slot, capacity in self._capacities.items()
        }
        self._memory = []
        self._capacities = dict.fromkeys(wanted, 0)  # in case there is not enough memory
        sizes = [wanted[each.rows.slot] * each.row_bytes for each in self._allocations]
        arena = Arena(sum(size + CACHE_LINE for size in sizes))
        self._memory = [arena.take((size,), np.uint8) for size in sizes]
        for allocation, memory in zip(self._allocations, self._memory, strict=True):
            for slot in allocation.slots:
                frame[slot] = address_of(memory)
        self._capacities = wanted


def plan_buffers(
    temporaries: dict[int, Allocation], slots_by_step: tuple[list[int], ...]
) -> list[Allocation]:
    """A buffer takes over the memory of a spent one of its size, so memory does not grow with depth."""
    last_use = {slot: at for at, slots in enumerate(slots_by_step) for slot in slots}
    free: dict[tuple[Size, int], list[Allocation]] = defaultdict(list)
    placed: dict[int, Allocation] = {}
    for at, slots in enumerate(slots_by_step):
        own = [slot for slot in slots if slot in temporaries]
        for slot in own:
            if slot not in placed:
                wanted = temporaries[slot]
                spare = free[wanted.rows, wanted.row_bytes]
                placed[slot] = spare.pop() if spare else wanted
                placed[slot].slots.append(slot)
        for allocation in (placed[slot] for slot in own if last_use[slot] == at):
            free[allocation.rows, allocation.row_bytes].append(allocation)
    return [allocation for allocation in temporaries.values() if allocation.slots]
