"""Makes fp32 arithmetic as coarse as a narrower type, without that type's limited range."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from blockc.runtime.budget import MANTISSA_BITS


class Rounding(TorchFunctionMode):
    """Rounds the fp32 result of every PyTorch function.

    `fp32_angles` also rounds float64 results to fp32. The reference keeps only position angles in float64.
    """

    def __init__(self, precision: str, fp32_angles: bool = False) -> None:
        super().__init__()
        self._fp32_angles = fp32_angles
        self._dropped = MANTISSA_BITS["fp32"] - MANTISSA_BITS[precision]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._fp32_angles and isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            return result.float().double()
        if not (self._dropped and isinstance(result, torch.Tensor) and result.dtype == torch.float32):
            return result
        bits = result.view(torch.int32)
        half = 1 << (self._dropped - 1)
        to_even = (bits >> self._dropped) & 1
        return ((bits + (half - 1) + to_even) & -(2 * half)).view(torch.float32)
