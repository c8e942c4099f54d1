"""Holds each quantised product that an engine computes with its own kernels to exact arithmetic."""

import torch
from torch import Tensor

from blockc.backends import backend_of
from blockc.bundle.folder import Bundle
from blockc.errors import CheckError
from blockc.frontend.weights import Parameters
from blockc.frontend.weights.tensors import Stacked
from blockc.quantization.matrix import Quantized, quantized_parts
from blockc.spec import SpecFile
from blockc.verify.comparison import place_of

# Of the sum of the terms' magnitudes, what adding them in fp32 may lose.
_FP32_SLACK = 2.0**-19
_ROWS = 13
"""Enough for tiles of two heights."""


def check_products(bundle: Bundle, file: SpecFile, parameters: Parameters) -> None:
    for product in backend_of(bundle.manifest.target).quantized_products(bundle):
        stacked = Stacked(tuple(parameters[name] for name in product.parameters))
        (first,) = quantized_parts(stacked.parts[0])
        x = _inputs(first)
        matrix = stacked.load()
        rounded = first.rounded_input(x.double())
        slack = _FP32_SLACK * x.abs() @ matrix.abs().t()
        errors = torch.from_numpy(product.multiply(x.numpy())) - rounded @ matrix.double().t()
        if not (errors.abs() <= slack).all():
            scope = product.parameters[0].removesuffix(".weight")
            raise CheckError(
                f"on this machine the kernel of `{scope}` does not match exact arithmetic on its own input",
                "this is a fault in blockc; use --target cpu, or compile without --quantize",
                place_of(file, scope),
            )


def _inputs(matrix: Quantized) -> Tensor:
    """Values between the codes, but far from any tie. The first row would show a sum that saturates."""
    generator = torch.Generator().manual_seed(0)
    lowest, highest = 1 - matrix.input_zero, 255 - matrix.input_zero
    shape = _ROWS, matrix.shape[1] // matrix.block, matrix.block
    codes = (
        torch.randint(lowest + 1, highest, shape, generator=generator)
        + 0.8 * torch.rand(shape, generator=generator)
        - 0.4
    )
    smoothing = torch.ones(matrix.shape[1]) if matrix.smoothing is None else matrix.smoothing
    # Two channels that are no outliers pin both ends of the range, and so the scale.
    top, bottom = smoothing[: matrix.block].argsort(descending=True)[[0, min(1, matrix.block - 1)]].tolist()
    codes[..., top] = highest
    codes[..., bottom] = lowest
    codes[0] = highest
    values = (codes * (0.01 + torch.rand((*shape[:2], 1), generator=generator))).flatten(1)
    return values / torch.where(smoothing > 0, smoothing, 1)
