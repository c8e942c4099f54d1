"""How an engine's error affects a task: changed scores, rankings and labels."""

from collections.abc import Iterator

import numpy as np

from blockc.bundle.signature import EXPERT_IDS
from blockc.runtime.budget import WIDEST_OUTPUT
from blockc.runtime.engine import SCORES
from blockc.verify.comparison import SHOWN, Run
from blockc.verify.expectation import Expectation
from blockc.verify.reference_runner import BEST_IDS, BEST_LOGITS, TOP_K, joined
from blockc.verify.reports.report import Effect

# All pairs of embeddings are compared, so the cost is quadratic in their number.
_MAX_NEIGHBOURS = 2048


def measure_effects(run: Run, expected: Expectation, score: str) -> Iterator[Effect]:
    """Measures the model's last output, which a task reads."""
    outputs = expected.probes[0].signature.outputs
    truth = expected.answers.truth
    name = [name for name in outputs if name != EXPERT_IDS][-1]
    per_token = outputs[name].per_token
    width = int(outputs[name].shape[-1])
    is_wide = name == "logits" and width > WIDEST_OUTPUT
    reference_ids = iter(truth.get(BEST_IDS, []))
    parts = []
    for probe in expected.probes:
        found = run(probe.inputs)
        shown = probe.real_rows(found.get(SHOWN + name, probe.covered(per_token)), per_token)
        if is_wide:  # the reference's logits are folded, so only its best few can be compared
            rows = probe.real_rows(found[name], per_token)
            scores = [np.take_along_axis(row, next(reference_ids), axis=1) for row in rows]
            parts.append({"shown": shown, "scores": scores, "best": [_top_k(row, TOP_K) for row in rows]})
        else:
            parts.append({"shown": shown, "scores": probe.outputs_by_row(found)[name]})
    gathered = {key: np.concatenate(rows) for key, rows in joined(parts).items()}
    kept = gathered["shown"]
    ours, theirs = np.concatenate(truth[BEST_LOGITS if is_wide else name])[kept], gathered["scores"][kept]
    count = len(ours)
    if not count:
        return
    with np.errstate(all="ignore"):
        if name == "sentence_embedding" and count > 1:
            ours, theirs = (_cosines(x[:_MAX_NEIGHBOURS]) for x in (ours, theirs))
            count = len(ours)
        elif name == "logits":  # a reranker gives one logit a row, and its rows form one ranking
            ours, theirs = (SCORES[score](x.T if width == 1 else x) for x in (ours, theirs))
        change = float(np.abs(ours - theirs).max())
    ranks = None
    if is_wide:
        ranks = np.concatenate(truth[BEST_IDS])[kept], gathered["best"][kept]
    elif (name == "logits" or (name == "sentence_embedding" and count > 1)) and ours.shape[1] > 1:
        ranks = _top_k(ours, min(TOP_K, ours.shape[1] // 2)), _top_k(theirs, min(TOP_K, ours.shape[1] // 2))
    effect = Effect(output=name, count=count, unit="tokens" if per_token else "rows", largest_change=change)
    yield effect.model_copy(update=_agreement(*ranks)) if ranks else effect


def _cosines(vectors: np.ndarray) -> np.ndarray:
    """The cosine similarity of each row with every other row."""
    units = vectors / np.maximum(np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True), 1e-12)
    return np.asarray((units @ units.T)[~np.eye(len(units), dtype=bool)].reshape(len(units), -1))


def _top_k(scores: np.ndarray, count: int) -> np.ndarray:
    unordered = np.argpartition(-scores, count - 1, axis=1)[:, :count]
    order = np.argsort(-np.take_along_axis(scores, unordered, axis=1), axis=1, kind="stable")
    return np.take_along_axis(unordered, order, axis=1)


def _agreement(ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    return {
        "top_k": ours.shape[1],
        "agreement": float((ours[:, :, None] == theirs[:, None]).any(axis=2).mean()),
        "flips": int((ours[:, 0] != theirs[:, 0]).sum()),
    }
