"""From a description of each layer, the shortest `block`, `positions` and `overrides`."""

from collections import Counter
from typing import Any

Section = dict[str, Any]

_CHANGED_BY_KEY = ("norm", "attention", "cross_attention", "ffn", "positions")
"""Of any other key, an override states the whole value."""


def factor_layers(specs: list[Section]) -> Section:
    """Each item is the whole spec as it would be if all layers were like the layer at the item's index."""
    layers = [_leaves(spec) for spec in specs]
    keys = dict.fromkeys(key for layer in layers for key in layer)
    usual = {key: _commonest([layer.get(key) for layer in layers]) for key in keys}
    groups: dict[str, tuple[Section, list[int]]] = {}
    for index, layer in enumerate(layers):
        if changes := _nested({key: layer.get(key) for key in keys if layer.get(key) != usual[key]}):
            groups.setdefault(repr(changes), (changes, []))[1].append(index)
    block = _nested(usual)
    shared = {"positions": block.pop("positions", None), "block": block}
    overrides = [{"layers": _selector(chosen, len(layers)), **changes} for changes, chosen in groups.values()]
    return without_nulls(specs[0] | shared) | ({"overrides": overrides} if overrides else {})


def without_nulls(section: Section) -> Section:
    return {
        key: without_nulls(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if value is not None
    }


def _leaves(spec: Section) -> dict[tuple[str, ...], Any]:
    leaves: dict[tuple[str, ...], Any] = {}
    for name, section in {**spec["block"], "positions": spec.get("positions")}.items():
        if name in _CHANGED_BY_KEY:
            leaves |= {(name, key): value for key, value in (section or {}).items()}
        else:
            leaves[(name,)] = section
    return leaves


def _nested(leaves: dict[tuple[str, ...], Any]) -> Section:
    sections: Section = {}
    for (*above, key), value in leaves.items():
        (sections.setdefault(above[0], {}) if above else sections)[key] = value
    return sections


def _commonest(values: list[Any]) -> Any:
    counts = Counter(map(repr, values))
    return max(reversed(values), key=lambda value: counts[repr(value)])


def _selector(chosen: list[int], layers: int) -> object:
    if len(chosen) > 2 and chosen == list(range(chosen[0], layers, step := chosen[1] - chosen[0])):
        return f"{chosen[0]}:" + (f":{step}" if step > 1 else "")
    return chosen if len(chosen) > 1 else chosen[0]
