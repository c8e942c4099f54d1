"""Builds ONNX nodes, constants and weights, each named after the scope that needs it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript

from blockc.bundle.manifest import StoredMatrix
from blockc.dtypes import DType
from blockc.errors import CompilerBug
from blockc.frontend.weights import Weight
from blockc.frontend.weights.tensors import torch_dtype

Value = ir.Value
Operand = Value | Weight | int | float | list[int] | None
"""An int or list becomes an int64 constant, and None an omitted input. A float or a weight takes the
type of the node's first floating-point value, or else the graph's."""

BOOL, FLOAT, INT32, INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64

_FLOATS = {ir.DataType(dtype.onnx_type): torch_dtype(dtype) for dtype in DType}
_RESULTS = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"], BOOL),
    **dict.fromkeys(["NonZero", "Shape", "Size"], INT64),
}


def is_float(value: Value) -> bool:
    return value.dtype in _FLOATS


class GraphBuilder(onnxscript.BuilderBase):
    """`emit.Gather(x, ids, axis=1)` adds a node, and onnxscript holds it to the operator's schema.

    Shapes are not inferred: the IR knows them, and most depend on the call.
    """

    def __init__(self, name: str, opset: int, dtype: DType) -> None:
        super().__init__(features=onnxscript.BuilderFeature.SCHEMA_PARTITION)
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name=name)
        self.opset = opset
        self.dtype = ir.DataType(dtype.onnx_type)
        self.scope = ""
        self.weights: dict[object, Value] = {}
        self.matrices: dict[Weight, StoredMatrix] = {}
        """Where each quantised matrix is stored."""
        self.constants: dict[object, Value] = {}
        self.functions: dict[object, ir.Function] = {}
        """Keyed by their content, so that equal functions are stored once."""
        self._open_graph = self.graph
        self._names: Counter[str] = Counter()

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.op, op_type)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        return self.node(op_type, *inputs, **attributes)[0]

    def node(
        self, op_type: str, *inputs: Operand, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> list[Value]:
        if not (domain or onnx.defs.has(op_type, self.opset)):
            raise CompilerBug(f"{self.scope}: opset {self.opset} has no operator {op_type}")
        floats = next((x.dtype for x in inputs if isinstance(x, Value) and is_float(x)), None) or self.dtype
        values = [None if operand is None else self._value(operand, floats) for operand in inputs]
        typed_like = values[1 if op_type == "Where" else 0]
        dtype = attributes.get("to") or _RESULTS.get(op_type) or (typed_like.dtype if typed_like else None)
        name = self.unique(op_type)
        results = [ir.val(f"{name}:{index}", dtype) for index in range(outputs)]
        version = 1 if domain else self.opset
        self.call_op(op_type, values, attributes, domain=domain, version=version, outputs=results, name=name)
        return results

    def _add_node(self, node: ir.Node) -> None:
        self._open_graph.append(node)

    def _add_initializer(self, value: Value) -> None:
        self.graph.register_initializer(value)

    def _record_opset(self, domain: str, version: int | None) -> None:
        self.graph.opset_imports.setdefault(domain, version or 1)

    @contextmanager
    def subgraph(self, inputs: list[Value]) -> Iterator[ir.Graph]:
        """New nodes go into the subgraph meanwhile. They may read any value that was emitted before."""
        self._open_graph = ir.Graph(inputs, [], nodes=[], name=self.unique("body"))
        try:
            yield self._open_graph
        finally:
            self._open_graph = self.graph

    def upcast(self, x: Value) -> Value:
        """To fp32, for arithmetic that half precision would overflow or round away."""
        return x if x.dtype is FLOAT else self.Cast(x, to=FLOAT)

    def downcast(self, x: Value) -> Value:
        """To the graph's type."""
        return x if x.dtype is self.dtype else self.Cast(x, to=self.dtype)

    def reduce(self, op_type: str, x: Value, axis: int, keepdims: bool) -> Value:
        # Axes became an input in opset 13 for ReduceSum, and in opset 18 for the other reductions.
        if op_type == "ReduceSum" or self.opset >= 18:
            return self.op(op_type, x, [axis], keepdims=int(keepdims))
        return self.op(op_type, x, axes=[axis], keepdims=int(keepdims))

    def size(self, x: Value, axes: int | list[int]) -> Value:
        return self.Gather(self.Shape(x), axes)

    def arange(self, count: Operand) -> Value:
        return self.Range(0, count, 1)

    def split(self, x: Value, sizes: Sequence[int], axis: int = 1) -> list[Value]:
        return self.node("Split", x, list(sizes), axis=axis, outputs=len(sizes))

    def stored(
        self, key: object, dtype: ir.DataType, shape: tuple[int, ...], load: Callable[[], Any]
    ) -> Value:
        """A weight, which is loaded only when it is written. All of a bundle's graphs share it by its key."""
        if key not in self.weights:
            lazy = ir.LazyTensor(lambda: ir.tensor(load()), dtype, ir.Shape(shape))
            self.weights[key] = self.initializer(lazy, self.unique("weight"))
        return self.weights[key]

    def weight(self, weight: Weight, dtype: ir.DataType) -> Value:
        return self.stored(
            (weight, dtype), dtype, weight.shape, lambda: weight.load().to(_FLOATS[dtype]).contiguous()
        )

    def constant(self, array: np.ndarray) -> Value:
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = self.initializer(ir.tensor(array), self.unique("constant"))
        return self.constants[key]

    def unique(self, leaf: str) -> str:
        name = f"{self.scope}/{leaf}"
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"

    def _value(self, operand: Value | Weight | int | float | list[int], floats: ir.DataType) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, int | float | list):
            return self.constant(
                np.array(operand, floats.numpy() if isinstance(operand, float) else np.int64)
            )
        return self.weight(operand, floats)
