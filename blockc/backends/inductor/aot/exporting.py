"""One piece of a graph as an exported program, which holds for all sizes within the bundle's limits."""

import math
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from blockc.backends.buckets import MIN_LENGTH
from blockc.backends.inductor.aot.kernels import reshaped
from blockc.backends.inductor.aot.pieces import Piece
from blockc.backends.inductor.aot.tracer import Tracer
from blockc.bundle.signature import BATCH, MEMORY, READS, SEQUENCE, token_axis
from blockc.onnx.interpreter.table import DTYPES

# The sizes that Inductor tunes its kernels for, unless the user names others.
_USUAL_SIZES = {BATCH: 6, SEQUENCE: 112, MEMORY: 80, "capacity": 320, READS: 5}
_USUAL_TOKENS = {token_axis(SEQUENCE): 640, token_axis(MEMORY): 448}


def _usual_sizes(optimize_for: tuple[int, int] | None) -> dict[str, int]:
    """They all differ, and none is 1, so that PyTorch cannot take two axes for one or an axis for fixed."""
    if optimize_for is None:
        return _USUAL_SIZES | _USUAL_TOKENS
    rows, length = optimize_for
    wanted = {BATCH: rows, SEQUENCE: length, READS: rows, MEMORY: length, "capacity": 2 * length}
    sizes: dict[str, int] = {}
    for axis, size in (wanted | dict.fromkeys(_USUAL_TOKENS, rows * length)).items():
        sizes[axis] = next(x for x in count(max(size, 2)) if x not in sizes.values())
    return sizes


def export(
    piece: Piece,
    tracer: Tracer,
    device: torch.device,
    limits: Mapping[str, int],
    in_place: Mapping[str, str],
    optimize_for: tuple[int, int] | None = None,
) -> torch.export.ExportedProgram:
    """`in_place` names each output that is not returned, and the cache that it replaces."""
    usual = _usual_sizes(optimize_for)
    layout = {x.name for x in piece.inputs}
    fixed: dict[int | str, int] = {SEQUENCE: 1} if tracer.is_step else {}
    shapes = [[fixed.get(axis, axis) for axis in _axes(x)] for x in piece.inputs]
    names = {axis for shape in shapes for axis in shape if isinstance(axis, str)}
    least = {name: MIN_LENGTH if f"{name}.columns" in layout else 1 for name in names}
    dims = {
        name: torch.export.Dim(name, min=least[name], max=max(limits[name], 2 * usual[name]))
        for name in names
    }
    examples = tuple(
        torch.empty([usual.get(str(axis)) or int(axis) for axis in shape], dtype=dtype_of(x), device=device)
        for x, shape in zip(piece.inputs, shapes, strict=True)
    )
    dynamic = tuple(
        {at: dims[axis] for at, axis in enumerate(shape) if isinstance(axis, str)} for shape in shapes
    )
    # With named sizes, a program that holds only for some of them is refused. Deferring such conditions to
    # run time is no way out: Inductor 2.13 then takes false ones for true, and miscompiles reshapes.
    return torch.export.export(
        _Traced(piece, tracer, in_place), examples, dynamic_shapes=(dynamic,), strict=False
    )


def dtype_of(value: ir.Value) -> torch.dtype:
    assert value.dtype
    return DTYPES[value.dtype]


class _Traced(torch.nn.Module):
    def __init__(self, piece: Piece, tracer: Tracer, in_place: Mapping[str, str]) -> None:
        super().__init__()
        self._parts = piece, tracer, in_place

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        piece, tracer, in_place = self._parts
        given = dict(zip(piece.inputs, tensors, strict=True))
        sizes: dict[int | str, Any] = {
            axis: size for x in given for axis, size in zip(_axes(x), given[x].shape, strict=True)
        }
        flat = {x: tensor.view(_shape(x, sizes)) if _is_folded(x) else tensor for x, tensor in given.items()}
        found = dict(zip(piece.outputs, tracer.evaluate(piece.nodes, flat, piece.outputs), strict=True))
        by_name = {x.name: tensor for x, tensor in given.items()}
        for x, tensor in found.items():
            if x.name in in_place and (cache := by_name[in_place[str(x.name)]]) is not tensor:
                cache.copy_(tensor)
        return tuple(
            reshaped(tensor, [sizes.get(axis, axis) for axis in _axes(x)] if _is_folded(x) else tensor.shape)
            for x, tensor in found.items()
            if x.name not in in_place
        )


def _factors(value: ir.Value) -> list[Sequence[int | str]]:
    assert value.shape is not None
    return [[axis] if isinstance(axis, int) else str(axis).split("*") for axis in value.shape]


def _axes(value: ir.Value) -> list[int | str]:
    """Between pieces an axis `batch*sequence` is two, since no input's size may be a product of others."""
    return [factor for axis in _factors(value) for factor in axis]


def _is_folded(value: ir.Value) -> bool:
    return any(len(axis) > 1 for axis in _factors(value))


def _shape(value: ir.Value, sizes: Mapping[int | str, Any]) -> list[int]:
    return [math.prod(sizes[factor] for factor in axis) for axis in _factors(value)]
