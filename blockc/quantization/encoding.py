"""Encodes a quantised matrix as a graph's tensors, and decodes those tensors."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch

from blockc.quantization.formats import Format
from blockc.quantization.matrix import Quantized, code_type

Layout = Literal["blocks", "columns", "rows"]
"""`MatMulNBits` takes unsigned integers packed by block. Other operators take signed, transposed or not."""


def encode(parts: Sequence[Quantized], field: str, layout: Layout) -> np.ndarray:
    """The `qweight` or `zero_points` of the stacked parts."""
    codes = torch.cat([getattr(part, field) for part in parts])
    values = (codes.half() if codes.is_floating_point() else codes).numpy()  # NumPy has no FP8
    bits = parts[0].format.bits
    if layout != "blocks":
        return np.ascontiguousarray(values.T) if layout == "columns" else values
    unsigned = values.view(np.uint8) + np.uint8(2 ** (bits - 1))
    if field == "qweight":
        unsigned = unsigned.reshape(len(values), -1, parts[0].block)
    if bits == 8:
        return unsigned
    even = np.pad(unsigned, [(0, 0)] * (unsigned.ndim - 1) + [(0, unsigned.shape[-1] % 2)])
    return np.asarray(even[..., ::2] | even[..., 1::2] << 4)


def decode(
    arrays: Mapping[str, np.ndarray], layout: Layout, format: Format, rows: slice, input_zero: int
) -> Quantized:
    """The given rows of a matrix. `arrays` holds the graph's tensors, named as `Quantized`'s fields."""

    def signed(values: np.ndarray) -> torch.Tensor:
        values = (values.T if layout == "columns" else values)[rows]
        if layout == "blocks":
            values = np.stack([values & 15, values >> 4], axis=-1) if format.bits == 4 else values
            values = values.reshape(len(values), -1) - np.uint8(2 ** (format.bits - 1))
        exact = values.astype(np.float16 if format.is_float else np.int8, order="C")
        return torch.from_numpy(exact).to(code_type(format))

    qweight = signed(arrays["qweight"])
    scales = torch.from_numpy(arrays["scales"][rows].astype(np.float32).reshape(len(qweight), -1))
    zero_points = torch.zeros_like(scales, dtype=torch.int8)
    if "zero_points" in arrays:
        zero_points = signed(arrays["zero_points"])[:, : scales.shape[1]]
    smoothing = torch.tensor(arrays["smoothing"]) if "smoothing" in arrays else None
    if "outliers" not in arrays:
        return Quantized(format, qweight, scales, zero_points, smoothing, input_zero)
    outliers = torch.tensor(arrays["outliers"])
    outlier_weights = torch.tensor(arrays["outlier_weights"].astype(np.float32))[rows, : len(outliers)]
    return Quantized(format, qweight, scales, zero_points, smoothing, input_zero, outliers, outlier_weights)
