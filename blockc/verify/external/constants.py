"""Gives a widened graph's constants their digits back.

In fp16 the square root of 2 is 1.4141, and that alone would fail an fp32 budget. A constant is restored only
if it is the rounding of a value that the spec implies, so a wrong constant stays wrong.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from blockc.kinds import QUICK_GELU_SLOPE
from blockc.runtime.budget import MANTISSA_BITS
from blockc.spec import Spec
from blockc.spec.model import RopeFrequencies
from blockc.verify.external.file import float32, float_constants
from blockc.verify.external.precision import HALVES

_GELU = (math.sqrt(2), 0.044715, math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi))
_SMALLEST_FP16 = 2.0**-24


@np.errstate(all="ignore")
def restore_constants(
    model: ir.Model, spec: Spec, halves: Mapping[str, ir.DataType], weights: Collection[str] = ()
) -> list[ir.Value]:
    """Returns the constants that may have lost digits and are neither `weights` nor implied by the spec."""
    uncertain = []
    usual = next(iter(halves.values()))
    for value in float_constants(model):
        if value.name in weights:
            continue
        stored = float32(value.const_value)
        dtype = halves.get(str(value.name), usual)
        # An exporter folds the cast of a half-precision constant into an fp32 constant.
        if value.name not in halves and (stored != stored.astype(dtype.numpy()).astype(np.float32)).any():
            continue
        if (exact := _implied(stored, dtype, spec)) is not None:
            value.const_value = ir.tensor(exact.astype(np.float32), name=value.name)
        elif value.name in halves and not _is_exact(stored).all():
            uncertain.append(value)
    return uncertain


def perturb(values: Collection[ir.Value], halves: Mapping[str, ir.DataType]) -> None:
    """Moves each element by about as much as its rounding may have."""
    random = np.random.default_rng(0)
    for value in values:
        stored = float32(value.const_value)
        step = _roundoff(halves[str(value.name)])
        moves = np.float32(step / 2) * (2 * random.integers(2, size=stored.shape, dtype=np.int8) - 1)
        moved = np.where(_is_exact(stored), stored, stored * (1 + moves))
        value.const_value = ir.tensor(moved.astype(np.float32), name=value.name)


def _roundoff(dtype: ir.DataType) -> float:
    """The largest relative error of a rounding."""
    return float(2.0 ** -(MANTISSA_BITS[HALVES[dtype]] + 1))


def _is_exact(stored: np.ndarray) -> np.ndarray:
    """Where a value is taken to be exact: whole numbers, a mask's fill values, and powers of two."""
    return np.asarray((stored == np.round(stored)) | np.isnan(stored) | (np.abs(np.frexp(stored)[0]) == 0.5))


def _implied(stored: np.ndarray, dtype: ir.DataType, spec: Spec) -> np.ndarray | None:
    # Converters raise what fp16 cannot hold, such as an eps, to one of its smallest values.
    floor = 2 * _SMALLEST_FP16 if dtype is ir.DataType.FLOAT16 else 0.0

    def rounds_to(exact: np.ndarray | float, found: np.ndarray, slack: float = 0.0) -> bool:
        return bool((np.abs(found - exact) <= 1.01 * _roundoff(dtype) * np.abs(exact) + floor + slack).all())

    if not (stored.any() and np.isfinite(stored).all()):
        return None
    if (stored == (first := stored.flat[0])).all():
        near = [each for each in _implied_scalars(spec) if rounds_to(each, np.abs(first))]
        best = min(near, key=lambda each: abs(each - abs(first)), default=None)
        return None if best is None else np.full(stored.shape, math.copysign(best, first))
    for rope in _ropes(spec):
        if stored.size == len(rope.frequencies) and rounds_to(np.array(rope.frequencies), stored.ravel()):
            return np.reshape(rope.frequencies, stored.shape)
        rows = stored.reshape(-1, stored.shape[-1])
        for at, start in enumerate(rope_tables(rope, *rows[:4].shape)):
            if rounds_to(start, rows[:4], 2.0**-20):
                table = list(rope_tables(rope, *rows.shape))[at]
                if rounds_to(table, rows, len(rows) * 2.0**-22):  # an exporter's own angles are fp32
                    return table.reshape(stored.shape)
    return None


def _implied_scalars(spec: Spec) -> Iterator[float]:
    # 0.5, 1, 2 and 3 are exact already. They are listed so that they are not restored to a near neighbour.
    numbers: set[float | None] = {0.5, 1.0, 2.0, 3.0, *_GELU, *(each.magnitude for each in _ropes(spec))}
    norms = [spec.head.input_norm, *(dense.norm for dense in spec.head.dense)] if spec.head else []
    numbers |= {QUICK_GELU_SLOPE, spec.head.scale if spec.head else None}
    numbers.add(spec.head.output.softcap if spec.head and spec.head.output else None)
    for stack in spec.stacks.values():
        norms += [stack.final_norm, stack.embedding_norm]
        numbers.add(stack.embeddings.scale if stack.embeddings else None)
        for layer in set(stack.layers):
            norms.append(layer.norm)
            numbers |= {layer.skip_scale, layer.ffn.adapter.scale if layer.ffn.adapter else None}
            for each in filter(None, (layer.attention, layer.cross_attention)):
                numbers |= {each.scale, math.sqrt(each.scale), each.softcap}
    for number in sorted(filter(None, numbers)):
        yield from (number, 1 / number)
    yield from (norm.eps for norm in norms if norm)


def _ropes(spec: Spec) -> list[RopeFrequencies]:
    stacks = spec.stacks.values()
    every = [*(stack.positions for stack in stacks), *(x.attention.rotary for s in stacks for x in s.layers)]
    return [each for each in dict.fromkeys(every) if isinstance(each, RopeFrequencies)]


def rope_tables(rope: RopeFrequencies, count: int, width: int) -> Iterator[np.ndarray]:
    """The ways in which producers lay out sines and cosines by position."""
    if width not in (rope.size // 2, rope.size):
        return
    angles = np.outer(np.arange(count), rope.frequencies)
    cos, sin = np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude
    if width < rope.size:
        yield from (cos, sin)
        return
    for pair in ((cos, cos), (sin, sin), (sin, cos)):
        yield from (np.hstack(pair), np.dstack(pair).reshape(count, width))
