"""Says how a checkpoint and a spec fail to fit."""

import re
from collections.abc import Iterable

from blockc.errors import Problem, listing
from blockc.frontend.weights.layout import Layout
from blockc.frontend.weights.slots import Slot

_MAX_NAMES = 20


def describe(missing: list[Slot], surplus: list[str], misshapen: list[str], layout: Layout) -> list[Problem]:
    problems = []
    if missing:
        lines = [
            slot.sources[0] + ("" if slot.sources == slot.parameters else f"  (for {slot.parameters[0]})")
            for slot in missing
        ]
        if all(slot.parameters[0].endswith(".bias") for slot in missing):
            remedy = "if the model has no such biases, set `bias: false` under `norm`, `attention` or `ffn`"
        else:
            remedy = "check `layers` and the spec's sections, or map your own names in `weights.layout`"
        cause = f"tensors missing from the checkpoint (layout: {layout.name}){indented(lines)}"
        problems.append(Problem(cause, remedy))
    if surplus:
        remedy = (
            "describe them in the spec (`layers`, `final_norm`, `embeddings`, `bias`, `cross_attention`) "
            "and map them. List under `weights.layout.ignore` only what the model does not compute with: "
            "without a tensor that it uses, the engine is another model"
        )
        cause = f"tensors in the checkpoint that the spec does not use{indented(surplus)}"
        problems.append(Problem(cause, remedy))
    if misshapen:
        remedy = "check `width`, `kv_heads`, `head_size`, the feed-forward size and the table sizes"
        problems.append(Problem(f"tensors of the wrong shape or type{indented(misshapen)}", remedy))
    return problems


def indented(lines: Iterable[str]) -> str:
    """One line per tensor. A fault that repeats across layers is given once, with the other layers."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for line in lines:
        found = re.search(r"\.(\d+)\.", line)
        index = found[1] if found else ""
        groups.setdefault(line.replace(f".{index}.", ".{i}."), []).append((index, line))
    shown = [
        line + (f"; likewise in layers {listing((index for index, _ in others), 8)}" if others else "")
        for (_, line), *others in groups.values()
    ]
    rest = [f"and {len(shown) - _MAX_NAMES} more"] if len(shown) > _MAX_NAMES else []
    return ":" + "".join(f"\n       {line}" for line in shown[:_MAX_NAMES] + rest)
