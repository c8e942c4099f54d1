"""Matrix products in fp32 for work whose own rounding does not matter, such as calibration."""

import torch
from torch import Tensor
from torch.nn import functional

_MIN_ELEMENTS = 2**16


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` on oneDNN, which on AMD's CPUs is 2.5 times as fast as PyTorch's default, MKL."""
    is_worthwhile = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _MIN_ELEMENTS
    if not (is_worthwhile and x.numel() and torch.backends.mkldnn.is_available()):  # type: ignore[no-untyped-call]
        return functional.linear(x, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise(
        x.contiguous(), weight.contiguous(), bias, "none", [], ""
    )
    return result
