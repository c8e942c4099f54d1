"""Writes ONNX nodes, constants and weights, each named after the scope that needs it."""

from collections import Counter
from typing import Any

import numpy as np
import onnx_ir as ir

from blockc.weights import Weight

Value = ir.Value
Operand = Value | Weight | int | float | list[int] | None
"""A Python int or list becomes an int64 constant, a float an fp32 one, and None an omitted input."""

BOOL, FLOAT, INT32, INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
MICROSOFT = "com.microsoft"


class Emitter:
    def __init__(self, name: str, opset: int) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name=name)
        self.opset = opset
        self.scope = ""
        self._names: Counter[str] = Counter()
        self._initializers: dict[object, Value] = {}

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        """Emit a standard operator with one output."""
        return self.node(op_type, *inputs, **attributes)[0]

    def node(
        self, op_type: str, *inputs: Operand, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> list[Value]:
        name = self._unique(op_type)
        values = [None if operand is None else self._value(operand) for operand in inputs]
        while values and values[-1] is None:
            values.pop()
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=name)
        for index, value in enumerate(node.outputs):
            value.name = f"{name}:{index}"
        self.graph.append(node)
        self.graph.opset_imports.setdefault(domain, 1)
        return list(node.outputs)

    def reduce(self, op_type: str, x: Value, axis: int, keepdims: bool) -> Value:
        # Axes became an input in opset 13 for ReduceSum, and in opset 18 for the other reductions.
        if op_type == "ReduceSum" or self.opset >= 18:
            return self(op_type, x, [axis], keepdims=int(keepdims))
        return self(op_type, x, axes=[axis], keepdims=int(keepdims))

    def constant(self, array: np.ndarray) -> Value:
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._initializers:
            self._register(key, "constant", ir.tensor(array))
        return self._initializers[key]

    def _value(self, operand: Value | Weight | int | float | list[int]) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, int | float | list):
            return self.constant(np.array(operand, np.float32 if isinstance(operand, float) else np.int64))
        if operand not in self._initializers:
            lazy = ir.LazyTensor(
                lambda: ir.tensor(operand.load().contiguous().numpy()), FLOAT, ir.Shape(operand.shape)
            )
            self._register(operand, "weight", lazy)
        return self._initializers[operand]

    def _register(self, key: object, kind: str, tensor: ir.TensorProtocol) -> None:
        name = self._unique(kind)
        value = ir.Value(
            name=name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self.graph.register_initializer(value)
        self._initializers[key] = value

    def _unique(self, leaf: str) -> str:
        name = f"{self.scope}/{leaf}"
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"
