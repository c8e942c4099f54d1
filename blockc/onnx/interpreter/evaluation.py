"""Walks a graph, one table entry per node, and into its local functions."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from blockc.onnx.conventions import FUNCTIONS, function_kind
from blockc.onnx.interpreter import (
    attention,  # noqa: F401 (they fill the table)
    operators,  # noqa: F401 (they fill the table)
    quantized,  # noqa: F401 (they fill the table)
)
from blockc.onnx.interpreter.table import DTYPES, Table, Unmodelled

_OPSETS = range(17, 25)
# PyTorch cannot read these types from NumPy.
_AS_BITS: dict[ir.DataType, Any] = {ir.DataType.BFLOAT16: np.int16, ir.DataType.FLOAT8E4M3FN: np.int8}


class Interpreter:
    def __init__(self, model: ir.Model, table: Table) -> None:
        """A local function that the table names is that entry, and any other is its body.

        Raises `Unmodelled` for any operator, attribute, input or output that the table does not model.
        """
        if model.opset_imports[""] not in _OPSETS:
            raise Unmodelled(f"opset {model.opset_imports['']}")
        self._functions = model.functions
        self._entries = {
            node: _bind(node, table)
            for body in (model.graph, *model.functions.values())
            for node in body
            if node.op_type != "Constant"
            and (_name(node) in table or node.op_identifier() not in model.functions)
        }

    def evaluate(
        self,
        nodes: Sequence[ir.Node],
        given: Mapping[ir.Value, Any],
        wanted: Sequence[ir.Value],
        scope: str = "",
    ) -> list[Any]:
        live = dict(given)
        kept = set(wanted)
        last_uses = {value: node for node in nodes for value in node.inputs}
        for node in nodes:
            operands = [None if value is None else self._fetch(value, live) for value in node.inputs]
            _keep(node, self._results(node, operands, f"{scope}{node.name}"), live, kept)
            for value in node.inputs:
                if value is not None and last_uses[value] is node and value not in kept:
                    live.pop(value, None)
        return [live[value] for value in wanted]

    def _apply(self, node: ir.Node, entry: Callable[..., Any], operands: list[Any], name: str) -> Any:
        raise NotImplementedError

    def _constant(self, tensor: ir.TensorProtocol) -> Any:
        raise NotImplementedError

    def _fetch(self, value: ir.Value, live: Mapping[ir.Value, Any]) -> Any:
        return (
            live[value] if value in live or value.const_value is None else self._constant(value.const_value)
        )

    def _results(self, node: ir.Node, operands: list[Any], name: str) -> Sequence[Any]:
        if node.op_type == "Constant":
            return [self._constant(node.attributes["value"].as_tensor())]
        if node in self._entries:
            return several(self._apply(node, self._entries[node], operands, name))
        body = self._functions[node.op_identifier()]
        return self.evaluate(
            list(body), dict(zip(body.inputs, operands, strict=True)), body.outputs, f"{name}."
        )


def several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _keep(
    node: ir.Node, results: Sequence[Any], live: dict[ir.Value, Any], wanted: Collection[ir.Value]
) -> None:
    for index, value in enumerate(node.outputs):
        if index < len(results) and results[index] is not None:
            live[value] = results[index]
        elif value.uses() or value in wanted:
            raise Unmodelled(f"{node.name}: output {index} of {node.op_type}")


def _name(node: ir.Node) -> tuple[str, str]:
    return node.domain, function_kind(node.op_type) if node.domain == FUNCTIONS else node.op_type


def _bind(node: ir.Node, table: Table) -> Callable[..., Any]:
    """An entry's signature is what it models: inputs by position, attributes by keyword."""
    function = table.get(_name(node))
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


def read(constant: ir.TensorProtocol) -> torch.Tensor:
    array = constant.numpy()
    array = array.astype(np.int8) if constant.dtype is ir.DataType.INT4 else array
    tensor = torch.tensor(array.view(_AS_BITS.get(constant.dtype, array.dtype)))
    del array
    if isinstance(constant, ir.ExternalTensor):
        constant.release()
    return tensor.view(DTYPES[constant.dtype])
