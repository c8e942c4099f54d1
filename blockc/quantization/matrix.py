"""A quantised matrix: small integers and their scales. It loads as the dequantised matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from blockc.dtypes import FP8_MAX
from blockc.frontend.weights.tensors import Stacked, Weight
from blockc.quantization.formats import Format

MIN_SCALE = 1e-30
MAX_IN_A_PAIR = 128
"""With unsigned inputs, the bound on `qweight[:, 2 * i] + qweight[:, 2 * i + 1]`.

Without VNNI, x86 adds those two products in 16 bits and saturates: 255 * 128 just fits.
"""


@dataclass(frozen=True, eq=False)
class Quantized:
    """(qweight - zero_points) * scales, by block, and then times `smoothing`, by input."""

    format: Format
    qweight: torch.Tensor
    """[outputs, inputs], in int8 or FP8."""
    scales: torch.Tensor
    """[outputs, blocks]"""
    zero_points: torch.Tensor
    """int8, like `scales`."""
    smoothing: torch.Tensor | None = None
    """The engine multiplies its input by this before rounding, which evens out the channels."""
    input_zero: int = 128
    """With a scale for each token, the inputs' zero point. A low value suits mostly positive inputs."""
    outliers: torch.Tensor | None = None
    """The input channels with the largest values. Their `smoothing` is 0: they are multiplied unrounded."""
    outlier_weights: torch.Tensor | None = None
    """[outputs, outliers]"""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.qweight.shape)

    @property
    def block(self) -> int:
        return self.format.block or self.shape[1]

    def load(self) -> torch.Tensor:
        blocks = torch.unflatten(self.qweight.float(), 1, (-1, self.block))
        values = blocks.sub_(self.zero_points[..., None]).mul_(self.scales[..., None]).flatten(1)
        values = values if self.smoothing is None else values.mul_(self.smoothing)
        if self.outliers is not None and self.outlier_weights is not None:
            values[:, self.outliers] = self.outlier_weights
        return values

    def rows(self, start: int, stop: int) -> "Quantized":
        return replace(
            self,
            qweight=self.qweight[start:stop],
            scales=self.scales[start:stop],
            zero_points=self.zero_points[start:stop],
            outlier_weights=None if self.outlier_weights is None else self.outlier_weights[start:stop],
        )

    def rounded_input(self, x: torch.Tensor) -> torch.Tensor:
        """The input as the engine's kernel rounds it."""
        if not self.format.activations:
            return x
        if self.format.is_float:
            scales = (x.abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=MIN_SCALE)
            return nearest_fp8(x / scales) * scales
        zero = None if self.format.fits_input_zero else self.input_zero
        if self.smoothing is None:
            return round_activations(x, self.block, zero)
        smoothing = self.smoothing.to(x.device)
        rounded = round_activations(x * smoothing, self.block, zero)
        return torch.where(smoothing > 0, rounded / smoothing, x)


def code_type(format: Format) -> torch.dtype:
    return torch.float8_e4m3fn if format.is_float else torch.int8


def nearest_fp8(x: torch.Tensor) -> torch.Tensor:
    """It saturates, as a GPU's conversion does."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).to(x.dtype)


def round_activations(x: torch.Tensor, block: int, zero: int | None) -> torch.Tensor:
    """Without a `zero`, each block has the zero point that suits it."""
    blocks = torch.unflatten(x, -1, (-1, block))
    least, most = blocks.aminmax(dim=-1, keepdim=True)
    if zero is None:
        scales = (most.clamp(min=0) - least.clamp(max=0)) / 254
    else:
        scales = torch.maximum(most / (255 - zero), least / (1 - zero))
    scales = scales.clamp(min=MIN_SCALE)
    return ((blocks / scales).round() * scales).flatten(-2)


def quantized_parts(weight: Weight) -> list[Quantized]:
    """The weight, or the matrices that a pass has stacked. Empty unless one kernel can take them all."""
    every = weight.parts if isinstance(weight, Stacked) else (weight,)
    parts = [part for part in every if isinstance(part, Quantized)]
    agree = len({(part.format, id(part.smoothing), part.input_zero) for part in parts}) == 1
    return parts if agree and len(parts) == len(every) else []


def can_stack(weights: Sequence[Weight]) -> bool:
    is_quantized = any(isinstance(each, Quantized) for each in weights)
    return not is_quantized or bool(quantized_parts(Stacked(tuple(weights))))
