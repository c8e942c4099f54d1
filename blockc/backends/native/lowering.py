"""The compile side: the `cpu` target's graphs, and the IR with each weight's place in their data file."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir

from blockc.backends.native import weights
from blockc.backends.native.weights import Stored, StoredByBlock, StoredByToken, StoredTensor
from blockc.bundle.folder import ENTRY_GRAPHS, WEIGHTS
from blockc.bundle.manifest import Fusion
from blockc.dtypes import DType
from blockc.frontend.weights import Parameters, Weight
from blockc.ir import ops
from blockc.ir.entries import Program
from blockc.ir.serialization import encode
from blockc.onnx import experts
from blockc.onnx.config import LoweringConfig
from blockc.onnx.lowering import FUSIBLE, Lowered
from blockc.quantization.matrix import quantized_parts

_ALIGNMENT = 64
_KERNELS: dict[type[ops.Op], str] = {
    ops.Attention: "a tiled kernel",
    ops.MoE: "products on each expert's own tokens",
    ops.AddNorm: "an epilogue and a pass over the rows",
    ops.LinearActivate: "a product's epilogue",
}


def with_plain_experts(config: LoweringConfig) -> LoweringConfig:
    """ONNX Runtime's kernel for experts wants their weights rearranged, so the file would hold them twice."""
    return replace(config, rules=tuple(rule for rule in config.rules if rule.emit is not experts.fused.emit))


def write_entries(
    folder: Path, program: Program, lowered: Mapping[str, Lowered], parameters: Parameters
) -> list[Fusion]:
    with (folder / WEIGHTS).open("a+b") as file:
        locator = _Locator(file, [lowered[ENTRY_GRAPHS[name]] for name in program.entries], parameters)
        encoded = encode(dict(program.entries), locator.replacement)
    (folder / weights.PROGRAM).write_text(json.dumps(encoded, separators=(",", ":")), encoding="utf-8")
    return [
        Fusion(
            scope=str(node.scope), pattern=FUSIBLE[type(node.op)], kernel=_KERNELS[type(node.op)], reasons=()
        )
        for graph in program.entries.values()
        for node in graph.nodes
        if type(node.op) in _KERNELS
    ]


class _Locator:
    """Finds a weight in the data file. One that the graphs hold inline, or in another form, is appended."""

    def __init__(self, file: BinaryIO, graphs: list[Lowered], parameters: Parameters) -> None:
        self._file = file
        self._graphs = graphs
        self._names = {id(weight): name for name, weight in parameters.items()}
        self._found: dict[Weight, Stored] = {}

    def replacement(self, value: Any) -> Stored | None:
        if isinstance(value, Stored) or not hasattr(value, "load"):
            return None
        if value not in self._found:
            self._found[value] = self._quantized(value) if quantized_parts(value) else self._floats(value)
        return self._found[value]

    def _floats(self, weight: Weight) -> StoredTensor:
        key = weight, onnx_ir.DataType.FLOAT
        held = (each.weights[key].const_value for each in self._graphs if key in each.weights)
        return self._place(
            next(filter(None, held), None) or onnx_ir.tensor(weight.load().contiguous().numpy())
        )

    def _quantized(self, weight: Weight) -> Stored:
        parts = quantized_parts(weight)
        first = parts[0]
        graph = next(each for each in self._graphs if first in each.matrices)
        held = graph.model.graph.initializers
        tensors = {
            field: self._place(tensor)
            for field, name in graph.matrices[first].tensors.items()
            if (tensor := held[name].const_value) is not None
        }
        names = tuple(self._names[id(part)] for part in parts)
        codes, scales = tensors["qweight"], tensors["scales"]
        if first.format.block:
            zero_points = tensors.get("zero_points")
            return StoredByBlock(
                names, weight.shape, first.format.bits, first.block, codes, scales, zero_points
            )
        extras = tensors.get("smoothing"), tensors.get("outliers"), tensors.get("outlier_weights")
        return StoredByToken(names, weight.shape, codes, scales, *extras)

    def _place(self, tensor: onnx_ir.TensorProtocol) -> StoredTensor:
        values = tensor.numpy()
        if isinstance(tensor, onnx_ir.ExternalTensor):
            offset = tensor.offset or 0
        else:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            offset = self._file.tell()
            self._file.write(values.tobytes())
        stored = StoredTensor(offset, values.dtype.name, values.shape, _narrowest(values).value)
        del values
        if isinstance(tensor, onnx_ir.ExternalTensor):
            tensor.release()
        return stored


def _narrowest(values: np.ndarray) -> DType:
    if values.dtype != np.float32:
        return DType.FP32
    used_bits = int(np.bitwise_or.reduce(values.view(np.uint32), axis=None))
    if not used_bits & 0xFFFF:
        return DType.BF16
    with np.errstate(over="ignore"):
        fits = not used_bits & 0x1FFF and np.array_equal(values.astype(np.float16), values)
    return DType.FP16 if fits else DType.FP32
