"""The probes that travel in a bundle, with a sample of the reference's answers.

In `probes.npz`, probe N has `N/input/NAME` for each input, and for each output `N/answer/NAME`
with `N/index/NAME`, the rows or (row, token) pairs that the answers belong to.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blockc.engines import Tensors
from blockc.errors import CheckError
from blockc.runtime.manifest import CheckResult


@dataclass(frozen=True)
class StoredProbe:
    input: Tensors
    index: Tensors
    answer: Tensors


def save_probes(path: Path, probes: Sequence[StoredProbe]) -> None:
    arrays: dict[str, Any] = {
        f"{number}/{part}/{name}": array
        for number, probe in enumerate(probes)
        for part, tensors in vars(probe).items()
        for name, array in tensors.items()
    }
    np.savez(path, **arrays)


def read_probe(path: Path, number: int) -> StoredProbe:
    with np.load(path, allow_pickle=False) as archive:

        def part(kind: str) -> Tensors:
            prefix = f"{number}/{kind}/"
            return {name.removeprefix(prefix): archive[name] for name in archive if name.startswith(prefix)}

        return StoredProbe(part("input"), part("index"), part("answer"))


def replay(run: Callable[..., Mapping[str, np.ndarray]], probe: StoredProbe, check: CheckResult) -> None:
    """Catch a broken installation or a grossly wrong kernel."""
    outputs = run(**probe.input)
    for name, measure in check.outputs.items():
        answer = probe.answer[name].astype(np.float64)
        difference = float(np.linalg.norm(outputs[name][tuple(probe.index[name].T)] - answer))
        size, budget = float(np.linalg.norm(answer)), measure.worst_token.budget
        if not difference <= budget * size:
            raise CheckError(
                f"on this machine the engine gives a wrong `{name}` for the bundle's own probe: "
                f"error {difference / (size or 1):.1e}, budget {budget:.1e}. It passed on {check.device}",
                "reinstall the runtime, or recompile here to find the sublayer at fault",
            )
