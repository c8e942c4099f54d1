"""What a task feels of an engine's error: changed scores, rankings and labels."""

from collections.abc import Iterator

import numpy as np

from blockc.bundle.signature import EXPERT_IDS
from blockc.runtime.budget import WIDEST_OUTPUT
from blockc.runtime.engine import SCORES
from blockc.verify.comparison import SHOWN, Run
from blockc.verify.expectation import Expectation
from blockc.verify.reference_runner import BEST_IDS, BEST_LOGITS, TOP_K, joined
from blockc.verify.reports.report import Effect

# Comparing all pairs of embeddings takes the square of this.
_MAX_NEIGHBOURS = 2048


def measure_effects(run: Run, expected: Expectation, score: str) -> Iterator[Effect]:
    """On the model's last output, which is the one that a task reads."""
    outputs, truth = expected.probes[0].signature.outputs, expected.answers.truth
    name = [name for name in outputs if name != EXPERT_IDS][-1]
    per_token, width = outputs[name].per_token, int(outputs[name].shape[-1])
    is_wide = name == "logits" and width > WIDEST_OUTPUT
    ids, parts = iter(truth.get(BEST_IDS, [])), []
    for probe in expected.probes:
        found = run(probe.inputs)
        shown = probe.real_rows(found.get(SHOWN + name, probe.covered(per_token)), per_token)
        rows = probe.real_rows(found[name], per_token) if is_wide else probe.outputs_by_row(found)[name]
        best = [_best(row, TOP_K) for row in rows] if is_wide else []
        rows = [np.take_along_axis(row, next(ids), axis=1) for row in rows] if is_wide else rows
        parts.append({"shown": shown, "scores": rows} | ({"best": best} if is_wide else {}))
    gathered = {key: np.concatenate(rows) for key, rows in joined(parts).items()}
    kept, unit = gathered["shown"], "tokens" if per_token else "rows"
    ours, theirs = np.concatenate(truth[BEST_LOGITS if is_wide else name])[kept], gathered["scores"][kept]
    count, ranks = len(ours), None
    if not count:
        return
    with np.errstate(all="ignore"):
        if name == "sentence_embedding" and count > 1:
            ours, theirs = (_cosines(x[:_MAX_NEIGHBOURS]) for x in (ours, theirs))
            count = len(ours)
        elif name == "logits":
            ours, theirs = (
                SCORES[score](x.T if width == 1 else x) for x in (ours, theirs)
            )  # a reranker's one list
        change = float(np.abs(ours - theirs).max())
    if is_wide:
        ranks = np.concatenate(truth[BEST_IDS])[kept], gathered["best"][kept]
    elif (name == "logits" or (name == "sentence_embedding" and count > 1)) and ours.shape[1] > 1:
        ranks = _best(ours, min(TOP_K, ours.shape[1] // 2)), _best(theirs, min(TOP_K, ours.shape[1] // 2))
    effect = Effect(output=name, count=count, unit=unit, largest_change=change)
    yield effect.model_copy(update=_agreement(*ranks)) if ranks else effect


def _cosines(vectors: np.ndarray) -> np.ndarray:
    """Of each row with each other one."""
    units = vectors / np.maximum(np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True), 1e-12)
    return np.asarray((units @ units.T)[~np.eye(len(units), dtype=bool)].reshape(len(units), -1))


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    unordered = np.argpartition(-scores, count - 1, axis=1)[:, :count]
    order = np.argsort(-np.take_along_axis(scores, unordered, axis=1), axis=1, kind="stable")
    return np.take_along_axis(unordered, order, axis=1)


def _agreement(ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    return {
        "top_k": ours.shape[1],
        "agreement": float((ours[:, :, None] == theirs[:, None]).any(axis=2).mean()),
        "flips": int((ours[:, 0] != theirs[:, 0]).sum()),
    }
