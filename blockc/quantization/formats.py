"""How a kernel wants its quantised matrices."""

from dataclasses import dataclass, replace
from typing import Literal

from blockc.dtypes import FP8_MAX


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
    has_signed_inputs: bool = False
    """With a scale for each token: whether the kernel's inputs are signed, as a GPU's are and x86's not."""
    is_float: bool = False
    """Whether the 8 bits are FP8 rather than an integer."""
    has_bf16_scales: bool = False
    """Whether the scales are exact in bf16, so that a kernel can read half as many bytes of them."""
    fits_input_zero: bool = False
    """With a scale for each token: whether the engine fits a zero point to each too. A graph cannot."""

    def fitted(self, inputs: int) -> "Format | None":
        """The format with the largest block size that divides `inputs`. None if no kernel has such a size."""
        if self.block is None:
            return self
        sizes = (size for size in (128, 64, 32, 16) if self.smallest_block <= size <= self.block)
        return next((replace(self, block=size) for size in sizes if inputs % size == 0), None)

    @property
    def has_unsigned_inputs(self) -> bool:
        return self.activations == "token" and not self.has_signed_inputs

    @property
    def qrange(self) -> tuple[int, int]:
        """The lowest and the highest code."""
        highest = FP8_MAX if self.is_float else 2 ** (self.bits - 1) - 1
        return -highest if self.activations == "token" else -highest - 1, highest
