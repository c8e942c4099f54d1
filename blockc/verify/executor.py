"""The interpreter as a runner, on the CPU. It notices where fp16 overflows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from blockc.backends.runner import BoundCache, EntryRunner, Step, Tensors
from blockc.onnx.interpreter.evaluation import Interpreter, read, several
from blockc.onnx.interpreter.quantized import UNROUNDED
from blockc.onnx.interpreter.table import DTYPES, OPERATORS

_LARGEST_KEPT_BYTES = 2**16


class Executor(Interpreter, EntryRunner):
    device = "the CPU, with PyTorch operators in the graph's own types"

    def __init__(self, model: ir.Model, extra_outputs: Sequence[str] = (), exact: bool = False) -> None:
        """If `exact`, no product rounds its input."""
        super().__init__(model, OPERATORS | UNROUNDED if exact else OPERATORS)
        self._nodes = list(model.graph)
        self._inputs = {str(x.name): x for x in model.graph.inputs}
        by_name = {x.name: x for node in self._nodes for x in node.outputs}
        self._outputs = [*model.graph.outputs, *(by_name[name] for name in extra_outputs)]
        self._types = {name: DTYPES.get(x.dtype or ir.DataType.UNDEFINED) for name, x in self._inputs.items()}
        self._kept: dict[int, torch.Tensor] = {}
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
        with torch.autocast("cpu", enabled=False):
            given = {x: inputs[name] for name, x in self._inputs.items()}
            found = self.evaluate(self._nodes, given, self._outputs)
        return {str(x.name): tensor for x, tensor in zip(self._outputs, found, strict=True)}

    def _apply(self, node: ir.Node, entry: Callable[..., Any], operands: list[Any], name: str) -> Any:
        results = entry(*operands)
        if _overflowed(operands, several(results)) and name not in self.overflows:
            self.overflows.append(name)
        return results

    def _constant(self, tensor: ir.TensorProtocol) -> torch.Tensor:
        """Large weights are read at each use, so that memory follows the largest one."""
        if tensor.nbytes > _LARGEST_KEPT_BYTES:
            return read(tensor)
        if id(tensor) not in self._kept:
            self._kept[id(tensor)] = read(tensor)
        return self._kept[id(tensor)]


def _arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: (x.float() if x.is_floating_point() else x).numpy() for name, x in tensors.items()}


def _overflowed(operands: Sequence[torch.Tensor | None], results: Sequence[torch.Tensor | None]) -> bool:
    if all(x is None or x.dtype != torch.float16 or x.isfinite().all() for x in results):
        return False
    return all(x is None or x.float().isfinite().all() for x in operands)
