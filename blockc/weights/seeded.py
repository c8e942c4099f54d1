"""Seeded random weights, drawn so that a wiring fault changes the output."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch

from blockc.spec import Spec, parameter_shapes
from blockc.spec.parameters import ties
from blockc.weights.tensors import Weight

# Sharp enough that a wrong key, head or mask shows; soft enough that rounding does not explode.
_SCORE_DEVIATION = 3.0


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


def _distribution(spec: Spec, name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    *scope, module, role = name.split(".")
    if role == "bias":
        return 0.0, 0.1
    if module.endswith("norm"):
        return 1.0, 0.1
    if scope[0] == "embeddings":
        return 0.0, 1 / spec.embeddings.scale if spec.embeddings and module == "token" else 1.0
    gain = 1.0
    if module in ("query", "key"):
        attention = spec.layers[int(scope[1])].attention
        gain = (_SCORE_DEVIATION / (attention.scale * attention.head_size**0.5)) ** 0.5
    elif scope[0] == "layers" and module in ("output", "down"):
        gain = (2 * len(spec.layers)) ** -0.5  # deep stacks turn chaotic without this
    return 0.0, gain * shape[1] ** -0.5
