"""Stores probes in a bundle, with a sample of the reference's answers, and replays them on an engine.

In `probes.npz`, each array is `N/PART/NAME`: the probe's number, a field of `StoredProbe`, a tensor's name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from blockc.backends.runner import Tensors
from blockc.bundle.folder import PROBES, Bundle
from blockc.bundle.manifest import Manifest, Measure
from blockc.bundle.signature import EXPERT_IDS
from blockc.bundle.summary import describe
from blockc.errors import CheckError
from blockc.runtime.budget import judge, token_errors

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
    routing: Tensors
    """With experts: the `ids` that the answers follow, and whether each `is_close` to the next best."""


def save_probes(path: Path, probes: Sequence[StoredProbe]) -> None:
    arrays: dict[str, Any] = {
        f"{number}/{part}/{name}": array
        for number, probe in enumerate(probes)
        for part, tensors in vars(probe).items()
        for name, array in tensors.items()
    }
    np.savez(path, **arrays)


def replay(run: Callable[..., Tensors], bundle: Bundle, everything: bool) -> dict[str, Measure]:
    """Raises `CheckError` on a wrong result.

    The first probe alone catches a broken installation or a grossly wrong kernel. It has too few
    tokens to estimate the overall noise, so only its worst token is judged.
    """
    check = bundle.passed_check()
    names = check.probes if everything else check.probes[:1]
    probes = [_read_probe(bundle.path / PROBES, number) for number in range(len(names))]
    by_probe = [
        _errors(run(**probe.input), probe, name, bundle.manifest)
        for probe, name in zip(probes, names, strict=True)
    ]
    measures = {}
    for output, worst_noise in probes[0].worst_noise.items():
        errors, noise = map(np.concatenate, zip(*(found[output] for found in by_probe), strict=True))
        if not errors.size and not everything:
            return replay(run, bundle, everything=True)
        if not errors.size:
            raise CheckError(
                "the check is inconclusive: "
                "on this machine every row of the bundle's probes takes another side of a router's near-tie",
                "compile here, where the reference can follow it",
            )
        worst = names[int(np.argmax([found[output][0].max(initial=0) for found in by_probe]))]
        measure = measures[output] = judge(errors, noise, float(worst_noise), worst)
        if not (measure.passed if everything else measure.worst_token.passed):
            cause = f"on this machine the engine gives a wrong `{output}` for the bundle's own probe"
            raise CheckError(f'{cause} "{worst}": {describe(measure)}. It passed on {check.device}', _REMEDY)
    return measures


def _errors(
    outputs: Tensors, probe: StoredProbe, name: str, manifest: Manifest
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each output, the errors and the noise of the sampled answers, except those that were rerouted."""
    padding = manifest.signature.mask(probe.input) == 0
    rerouted = np.zeros_like(padding)
    if probe.routing:
        rerouted = _rerouted(outputs[EXPERT_IDS], probe, name, manifest)
    results = {}
    for output, index in probe.index.items():
        per_token = index.shape[1] == 2
        if outputs[output][padding if per_token else padding.all(axis=1)].any():
            cause = f"on this machine `{output}` is not zero at the padding of the bundle's own probe"
            raise CheckError(f'{cause} "{name}"', _REMEDY)
        errors = token_errors(outputs[output][tuple(index.T)], probe.answer[output], probe.size[output])
        applies = ~(rerouted if per_token else rerouted.max(axis=1))[tuple(index.T)] | np.isinf(errors)
        results[output] = errors[applies], probe.noise[output][applies]
    return results


def _rerouted(experts: np.ndarray, probe: StoredProbe, name: str, manifest: Manifest) -> np.ndarray:
    """[batch, sequence]: the tokens affected where a near-tie picked another expert. A wrong pick raises."""
    affected = np.zeros(experts.shape[:2], bool)
    is_causal = all(layer["attention"]["causal"] for layer in manifest.spec["layers"])
    for router in manifest.routers:
        columns = router.columns
        lost = (probe.routing["ids"][..., columns, None] != experts[..., None, columns]).all(axis=-1)
        if (lost & ~probe.routing["is_close"][..., columns])[~affected].any():
            cause = f"on this machine `{router.scope}` picks a wrong expert for the bundle's own probe"
            raise CheckError(f'{cause} "{name}"', _REMEDY)
        affected |= lost.any(axis=-1)
        # Attention spreads the change to the later tokens, or to the whole row.
        affected |= np.logical_or.accumulate(affected, 1) if is_causal else affected.any(1, keepdims=True)
    return affected


def _read_probe(path: Path, number: int) -> StoredProbe:
    with np.load(path, allow_pickle=False) as archive:

        def part(prefix: str) -> Tensors:
            return {name.removeprefix(prefix): archive[name] for name in archive if name.startswith(prefix)}

        return StoredProbe(*(part(f"{number}/{field.name}/") for field in fields(StoredProbe)))
