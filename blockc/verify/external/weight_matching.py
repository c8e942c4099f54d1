"""Which of a checkpoint's tensors a graph holds, whatever their names and however they are arranged.

A fingerprint is a sum over elements. So it ignores transposes and zeros, and adds up over fused tensors.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np
import onnx_ir as ir
import torch

from blockc.frontend.weights import Parameters, Weight
from blockc.frontend.weights.tensors import Shifted
from blockc.spec import Spec
from blockc.spec.model import LearnedPositions
from blockc.verify.external.file import float32, float_constants

_CHUNK = 2**18
# Converters differ on what becomes of the values that fp16 can barely hold.
_NEGLIGIBLE = 2.0**-22


def fingerprint(values: np.ndarray | torch.Tensor) -> int:
    flat = torch.as_tensor(values).flatten()
    return sum(int(_hashes(flat[start : start + _CHUNK]).sum()) for start in range(0, len(flat), _CHUNK))


def _hashes(values: torch.Tensor) -> torch.Tensor:
    bits = torch.nn.functional.hardshrink(values, _NEGLIGIBLE).view(torch.int32)
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return (bits ^ (bits >> 13)) * 0x297A2D39


@dataclass(frozen=True)
class WeightMatch:
    missing: list[str]
    """The parameters that are not in the graph."""
    constants: set[str]
    """The graph's constants that are made of parameters."""


def match_weights(model: ir.Model, spec: Spec, *forms: Parameters) -> list[WeightMatch]:
    """Returns a match for each form of the parameters, such as rounded and exact."""
    in_graph = defaultdict(list)
    for value in float_constants(model):
        if value.uses():
            in_graph[fingerprint(float32(value.const_value))].append(str(value.name))
    print_of: Callable[..., int] = cache(lambda weight: fingerprint(weight.load()))
    return [_match(in_graph, spec, parameters, print_of) for parameters in forms]


def _match(
    in_graph: dict[int, list[str]], spec: Spec, parameters: Parameters, print_of: Callable[[Weight], int]
) -> WeightMatch:
    prints = {name: print_of(weight) for name, weight in parameters.items()}
    found = {name for name in prints if not prints[name]}
    constants: set[str] = set()
    candidates = [(group, sum(prints[name] for name in group)) for group in _groups(parameters)]
    candidates += [((name,), print_of(x.source)) for name, x in parameters.items() if isinstance(x, Shifted)]
    for names, total in [*candidates, *_table_prefixes(spec, parameters)]:
        if total and total in in_graph:
            found.update(names)
            constants.update(in_graph[total])
    return WeightMatch([name for name in parameters if name not in found], constants)


def _groups(parameters: Parameters) -> Iterator[tuple[str, ...]]:
    """Each parameter, and the sets that producers fuse: a sublayer's projections, its experts, adapters."""
    kinds: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in parameters:
        yield (name,)
        scope, kind, leaf = f".{re.sub(r'(experts|lora)[.][0-9]+', 'each', name)}".rsplit(".", 2)
        kinds[scope, leaf][kind].append(name)
    for siblings in kinds.values():
        for count in (1, 2, 3):
            for chosen in combinations(siblings.values(), count):
                yield tuple(name for names in chosen for name in names)


def _table_prefixes(spec: Spec, parameters: Parameters) -> Iterator[tuple[tuple[str], int]]:
    """A producer may keep only the rows of a table that its inputs can reach."""
    for prefix, stack in spec.stacks.items():
        offset = stack.positions.offset if isinstance(stack.positions, LearnedPositions) else 0
        for table, first in (("position", offset), ("token_type", 0)):
            if (name := f"{prefix}embeddings.{table}.weight") in parameters:
                totals = _hashes(parameters[name].load()[first:].contiguous()).sum(1).cumsum(0)
                yield from (((name,), total) for total in totals.tolist())
