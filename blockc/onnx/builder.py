"""Writes ONNX nodes, constants and weights, each named after the scope that needs it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from blockc.bundle.manifest import StoredMatrix
from blockc.frontend.weights import Weight

Value = ir.Value
Operand = Value | Weight | int | float | list[int] | None
"""An int or list becomes an int64 constant, and None an omitted input. A float or a weight takes the
type of the node's first floating-point value, or else the graph's."""

BOOL, FLOAT, INT32, INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64

_FLOATS = {FLOAT: torch.float32, ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16}
_RESULTS = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"], BOOL),
    **dict.fromkeys(["NonZero", "Shape", "Size"], INT64),
}


def is_float(value: Value) -> bool:
    return value.dtype in _FLOATS


class GraphBuilder:
    def __init__(self, name: str, opset: int, dtype: ir.DataType) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name=name)
        self._body: ir.Graph | None = None
        self.opset, self.dtype = opset, dtype
        self.scope = ""
        self._names: Counter[str] = Counter()
        self.weights: dict[object, Value] = {}
        self.matrices: dict[Weight, StoredMatrix] = {}
        """Where each quantised one is held."""
        self.rounded_inputs: dict[object, tuple[Value, Value]] = {}
        self.caches: list[tuple[Value, Value]] = []
        """Each cache as the graph takes it, and as it leaves it."""
        self.states: list[tuple[Value, Value]] = []
        self.memories: list[Value] = []
        self.constants: dict[object, Value] = {}
        self.functions: dict[object, ir.Function] = {}
        """By their content, so that equal ones are one."""

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        """Emit an operator with one output."""
        return self.node(op_type, *inputs, **attributes)[0]

    def node(
        self, op_type: str, *inputs: Operand, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> list[Value]:
        name = self.unique(op_type)
        floats = next((x.dtype for x in inputs if isinstance(x, Value) and is_float(x)), None) or self.dtype
        values = [None if operand is None else self._value(operand, floats) for operand in inputs]
        while values and values[-1] is None:
            values.pop()
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=name)
        typed_like = values[1 if op_type == "Where" else 0]
        dtype = attributes.get("to") or _RESULTS.get(op_type) or (typed_like.dtype if typed_like else None)
        assert dtype is not None
        for index, value in enumerate(node.outputs):
            value.name, value.dtype = f"{name}:{index}", dtype
        (self.graph if self._body is None else self._body).append(node)
        self.graph.opset_imports.setdefault(domain, 1)
        return list(node.outputs)

    @contextmanager
    def subgraph(self, inputs: list[Value]) -> Iterator[ir.Graph]:
        """Nodes go into it meanwhile. They may read any value that was emitted before."""
        self._body = ir.Graph(inputs, [], nodes=[], name=self.unique("body"))
        try:
            yield self._body
        finally:
            self._body = None

    def upcast(self, x: Value) -> Value:
        """In fp32, for arithmetic that half precision would overflow or round away."""
        return x if x.dtype is FLOAT else self("Cast", x, to=FLOAT)

    def downcast(self, x: Value) -> Value:
        """In the graph's type."""
        return x if x.dtype is self.dtype else self("Cast", x, to=self.dtype)

    def reduce(self, op_type: str, x: Value, axis: int, keepdims: bool) -> Value:
        # Axes became an input in opset 13 for ReduceSum, and in opset 18 for the other reductions.
        if op_type == "ReduceSum" or self.opset >= 18:
            return self(op_type, x, [axis], keepdims=int(keepdims))
        return self(op_type, x, axes=[axis], keepdims=int(keepdims))

    def zeros(self, shape: tuple[int, ...], like: Value) -> Value:
        assert like.dtype is not None
        return self.constant(np.zeros(shape, like.dtype.numpy()))

    def stored(
        self, key: object, dtype: ir.DataType, shape: tuple[int, ...], load: Callable[[], np.ndarray]
    ) -> Value:
        """A weight of any type. Those with one key are one tensor, in all of a bundle's graphs."""
        if key not in self.weights:
            lazy = ir.LazyTensor(
                lambda: ir.tensor(load().astype(dtype.numpy(), copy=False)), dtype, ir.Shape(shape)
            )
            self.weights[key] = self._register("weight", lazy)
        return self.weights[key]

    def constant(self, array: np.ndarray) -> Value:
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = self._register("constant", ir.tensor(array))
        return self.constants[key]

    def weight(self, weight: Weight) -> Value:
        return self._value(weight, self.dtype)

    def _value(self, operand: Value | Weight | int | float | list[int], floats: ir.DataType) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, int | float | list):
            return self.constant(
                np.array(operand, floats.numpy() if isinstance(operand, float) else np.int64)
            )
        if (operand, floats) not in self.weights:
            lazy = ir.LazyTensor(
                lambda: ir.tensor(operand.load().to(_FLOATS[floats]).contiguous()),
                floats,
                ir.Shape(operand.shape),
            )
            self.weights[operand, floats] = self._register("weight", lazy)
        return self.weights[operand, floats]

    def _register(self, kind: str, tensor: ir.TensorProtocol) -> Value:
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(
            name=self.unique(kind), type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor
        )
        self.graph.register_initializer(value)
        return value

    def unique(self, leaf: str) -> str:
        name = f"{self.scope}/{leaf}"
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"
