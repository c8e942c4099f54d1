"""Walks a graph, one table entry per node."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from blockc.engines import BoundCache, Step, Tensors
from blockc.executor import attention, operators, quantized  # noqa: F401 (they fill the table)
from blockc.executor.table import DTYPES, OPERATORS, Unmodelled

__all__ = ["Executor", "Unmodelled"]

_OPSETS = range(17, 25)
_LARGEST_KEPT_BYTES = 2**16


class Executor:
    device = "the CPU, with PyTorch operators in the graph's own types"
    groups_rows = False

    def __init__(self, model: ir.Model, extra_outputs: Sequence[str] = ()) -> None:
        """Raises `Unmodelled` for any operator, attribute, input or output that it does not model."""
        graph = model.graph
        if graph.opset_imports[""] not in _OPSETS:
            raise Unmodelled(f"opset {graph.opset_imports['']}")
        self._steps = [(node, _bind(node)) for node in graph]
        self._outputs = [*(str(value.name) for value in graph.outputs), *extra_outputs]
        self._last_uses = {value.name: node for node in graph for value in node.inputs if value is not None}
        self._types = {value.name: DTYPES.get(value.dtype or ir.DataType.UNDEFINED) for value in graph.inputs}
        self._kept: dict[ir.Value, torch.Tensor] = {}
        self.overflows: list[str] = []
        """The nodes at which finite values have become infinite in fp16, in the order met."""

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        """Half-precision outputs come back as float32."""
        return _arrays(self._evaluate({name: torch.tensor(array) for name, array in inputs.items()}))

    def zeros(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.zeros(shape, dtype=self._types[name])

    def hold(self, name: str, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=self._types[name])

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        def step(inputs: Tensors) -> dict[str, np.ndarray]:
            found = self._evaluate(
                {name: torch.tensor(array) for name, array in inputs.items()}
                | {cache.past: cache.buffer for cache in caches}
            )
            for cache in caches:
                if cache.present:
                    cache.buffer.copy_(found.pop(cache.present))
            return _arrays(found)

        return step

    @torch.no_grad()
    def _evaluate(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        live: dict[str | None, torch.Tensor] = dict(inputs.items())
        for node, compute in self._steps:
            operands = [None if value is None else self._fetch(value, live) for value in node.inputs]
            with torch.autocast("cpu", enabled=False):
                results = compute(*operands)
            results = results if isinstance(results, tuple) else (results,)
            for index, value in enumerate(node.outputs):
                if index < len(results) and results[index] is not None:
                    live[value.name] = results[index]
                elif value.uses() or value.name in self._outputs:
                    raise Unmodelled(f"{node.name}: output {index} of {node.op_type}")
            if _overflowed(operands, results) and node.name not in self.overflows:
                self.overflows.append(str(node.name))
            for name in (value.name for value in node.inputs if value is not None):
                if self._last_uses[name] is node and name not in self._outputs:
                    live.pop(name, None)
        return {name: live[name] for name in self._outputs}

    def _fetch(self, value: ir.Value, live: dict[str | None, torch.Tensor]) -> torch.Tensor:
        """Large weights are read at each use, so that memory follows the largest one."""
        if (constant := value.const_value) is None:
            return live[value.name]
        if constant.nbytes > _LARGEST_KEPT_BYTES:
            return _read(constant)
        if value not in self._kept:
            self._kept[value] = _read(constant)
        return self._kept[value]


def _arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: (x.float() if x.is_floating_point() else x).numpy() for name, x in tensors.items()}


def _bind(node: ir.Node) -> Callable[..., Any]:
    """An entry's signature is what it models: inputs by position, attributes by keyword."""
    function = OPERATORS.get((node.domain, node.op_type))
    if function is None:
        raise Unmodelled(f"{node.name}: the operator {node.domain}::{node.op_type}")
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*node.inputs, **attributes)
    except TypeError as error:
        raise Unmodelled(f"{node.name}: {node.op_type} with these inputs and attributes ({error})") from None
    for name, given in bound.arguments.items():
        if signature.parameters[name].annotation is None and given is not None:
            raise Unmodelled(f"{node.name}: the input `{name}` of {node.op_type}")
    return partial(function, **attributes)


def _read(constant: ir.TensorProtocol) -> torch.Tensor:
    array = constant.numpy()
    array = array.astype(np.int8) if constant.dtype is ir.DataType.INT4 else array
    tensor = torch.tensor(array.view(np.int16) if constant.dtype is ir.DataType.BFLOAT16 else array)
    del array
    if isinstance(constant, ir.ExternalTensor):
        constant.release()
    return tensor.view(DTYPES[constant.dtype])


def _overflowed(operands: Sequence[torch.Tensor | None], results: Sequence[torch.Tensor | None]) -> bool:
    if all(x is None or x.dtype != torch.float16 or x.isfinite().all() for x in results):
        return False
    return all(x is None or x.isfinite().all() for x in operands)
