"""Holds each product that rounds its input to integer arithmetic on that same input."""

from collections.abc import Sequence

import numpy as np
import onnx_ir
import torch
from torch import Tensor

from blockc.backends.runner import Tensors
from blockc.bundle.folder import GRAPH, Bundle
from blockc.bundle.signature import FORWARD
from blockc.errors import CheckError
from blockc.onnx.interpreter.quantized import block_matrix
from blockc.spec import SpecFile
from blockc.verify.comparison import place_of
from blockc.verify.rows import Probe
from blockc.verify.runners import OnCpu

# Of the sum of the terms' magnitudes, what adding them in fp32 may lose.
_FP32_SLACK = 2.0**-19
_NEAR_A_TIE = 1e-4
_MAX_TOKENS = 320


def check_kernels(bundle: Bundle, file: SpecFile, probes: Sequence[Probe]) -> int:
    """Returns the number of such products. Runtimes have one kernel for one token, and others for more."""
    if not bundle.manifest.rounds_activations:
        return 0
    graph = onnx_ir.load(bundle.path / GRAPH).graph
    nodes = [node for node in graph if node.op_type in ("MatMulIntegerToFloat", "MatMulNBits")]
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
        if not (_matches_by_block if node.op_type == "MatMulNBits" else _matches_by_token)(node, found):
            scope = str(node.name).rpartition("/")[0]
            raise CheckError(
                f"on this machine the kernel of `{scope}` does not match integer arithmetic on its own input",
                "this is a fault in blockc or the runtime; upgrade it, or compile without --quantize",
                place_of(file, scope),
            )
    return len(nodes)


def _operands(node: onnx_ir.Node) -> list[onnx_ir.Value]:
    """The node's input, and if that is quantised, the value that it was rounded from."""
    x = node.inputs[0]
    producer = x.producer() if x else None
    before = producer.inputs[:1] if producer and producer.op_type == "QuantizeLinear" else ()
    return [value for value in (x, *before) if value is not None]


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
    slack = doubt.flatten(1).float() @ matrix.abs().t() + _FP32_SLACK * terms
    return any(
        bool(((result - bias - each.flatten(1) @ matrix.double().t()).abs() <= slack).all())
        for each in (ratios.round() * scales, blocks)
    )
