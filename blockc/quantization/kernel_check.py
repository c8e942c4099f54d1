"""Holds each product that rounds its input to exact arithmetic on that same input."""

from collections.abc import Sequence

import numpy as np
import onnx_ir
import torch
from torch import Tensor

from blockc.backends.runner import Tensors
from blockc.bundle.folder import GRAPH, Bundle
from blockc.bundle.signature import FORWARD
from blockc.errors import CheckError
from blockc.onnx.interpreter.evaluation import read
from blockc.onnx.interpreter.quantized import block_matrix
from blockc.onnx.interpreter.table import DTYPES
from blockc.spec import SpecFile
from blockc.verify.comparison import place_of
from blockc.verify.products import fast_linear
from blockc.verify.rows import Probe
from blockc.verify.runners import OnCpu

# Of the sum of the terms' magnitudes, what adding them in fp32 may lose.
_FP32_SLACK = 2.0**-19
_NEAR_A_TIE = 1e-4
_MAX_TOKENS = 320
# E4M3 has eight steps below 2^-6 and in each power of two from there. Its very last is NaN.
_FP8_MAGNITUDES = torch.tensor(
    [step / 512 for step in range(8)] + [step * 2.0**power for power in range(-9, 6) for step in range(8, 16)]
)[:-1]


def check_kernels(bundle: Bundle, file: SpecFile, probes: Sequence[Probe]) -> int:
    """Returns the number of such products. Runtimes have one kernel for one token, and others for more."""
    if not bundle.manifest.rounds_activations:
        return 0
    graph = onnx_ir.load(bundle.path / GRAPH).graph
    nodes = [node for node in graph if node.op_type in _CHECKS and _rounds_its_input(node)]
    wanted = {str(value.name) for node in nodes for value in (*_operands(node), node.outputs[0])}
    runner = OnCpu(bundle).runner(
        bundle.manifest.exports[FORWARD], sorted(wanted - {x.name for x in graph.outputs})
    )
    by_size = sorted((probe for probe in probes if probe.real.any()), key=lambda probe: probe.real.sum())
    affordable = [probe for probe in by_size if probe.real.sum() <= _MAX_TOKENS] or by_size[:1]
    runs = [
        runner.run(affordable[at].inputs) for at in sorted({0, len(affordable) // 2, len(affordable) - 1})
    ]
    found = {name: np.concatenate([run[name] for run in runs]) for name in wanted}
    for node in nodes:
        if not _CHECKS[node.op_type](node, found):
            scope = str(node.name).rpartition("/")[0]
            raise CheckError(
                f"on this machine the kernel of `{scope}` does not match exact arithmetic on its own input",
                "this is a fault in blockc or the runtime; upgrade it, or compile without --quantize",
                place_of(file, scope),
            )
    return len(nodes)


def _rounds_its_input(node: onnx_ir.Node) -> bool:
    return node.op_type != "Gemm" or len(_operands(node)) > 1


def _operands(node: onnx_ir.Node) -> list[onnx_ir.Value]:
    """The node's input. If that is quantised, its codes and the value that they were rounded from."""
    x = _before("DequantizeLinear", node.inputs[0]) or node.inputs[0]
    return [value for value in (x, _before("QuantizeLinear", x)) if value is not None]


def _before(op_type: str, x: onnx_ir.Value | None) -> onnx_ir.Value | None:
    """The input of the node that gives x, if that node is of this type."""
    producer = x.producer() if x else None
    return producer.inputs[0] if producer and producer.op_type == op_type else None


def _tensors(node: onnx_ir.Node, found: Tensors) -> tuple[list[Tensor], dict[int, Tensor], Tensor]:
    constants = {
        at: torch.tensor(value.const_value.numpy())
        for at, value in enumerate(node.inputs)
        if value is not None and value.const_value is not None
    }
    operands = [torch.from_numpy(found[str(value.name)]).double() for value in _operands(node)]
    return operands, constants, torch.from_numpy(found[str(node.outputs[0].name)]).double()


def _matches_by_token(node: onnx_ir.Node, found: Tensors) -> bool:
    (codes, unrounded), constants, result = _tensors(node, found)
    # A token that has its own scale reaches an end of the range, unless it is all zeros.
    is_full = ((codes.amax(1) == 255) | (codes.amin(1) <= 1) | (unrounded == 0).all(1)).all()
    codes = codes - constants[4]
    exact = codes @ constants[1].double() * constants[3]  # float64 holds these sums exactly
    is_nearest = ((codes - unrounded).abs() <= 0.5 + _NEAR_A_TIE).all()
    return bool(is_full and is_nearest and ((result - exact).abs() <= _FP32_SLACK * exact.abs()).all())


def _matches_by_block(node: onnx_ir.Node, found: Tensors) -> bool:
    """A machine that has no such kernel computes the product unrounded, which is right too."""
    (x,), constants, result = _tensors(node, found)
    bits = node.attributes.get_int("bits", 4)
    matrix = block_matrix(constants[1], constants[2], constants.get(3), bits)
    blocks = torch.unflatten(x, 1, (constants[1].shape[1], -1))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    ratios = blocks / scales
    bias = constants.get(5, torch.zeros(1))
    # The kernel may round a near-tie either way.
    doubt = ((ratios % 1 - 0.5).abs() < _NEAR_A_TIE) * scales
    # It multiplies unsigned codes and subtracts their offset afterwards, so those are the terms that it adds.
    terms = (blocks.abs() + scales).sum(-1).float() @ constants[2].t() * 2**bits + bias.abs()
    slack = fast_linear(doubt.flatten(1).float(), matrix.abs()) + _FP32_SLACK * terms
    return any(
        bool(((result - bias - each.flatten(1) @ matrix.double().t()).abs() <= slack).all())
        for each in (ratios.round() * scales, blocks)
    )


def _matches_by_signed_token(node: onnx_ir.Node, found: Tensors) -> bool:
    """The codes are held to a list of all that the type has, so that no conversion vouches for itself."""
    (codes, unrounded), _, result = _tensors(node, found)
    (_, input_scale), (qweight, weight_scale) = (_constants_of(x) for x in node.inputs)
    grid = (
        _FP8_MAGNITUDES if _operands(node)[0].dtype is onnx_ir.DataType.FLOAT8E4M3FN else torch.arange(128.0)
    )
    unrounded = unrounded / input_scale
    above = torch.searchsorted(grid.double(), unrounded.abs()).clamp(1, len(grid) - 1)
    least = torch.minimum((grid[above] - unrounded.abs()).abs(), (grid[above - 1] - unrounded.abs()).abs())
    is_nearest = (
        torch.isin(codes.abs(), grid).all() and ((codes - unrounded).abs() <= least + _NEAR_A_TIE).all()
    )
    is_full = ((codes.abs().amax(1) == grid[-1]) | (unrounded == 0).all(1)).all()
    scale = input_scale * weight_scale
    exact, terms = (x @ w.t() * scale for x, w in ((codes, qweight), (codes.abs(), qweight.abs())))
    rounding = torch.finfo(DTYPES[node.outputs[0].dtype or onnx_ir.DataType.FLOAT])
    slack = rounding.eps * (exact.abs() + rounding.tiny) + _FP32_SLACK * terms
    return bool(is_full and is_nearest and ((result - exact).abs() <= slack).all())


def _constants_of(x: onnx_ir.Value | None) -> list[Tensor]:
    """The inputs of the node that gives x, in float64. One that is not a constant is empty."""
    producer = x.producer() if x else None
    assert producer
    tensors = (each.const_value if each else None for each in producer.inputs)
    return [torch.empty(0) if each is None else read(each).double() for each in tensors]


_CHECKS = {
    "MatMulIntegerToFloat": _matches_by_token,
    "MatMulNBits": _matches_by_block,
    "Gemm": _matches_by_signed_token,
}
