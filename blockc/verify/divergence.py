"""How far an engine's answers are from the reference's, in the terms that a model's users care about."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from blockc.bundle.signature import EXPERT_IDS
from blockc.runtime.engine import Engine
from blockc.verify.reference_runner import Reference
from blockc.verify.rows import Probe, rows_of

_TOKENS_AT_ONCE = 1024


class Predictions(NamedTuple):
    tokens: int
    top_1: float
    """The share of the tokens after which both find the same token likeliest."""
    divergence: float
    """The mean KL divergence, in nats. Perplexity rises by about e to this power."""


def compare_predictions(engine: Engine, reference: Reference, probes: Sequence[Probe]) -> Predictions:
    tokens = agreeing = 0
    divergence = 0.0
    for _, found, truth in _answers(engine, reference, probes, ["logits"]):
        q, p = (torch.from_numpy(x).log_softmax(1, dtype=torch.float64) for x in (found, truth))
        tokens += len(p)
        agreeing += int((p.argmax(1) == q.argmax(1)).sum())
        divergence += float((p.exp() * (p - q)).sum())
    return Predictions(tokens, agreeing / tokens, abs(divergence) / tokens)


def relative_error(engine: Engine, reference: Reference, probes: Sequence[Probe]) -> float:
    """Of the worst output."""
    names = [name for name in engine.signature.outputs if name != EXPERT_IDS]
    errors, sizes = np.zeros(len(names)), np.zeros(len(names))
    for at, found, truth in _answers(engine, reference, probes, names):
        errors[at] += np.square(found - truth, dtype=float).sum()
        sizes[at] += np.square(truth, dtype=float).sum()
    return float(np.sqrt(errors / np.maximum(sizes, 1e-60)).max())


def small_batches(probes: Sequence[Probe], tokens_at_once: int = _TOKENS_AT_ONCE) -> list[list[Probe]]:
    """Single rows, in groups whose logits can be held whole."""
    batches: list[list[Probe]] = [[]]
    tokens = 0
    for probe in (row for each in probes for row in each.singly()):
        if tokens >= tokens_at_once:
            batches.append([])
            tokens = 0
        batches[-1].append(probe)
        tokens += int(probe.real.sum())
    return batches


def _answers(
    engine: Engine, reference: Reference, probes: Sequence[Probe], names: Sequence[str]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each row and output: the output's index, the engine's answer and the reference's."""
    for batch in small_batches(probes):
        *_, truth = deque(replace(reference, folds=False).walk(rows_of(batch)), maxlen=1).pop()
        for row, probe in enumerate(batch):
            result = engine.run(outputs=names, **probe.inputs)
            for at, name in enumerate(names):
                (found,) = probe.real_rows(result[name], engine.signature.outputs[name].per_token)
                yield at, found, truth[name][row]
