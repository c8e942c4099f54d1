"""The experts' products, as an operator that packages call back. PyTorch's own exports only in bf16."""

from itertools import pairwise

import torch
from torch import Tensor


def has_grouped_kernel(device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> bool:
    """One launch for all experts, which reads the groups' sizes on the GPU."""
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device) in ((9, 0), (10, 0))
        and not any(size % 8 for size in sizes)
    )


@torch.library.custom_op("blockc::grouped_product", mutates_args=())
def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """The rows up to each of the `ends`, times the transpose of their own matrix."""
    if has_grouped_kernel(matrices.device, matrices.dtype, matrices.shape[1:]):
        return torch._grouped_mm(x.contiguous(), matrices.mT, ends)
    product = _empty_product(x, matrices, ends)
    for matrix, (start, end) in zip(matrices, pairwise([0, *ends.tolist()]), strict=True):
        if start < end:
            torch.mm(x[start:end], matrix.t(), out=product[start:end])
    return product


def _empty_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], matrices.shape[1]))


grouped_product.register_fake(_empty_product)
