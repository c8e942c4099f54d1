"""How far a quantised engine is from the unquantised reference, and which stages cause it."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from blockc.check.hosts import host_for
from blockc.check.judge import place_of
from blockc.check.rows import Probe, rows_of
from blockc.check.truth import Reference, joined
from blockc.errors import CheckError
from blockc.runtime.bundle import Bundle
from blockc.runtime.engine import Engine
from blockc.runtime.manifest import Loss
from blockc.runtime.signature import EXPERT_IDS
from blockc.spec import Spec, SpecFile

_DIVERGENCES, _DISTANCES = {"int8": 0.05, "int4": 0.5}, {"int8": 0.15, "int4": 0.6}
_BLAMED = 3


def default_bound(spec: Spec, kind: str) -> float:
    return (_DIVERGENCES if spec.generates else _DISTANCES)[kind]


def check_loss(
    bundle: Bundle,
    file: SpecFile,
    original: Reference,
    quantized: Reference,
    held_out: Mapping[str, Sequence[Probe]],
) -> Iterator[Loss]:
    """For each set of inputs. Raises `CheckError` past the bundle's bound."""
    quantization, engine = bundle.manifest.quantization, Engine(bundle, host_for(bundle, served=True)([]))
    assert quantization
    for inputs, probes in held_out.items():
        *_, truth = deque(replace(original, folds=False).walk(rows_of(probes)), maxlen=1).pop()
        outputs = {
            name: spec for name, spec in bundle.manifest.signature.outputs.items() if name != EXPERT_IDS
        }
        found = joined(
            {name: probe.real_rows(result[name], spec.per_token) for name, spec in outputs.items()}
            for probe in probes
            for result in [engine.run(outputs=None, **probe.inputs)]
        )
        if file.spec.generates:
            measure, value = "KL divergence", _divergence(found["logits"], truth["logits"])
        else:
            measure, value = (
                "relative error",
                float(np.max([_distance(found[name], truth[name]) for name in found])),
            )
        if not value <= quantization.most_loss:
            worst = _stage_losses(original, quantized, probes, bundle.manifest.graph_precision)[:_BLAMED]
            stages = ", ".join(f"`{name}` ({share:.1%})" for name, share in worst)
            raise CheckError(
                f"{quantization.kind} loses too much: on {inputs}, the {measure} is {value:.3g}, "
                f"and the bound is {quantization.most_loss:g}. Most is lost in {stages}",
                f"add --keep-wide {worst[0][0]}, give --calibration like your inputs, or raise --max-loss",
                place_of(file, worst[0][0]),
            )
        yield Loss(inputs=inputs, measure=measure, value=value, bound=quantization.most_loss)


def _stage_losses(
    original: Reference, quantized: Reference, probes: Sequence[Probe], precision: str
) -> list[tuple[str, float]]:
    """Each on the unquantised input to it, the worst first."""
    losses: dict[str, float] = {}
    for stage, (_, states, truth) in zip(quantized.stages(), original.walk(rows_of(probes)), strict=True):
        found = stage.simulate(states, precision)
        name = next(name for name in (stage.stream, "logits", "last_hidden_state") if name in found)
        # A table is quantised only as the head that it is tied to.
        blamed = "head" if stage.name.endswith("embeddings") else stage.name
        losses[blamed] = max(losses.get(blamed, 0), _distance(found[name], truth[name], by_token=True))
    return sorted(losses.items(), key=lambda pair: -pair[1])


def _distance(found: list[np.ndarray], truth: list[np.ndarray], by_token: bool = False) -> float:
    """`by_token` keeps a few huge tokens, such as a decoder's first, from hiding the others."""
    ours, theirs = np.concatenate(truth), np.concatenate(found)
    axis = 1 if by_token else None
    sizes = np.maximum(np.linalg.norm(ours, axis=axis), 1e-30)
    return float(np.mean(np.linalg.norm(theirs - ours, axis=axis) / sizes))


def _divergence(found: list[np.ndarray], truth: list[np.ndarray]) -> float:
    """In nats for each token. Perplexity rises by about e to that power."""
    total = 0.0
    for theirs, ours in zip(found, truth, strict=True):
        q, p = (torch.from_numpy(x).log_softmax(1) for x in (theirs, ours))
        total += float((p.exp() * (p - q)).sum())
    return abs(total) / sum(map(len, truth))
