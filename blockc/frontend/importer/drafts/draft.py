"""A spec with blanks, and the values that each blank may take."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

from blockc.frontend.importer.drafts.inventory import Inventory, Module
from blockc.frontend.importer.layers import Section
from blockc.frontend.importer.writing import UNKNOWN

Edit = Mapping[tuple[str, ...], Any]
"""New values by their keys in the spec. None removes a key."""

MAP = ("weights", "layout", "map")
_MAX_MODULES_TO_ORDER = 5


def edited(data: Section, edits: Iterable[Edit]) -> Section:
    data = copy.deepcopy(data)
    for edit in edits:
        for (*above, key), value in edit.items():
            section = data
            for name in above:
                if not isinstance(section.get(name), dict):
                    section[name] = {}
                section = section[name]
            if value is None:
                section.pop(key, None)
            else:
                section[key] = copy.deepcopy(value)
    return data


@dataclass
class Draft:
    """What has been worked out so far."""

    inventory: Inventory
    settings: Mapping[str, float]
    map: Section = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    choices: dict[str, list[Edit]] = field(default_factory=dict)
    """For each open question, the possible answers with the commonest first."""
    is_transposed: bool = False

    def blank(self, key: str, hint: str, values: Sequence[object]) -> Any:
        self.notes[key] = hint
        self.choices[key] = [{tuple(key.split(".")): value} for value in values]
        return UNKNOWN

    def lines(self, destination: str, module: Module, **how: object) -> Section:
        """The layout's lines that fill `destination` from the module."""
        if self.is_transposed and "{i}" in destination and len(module.shape) == 2:
            how["transpose"] = True
        names = {f"{destination}.weight": module.weight, f"{destination}.bias": module.bias}
        if module.weight.endswith(".weight") or not module.bias:
            names = {destination: module.weight.removesuffix(".weight")}
        return {ours: {"name": theirs, **how} if how else theirs for ours, theirs in names.items() if theirs}

    def as_edit(self, destination: str, module: Module, **how: object) -> Edit:
        return {(*MAP, ours): theirs for ours, theirs in self.lines(destination, module, **how).items()}

    def take(self, module: Module) -> None:
        modules = self.inventory.inner if module in self.inventory.inner else self.inventory.outer
        modules.remove(module)

    def place(self, destination: str, module: Module, **how: object) -> None:
        self.take(module)
        self.map |= self.lines(destination, module, **how)

    def place_all(
        self, question: str, guesses: Mapping[str, Module | None], modules: Sequence[Module]
    ) -> None:
        """Places the modules whose names tell their role. The others' lines are blanks."""
        known = [module for module in guesses.values() if module]
        for destination, module in guesses.items():
            if module and known.count(module) == 1:
                self.place(destination, module)
            else:
                self.map[destination] = UNKNOWN
        if len(modules) > _MAX_MODULES_TO_ORDER:
            return
        # Names can mislead, so every order is a candidate, and the guessed one is only the first.
        orders = permutations(modules, len(guesses))
        ranked = sorted(
            orders, key=lambda order: sum(a is not b for a, b in zip(order, guesses.values(), strict=True))
        )
        cleared = {(*MAP, name + role): None for name in guesses for role in ("", ".weight", ".bias")}
        self.choices[question] = [
            cleared
            | {
                key: x
                for name, module in zip(guesses, order, strict=True)
                for key, x in self.as_edit(name, module).items()
            }
            for order in ranked
        ]
