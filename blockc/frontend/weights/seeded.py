"""Seeded random weights, drawn so that a wiring fault changes the output."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch

from blockc.errors import InputError, suggest
from blockc.frontend.weights.lora import Updates
from blockc.frontend.weights.tensors import Weight
from blockc.spec import Spec, parameter_shapes
from blockc.spec.parameters import is_table, ties
from blockc.spec.schema import LoraAdapterSection

# Sharp enough that a wrong key, head or mask shows; soft enough that rounding does not explode.
_SCORE_DEVIATION = 3.0
_DEFAULT_RANK = 8
_DEFAULT_TARGETS = ("query", "value")


@dataclass(frozen=True)
class Normal:
    seed: int
    name: str
    shape: tuple[int, ...]
    mean: float
    deviation: float

    def load(self) -> torch.Tensor:
        generator = np.random.default_rng([self.seed, zlib.crc32(self.name.encode())])
        values = generator.standard_normal(self.shape, dtype=np.float32)
        return torch.from_numpy(values).mul_(self.deviation).add_(self.mean)


def seeded_weights(spec: Spec, seed: int) -> dict[str, Weight]:
    weights: dict[str, Weight] = {
        name: Normal(seed, name, shape, *_distribution(spec, name, shape))
        for name, shape in parameter_shapes(spec).items()
    }
    return weights | {name: weights[original] for name, original in ties(spec).items()}


def seeded_updates(spec: Spec, seed: int, name: str, written: LoraAdapterSection) -> Updates:
    shapes = parameter_shapes(spec)
    rank = written.rank or _DEFAULT_RANK
    updates: Updates = {}
    matrices = {each.removesuffix(".weight"): shape for each, shape in shapes.items() if len(shape) == 2}
    for target in written.targets or _DEFAULT_TARGETS:
        if not (modules := [module for module in matrices if f".{module}".endswith(f".{target}")]):
            ends = dict.fromkeys(module.rpartition(".")[2] for module in matrices)
            raise InputError(f"no projection's name ends in `{target}`", suggest(target, ends))
        for module in modules:
            rows, columns = matrices[module]
            updates[module] = (
                Normal(seed, f"{name}/{module}.down", (rank, columns), 0, columns**-0.5),
                Normal(seed, f"{name}/{module}.up", (rows, rank), 0, 0.3 * rank**-0.5),
            )
    return updates


def _distribution(spec: Spec, name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    stack = spec.encoder if spec.encoder and name.startswith("encoder.") else spec
    *scope, module, role = name.removeprefix("encoder.").split(".")
    if role == "bias":
        return 0.0, 0.1
    if "norm" in module or module == "layer_scale":
        return 1.0, 0.1
    if is_table(name) and module not in ("patch", "projection"):
        return 0.0, 1 / stack.embeddings.scale if stack.embeddings and module == "token" else 1.0
    gain = 1.0
    if module.endswith(("query", "key")):
        attention = getattr(stack.layers[int(scope[1])], scope[2])
        gain = (_SCORE_DEVIATION / (attention.scale * attention.head_size**0.5)) ** 0.5
    elif scope[0] == "layers" and module in ("output", "down"):
        gain = (2 * len(stack.layers)) ** -0.5  # deep stacks turn chaotic without this
    return 0.0, gain * math.prod(shape[1:]) ** -0.5
