"""How a kernel wants its quantised matrices."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Format:
    bits: int
    block: int | None
    """How many inputs share a scale. None for all of them."""
    activations: Literal["token", "block"] | None = None
    """What shares a scale when the inputs are rounded to 8 bits too."""
    has_zero_points: bool = False
    """Whether each block has a zero point of its own."""
    smallest_block: int = 16

    def fitted(self, inputs: int) -> "Format | None":
        """The format with the largest block size that divides `inputs`. None if no kernel has such a size."""
        if self.block is None:
            return self
        sizes = (size for size in (128, 64, 32, 16) if self.smallest_block <= size <= self.block)
        return next((replace(self, block=size) for size in sizes if inputs % size == 0), None)

    @property
    def qrange(self) -> tuple[int, int]:
        """The lowest and the highest integer."""
        highest = 2 ** (self.bits - 1) - 1
        return -highest if self.activations == "token" else -highest - 1, highest
