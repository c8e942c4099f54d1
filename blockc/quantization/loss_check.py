"""How far a quantised engine is from the unquantised reference, and which stages cause it."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import Loss
from blockc.bundle.signature import EXPERT_IDS
from blockc.errors import CheckError
from blockc.runtime.engine import Engine
from blockc.spec import Spec, SpecFile
from blockc.verify.comparison import place_of
from blockc.verify.reference_runner import Reference
from blockc.verify.rows import Probe, rows_of
from blockc.verify.runners import OnCpu

_DIVERGENCES, _DISTANCES = {"int8": 0.05, "int4": 0.5}, {"int8": 0.15, "int4": 0.6}
_BLAMED = 3
_TOKENS_AT_ONCE = 1024


def default_bound(spec: Spec, kind: str) -> float:
    return (_DIVERGENCES if spec.generates else _DISTANCES)[kind]


def check_loss(
    bundle: Bundle,
    file: SpecFile,
    original: Reference,
    quantized: Reference,
    held_out: Mapping[str, Sequence[Probe]],
) -> Iterator[Loss]:
    """The loss on each set of inputs. Raises `CheckError` past the bundle's bound."""
    quantization = bundle.manifest.quantization
    engine = OnCpu(bundle).engine()
    assert quantization
    for inputs, probes in held_out.items():
        batches = _small_batches(probes)
        measure, value = _loss(engine, replace(original, folds=False), batches)
        if not value <= quantization.most_loss:
            worst = _stage_losses(original, quantized, batches[0], bundle.manifest.graph_precision)[:_BLAMED]
            stages = ", ".join(f"`{name}` ({share:.1%})" for name, share in worst)
            raise CheckError(
                f"{quantization.kind} loses too much: on {inputs}, the {measure} is {value:.3g}, "
                f"and the bound is {quantization.most_loss:g}. Most is lost in {stages}",
                f"add --keep-wide {worst[0][0]}, give --calibration like your inputs, or raise --max-loss",
                place_of(file, worst[0][0]),
            )
        yield Loss(inputs=inputs, measure=measure, value=value, bound=quantization.most_loss)


def _small_batches(probes: Sequence[Probe]) -> list[list[Probe]]:
    """The logits of a batch are held whole."""
    batches: list[list[Probe]] = [[]]
    tokens = 0
    for probe in (row for each in probes for row in each.singly()):
        if tokens >= _TOKENS_AT_ONCE:
            batches.append([])
            tokens = 0
        batches[-1].append(probe)
        tokens += int(probe.real.sum())
    return batches


def _loss(engine: Engine, original: Reference, batches: Sequence[Sequence[Probe]]) -> tuple[str, float]:
    generates = original.spec.generates
    names = ["logits"] if generates else [name for name in engine.signature.outputs if name != EXPERT_IDS]
    losses, totals = np.zeros(len(names)), np.zeros(len(names))
    for probes in batches:
        *_, truth = deque(original.walk(rows_of(probes)), maxlen=1).pop()
        for row, probe in enumerate(probes):
            result = engine.run(outputs=None, **probe.inputs)
            for at, name in enumerate(names):
                (found,) = probe.real_rows(result[name], engine.signature.outputs[name].per_token)
                expected = truth[name][row]
                if generates:
                    losses[at] += _divergence(found, expected)
                else:
                    losses[at] += np.square(found - expected, dtype=float).sum()
                totals[at] += len(expected) if generates else np.square(expected, dtype=float).sum()
    if generates:
        return "KL divergence", float(abs(losses[0]) / totals[0])
    return "relative error", float(np.sqrt(losses / np.maximum(totals, 1e-60)).max())


def _stage_losses(
    original: Reference, quantized: Reference, probes: Sequence[Probe], precision: str
) -> list[tuple[str, float]]:
    """Each stage's loss on its unquantised input, the worst first."""
    losses: dict[str, float] = {}
    for stage, (_, states, truth) in zip(quantized.stages(), original.walk(rows_of(probes)), strict=True):
        found = stage.simulate(states, precision)
        name = next(name for name in (stage.stream, "logits", "last_hidden_state") if name in found)
        # A table is quantised only as the head that it is tied to.
        blamed = "head" if stage.name.endswith("embeddings") else stage.name
        losses[blamed] = max(losses.get(blamed, 0), _distance(found[name], truth[name]))
    return sorted(losses.items(), key=lambda pair: -pair[1])


def _distance(found: list[np.ndarray], truth: list[np.ndarray]) -> float:
    """Token by token, so that a few huge ones, such as a decoder's first, do not hide the others."""
    ours, theirs = np.concatenate(truth), np.concatenate(found)
    sizes = np.maximum(np.linalg.norm(ours, axis=1), 1e-30)
    return float(np.mean(np.linalg.norm(theirs - ours, axis=1) / sizes))


def _divergence(found: np.ndarray, truth: np.ndarray) -> float:
    """In nats, summed over the tokens. Perplexity rises by about e to the power of its mean."""
    q, p = (torch.from_numpy(x).log_softmax(1) for x in (found, truth))
    return float((p.exp() * (p - q)).sum())
