"""The interpreter for `torch.export`.

Sizes, and arithmetic on nothing else, stay out of the traced program. They are NumPy arrays of Python
objects, so that a symbolic size can be an item.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from blockc.backends.inductor.aot.kernels import FLASH, KERNELS
from blockc.backends.inductor.aot.step_kernels import STEP_FLASH, STEP_KERNELS
from blockc.onnx.interpreter.evaluation import Interpreter, read
from blockc.onnx.interpreter.table import DTYPES, OPERATORS, require

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.floor_divide,
    "Min": np.frompyfunc(torch.sym_min, 2, 1),
    "Max": np.frompyfunc(torch.sym_max, 2, 1),
    "Gather": lambda x, indices, axis=0: x.take(indices.astype(int), axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, axes.tolist()),
}
# The second input of these is a shape or an axis.
_SHAPED = {"CumSum", "Expand", "Pad", "Reshape", "Split", "TopK", "Unsqueeze"}


class Tracer(Interpreter):
    def __init__(self, model: ir.Model, device: torch.device, flash: bool, is_step: bool = False) -> None:
        """`is_step` says that every row has one new token."""
        table = OPERATORS | KERNELS | (STEP_KERNELS if is_step else {})
        super().__init__(model, table | (FLASH | (STEP_FLASH if is_step else {}) if flash else {}))
        self.is_step = is_step
        self._device = device

    def _apply(self, node: ir.Node, entry: Callable[..., Any], operands: list[Any], name: str) -> Any:
        kind = node.op_type
        are_sizes = [isinstance(x, np.ndarray) for x in operands]
        if kind in ("Shape", "Size"):
            return _sizes(list(operands[0].shape) if kind == "Shape" else math.prod(operands[0].shape))
        if kind in _ON_SIZES and all(are_sizes):
            return _sizes(_ON_SIZES[kind](*operands, **{key: x.value for key, x in node.attributes.items()}))
        if kind == "Range":
            require(all(are_sizes), f"{name}: a length that depends on a tensor's values")
            start, limit, step = (x.item() for x in operands)
            require(start == 0 and limit % step == 0, f"{name}: a range that is not whole steps from 0")
            return torch.arange(limit // step, device=self._device) * step
        is_shaped = len(operands) > 1 and (kind in _SHAPED or kind.startswith("Reduce"))
        require(not is_shaped or are_sizes[1], f"{name}: a shape that depends on a tensor's values")
        return entry(*(x if is_shaped and at == 1 else self._tensor(x) for at, x in enumerate(operands)))

    def _constant(self, tensor: ir.TensorProtocol) -> Any:
        if tensor.dtype is ir.DataType.INT64:
            return _sizes(tensor.numpy().tolist())
        values = np.unique(tensor.numpy().astype(float))
        if len(values) > 1:
            return read(tensor).to(self._device)
        # Inductor inlines a fill, whereas it would store a tensor in the package and read it from memory.
        return torch.full(tensor.shape.numpy(), values[0], dtype=DTYPES[tensor.dtype], device=self._device)

    def _tensor(self, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        if x.size == 1:
            return torch.full(x.shape, x.item(), dtype=torch.int64, device=self._device)
        return torch.tensor(x.tolist(), device=self._device)


def _sizes(items: Any) -> np.ndarray:
    return np.array(items, object)
