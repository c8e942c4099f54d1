"""The table of operators.

An entry takes the node's inputs by position and its attributes by keyword. An input annotated
`None` only holds its place: a node that supplies it is refused.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir as ir
import torch

from blockc.errors import CompilerBug

F = TypeVar("F", bound=Callable[..., Any])

Table = dict[tuple[str, str], Callable[..., Any]]
OPERATORS: Table = {}
DTYPES = {
    ir.DataType.BOOL: torch.bool,
    ir.DataType.INT4: torch.int8,
    ir.DataType.INT8: torch.int8,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    ir.DataType.FLOAT8E4M3FN: torch.float8_e4m3fn,
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}


class Unmodelled(CompilerBug):
    """The graph holds something whose meaning the interpreter would have to guess."""

    def __str__(self) -> str:
        return f"the interpreter does not model {self.args[0]}"


def operator(name: str, domain: str = "", table: Table = OPERATORS) -> Callable[[F], F]:
    def register(function: F) -> F:
        table[domain, name] = function
        return function

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unmodelled(what)


def common_type(*tensors: torch.Tensor | None) -> torch.dtype:
    """PyTorch would promote mixed types, where a runtime refuses the graph."""
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    require(len(dtypes) == 1, f"operands of mixed types {sorted(map(str, dtypes))}")
    return dtypes.pop()
