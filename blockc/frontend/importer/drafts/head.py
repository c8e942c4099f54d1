"""Drafts a checkpoint's head."""

from collections.abc import Iterator
from itertools import permutations, product
from typing import Any

from blockc.frontend.importer.drafts.draft import MAP, Draft, Edit
from blockc.frontend.importer.drafts.inventory import Module, matching, only
from blockc.frontend.importer.layers import Section, without_nulls
from blockc.frontend.importer.writing import UNKNOWN
from blockc.spec.parameters import dense_names

_NARROWEST_EMBEDDING = 8


def draft_head(draft: Draft, vocab: int | None, is_image: bool, input_norm: bool | None) -> Section | None:
    inventory = draft.inventory
    pools = ["first", "patch_mean", "mean", "max"] if is_image else ["mean", "first", "last", "max"]
    predicting = ["language_model", "masked_language_model"]
    matrices = [each for each in matching(inventory.outer, "tok", wanted=False) if len(each.shape) == 2]
    with_dense = list(_with_dense_layers(draft, matrices, pools, input_norm))
    module = only(each for each in matrices if each.shape[1] == inventory.width)
    if not module or (module.shape[0] == inventory.width != vocab):
        # A head without parameters of its own leaves no trace in the checkpoint.
        heads: list[Section | None] = [] if input_norm else [None]
        heads += [{"kind": kind, "tied": True, "bias": False} for kind in predicting if vocab]
        heads += [
            {"kind": "pooling", "pool": pool, "normalize": x, "input_norm": input_norm}
            for x in (False, True)
            for pool in pools
        ]
        draft.choices["head"] = [{("head",): head and without_nulls(head)} for head in heads]
        draft.choices["head"] += with_dense
        if not input_norm:
            return None
        draft.notes["head.pool"] = " or ".join(pools)
        return {"kind": "pooling", "pool": UNKNOWN, "input_norm": True}
    draft.place("head.output", module)
    count = module.shape[0]
    known = without_nulls(
        {
            "bias": bool(module.bias),
            "input_norm": input_norm,
            "tied": (count == vocab and _is_tied(draft, module)) or None,
        }
    )
    kinds: list[Section] = [{"kind": kind} for kind in predicting if count == vocab]
    if "tied" not in known:
        kinds += [{"kind": "sequence_classification", "labels": count, "pool": pool} for pool in pools]
        kinds += [{"kind": "token_classification", "labels": count}]
    draft.choices["head"] = [{("head",): kind | known} for kind in kinds]
    draft.choices["head"] += with_dense if count != vocab else []
    draft.notes["head"] = f"it gives {count} logits"
    hints = {
        "language_model": "",
        "masked_language_model": "",
        "token_classification": " (add labels)",
        "sequence_classification": " (add labels and pool)",
    }
    draft.notes["head.kind"] = ", ".join(dict.fromkeys(kind["kind"] + hints[kind["kind"]] for kind in kinds))
    return {"kind": UNKNOWN, **known}


def _with_dense_layers(
    draft: Draft, matrices: list[Module], pools: list[str], input_norm: bool | None
) -> Iterator[Edit]:
    """A projection of the pooled vector, or two in a row: an embedder's head, or a classifier's."""
    for chain in permutations(matrices) if 0 < len(matrices) <= 2 else ():
        if [each.shape[1] for each in chain] != [
            draft.inventory.width,
            *(each.shape[0] for each in chain[:-1]),
        ]:
            continue
        first, last = chain[0], chain[-1]
        lines: dict[tuple[str, ...], Any] = {
            (*MAP, f"head.output{x}"): None for x in ("", ".weight", ".bias")
        }
        lines |= draft.as_edit("head.dense", first)
        for pool, activation in product(
            pools, ("tanh", "relu", "gelu", None) if chain[1:] else (None, "tanh")
        ):
            dense = [
                without_nulls({"size": first.shape[0], "bias": bool(first.bias), "activation": activation})
            ]
            common = without_nulls({"pool": pool, "input_norm": input_norm})
            projecting = lines
            if chain[1:]:
                output = {"labels": last.shape[0], "bias": bool(last.bias)}
                head = {"kind": "sequence_classification", **common, "dense": dense, **output}
                yield {**lines, **draft.as_edit("head.output", last), ("head",): head}
                dense = [*dense, {"size": last.shape[0], "bias": bool(last.bias)}]
                projecting = {**lines, **draft.as_edit(f"head.{dense_names(1)[0]}", last)}
            for normalize in (False, True) if last.shape[0] >= _NARROWEST_EMBEDDING else ():
                head = {"kind": "pooling", **common, "dense": dense, "normalize": normalize}
                yield {**projecting, ("head",): head}


def _is_tied(draft: Draft, output: Module) -> bool:
    tensors, table = draft.inventory.tensors, draft.map["embeddings.token"]
    token = tensors.get(f"{table}.weight") or tensors[table]
    return token.shape == tensors[output.weight].shape and token.load().equal(tensors[output.weight].load())
