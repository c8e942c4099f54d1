"""The probes that travel in a bundle, with a sample of the reference's answers.

In `probes.npz`, each array is `N/PART/NAME`: the probe's number, a field of `StoredProbe`, a tensor's name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from blockc.engines import Tensors
from blockc.errors import CheckError
from blockc.runtime.budget import judge, token_errors
from blockc.runtime.inputs import MASK
from blockc.runtime.manifest import CheckResult, Measure
from blockc.runtime.summary import describe

_REMEDY = "reinstall the runtime; or recompile here, which shows whether the graph or the runtime is at fault"


@dataclass(frozen=True)
class StoredProbe:
    input: Tensors
    index: Tensors
    """The rows, or (row, token) pairs, that were sampled."""
    answer: Tensors
    size: Tensors
    """What each answer's error is measured against."""
    noise: Tensors
    worst_noise: Tensors
    """Over all tokens of all probes."""


def save_probes(path: Path, probes: Sequence[StoredProbe]) -> None:
    arrays: dict[str, Any] = {
        f"{number}/{part}/{name}": array
        for number, probe in enumerate(probes)
        for part, tensors in vars(probe).items()
        for name, array in tensors.items()
    }
    np.savez(path, **arrays)


def replay(
    run: Callable[..., Tensors], path: Path, check: CheckResult, everything: bool
) -> dict[str, Measure]:
    """Raises `CheckError` on a wrong result.

    The first probe alone catches a broken installation or a grossly wrong kernel. It has too few
    tokens to estimate the overall noise, so only its worst token is judged.
    """
    names = check.probes if everything else check.probes[:1]
    probes = [_read_probe(path, number) for number in range(len(names))]
    by_probe = [_errors(run(**probe.input), probe, name) for probe, name in zip(probes, names, strict=True)]
    measures = {}
    for output, worst_noise in probes[0].worst_noise.items():
        errors = [found[output] for found in by_probe]
        worst = names[int(np.argmax([part.max(initial=0) for part in errors]))]
        noise = np.concatenate([probe.noise[output] for probe in probes])
        measure = measures[output] = judge(np.concatenate(errors), noise, float(worst_noise), worst)
        if not (measure.passed if everything else measure.worst_token.passed):
            raise CheckError(
                f"on this machine the engine gives a wrong `{output}` for the bundle's own probe "
                f'"{worst}": {describe(measure)}. It passed on {check.device}',
                _REMEDY,
            )
    return measures


def _errors(outputs: Tensors, probe: StoredProbe, name: str) -> dict[str, np.ndarray]:
    padding = probe.input[MASK] == 0
    for output, index in probe.index.items():
        if outputs[output][padding if index.shape[1] == 2 else padding.all(axis=1)].any():
            raise CheckError(
                f'on this machine `{output}` is not zero at the padding of the bundle\'s own probe "{name}"',
                _REMEDY,
            )
    return {
        output: token_errors(outputs[output][tuple(index.T)], probe.answer[output], probe.size[output])
        for output, index in probe.index.items()
    }


def _read_probe(path: Path, number: int) -> StoredProbe:
    with np.load(path, allow_pickle=False) as archive:

        def part(prefix: str) -> Tensors:
            return {name.removeprefix(prefix): archive[name] for name in archive if name.startswith(prefix)}

        return StoredProbe(*(part(f"{number}/{field.name}/") for field in fields(StoredProbe)))
