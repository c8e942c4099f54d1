"""Layouts: for each parameter of the spec, where a checkpoint keeps it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blockc.errors import InputError, Problem, SourceLocation, real_path, suggest
from blockc.spec.document import Node, read_document
from blockc.spec.model import HeadKind
from blockc.spec.schema import LayoutSection, SourceSection
from blockc.spec.validation import validate

FAMILIES = Path(__file__).with_name("families")
_LAYOUTS = Path(__file__).with_name("layouts")
_LONGEST_CHAIN = 8


@dataclass(frozen=True)
class Entry:
    """One line of a layout's map."""

    destination: str
    source: SourceSection
    place: SourceLocation | None
    """Set where the line is the spec's own, and so must apply. A layout file serves many specs."""
    head: HeadKind | None = None
    """Set if the line is only for specs with this head."""

    def expand(self, layers: int, experts: int = 1) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        """Pairs of the parameters that lie stacked in one tensor, and that tensor's possible names."""
        module, _, last = self.destination.rpartition(".")
        if last in ("weight", "bias"):
            suffixes = {f".{last}": [""]}
        else:
            # A table is often a bare nn.Parameter, whose name has no suffix.
            suffixes = {".weight": [".weight", ""], ".bias": [".bias"]}
            module = self.destination
        first, *others = module.split("+")
        modules = [first, *(re.sub(r"[^.]*$", "", first) + other for other in others)]
        return [
            (
                tuple(_numbered(name, layer, expert) + ours for name in modules),
                tuple(_numbered(name, layer, expert) + end for name in self.source.name for end in theirs),
            )
            for layer in range(layers if "{i}" in module else 1)
            for expert in range(experts if "{e}" in module else 1)
            for ours, theirs in suffixes.items()
        ]

    @property
    def stacks_experts(self) -> bool:
        """Whether one tensor holds all the experts, along its first axis."""
        return "{e}" in self.destination and not any("{e}" in name for name in self.source.name)


def _numbered(name: str, layer: int, expert: int) -> str:
    return name.replace("{i}", str(layer)).replace("{e}", str(expert))


@dataclass(frozen=True)
class Layout:
    name: str
    prefixes: tuple[str, ...] = ()
    entries: tuple[Entry, ...] = ()
    """Later entries win. A parameter with no entry is looked for under its own name."""
    ignore: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()
    shipped_ignore: tuple[str, ...] = ()
    """The `ignore` patterns that ship with blockc, which are known to drop nothing that the model uses."""

    def for_head(self, head: HeadKind | None) -> "Layout":
        """A head's lines win over the other lines of files, and a spec's own lines win over all."""
        entries = [entry for entry in self.entries if entry.head in (None, head and head.base, head)]
        entries.sort(key=lambda entry: (entry.place is not None, entry.head is not None))
        return replace(self, entries=tuple(entries))

    def record(self) -> dict[str, object]:
        """The layout's name, and the keys of an equivalent inline layout with no base."""
        latest = {entry.destination: entry for entry in self.entries}
        sources = {x.destination: x.source.model_dump() for x in self.entries if latest[x.destination] is x}
        return {"name": self.name, "prefix": self.prefixes, "map": sources, "ignore": self.ignore}


def recorded_layout(record: Mapping[str, Any]) -> Layout:
    entries = (Entry(name, SourceSection.model_validate(each), None) for name, each in record["map"].items())
    return Layout(record["name"], tuple(record["prefix"]), tuple(entries), tuple(record["ignore"]))


def shipped_layouts() -> dict[str, Path]:
    return {path.stem: path for folder in (_LAYOUTS, FAMILIES) for path in sorted(folder.glob("*.yaml"))}


def build_layout(
    written: LayoutSection, node: Node, folder: Path, file: Path | None = None, depth: int = 0
) -> Layout:
    """The layout that `file` gives, or else a spec's `weights.layout`, on top of any base."""
    base = Layout("inline")
    if written.base is not None:
        base = read_layout(find_base(written.base, folder, node.locate(("base",)), depth), depth + 1)
    entries = tuple(
        Entry(name, source, None if file else node.locate(("map", name)))
        for name, source in written.map.items()
    ) + tuple(
        Entry(name, source, None, head)
        for head, lines in written.heads.items()
        for name, source in lines.items()
    )
    prefixes = tuple(prefix.removesuffix(".") + "." for prefix in written.prefix)
    is_shipped = file is not None and file.parent in (_LAYOUTS, FAMILIES)
    return Layout(
        name=file.stem if file else base.name,
        prefixes=(*prefixes, *(outer + inner for outer in ("", *prefixes) for inner in base.prefixes)),
        entries=base.entries + entries,
        ignore=base.ignore + tuple(written.ignore),
        shipped_ignore=base.shipped_ignore + (tuple(written.ignore) if is_shipped else ()),
        model_types=tuple(written.model_type or base.model_types),
    )


def find_base(name: str, folder: Path, place: SourceLocation, depth: int) -> Path:
    """The file that a layout's `base` or a family's `extends` names."""
    if depth > _LONGEST_CHAIN:
        raise InputError("this file is its own base", "remove the line", place)
    if name.endswith((".yaml", ".yml")):
        return real_path((folder / name).parent) / Path(name).name  # an import has yet to make the folder
    shipped = shipped_layouts()
    if path := shipped.get(name.lower().replace("_", "-")):
        return path
    raise InputError(f"there is no shipped layout or family `{name}`", suggest(name, shipped), place)


def read_layout(path: Path, depth: int = 0) -> Layout:
    """Read a layout file, or the `layout` section of a family file."""
    problems: list[Problem] = []
    root = read_document(path, problems)
    containers = (
        found_in.value if (found_in := root.find(("found_in",))) and isinstance(found_in.value, dict) else {}
    )
    if root.find(("model_type",)) and (root.find(("spec",)) or root.find(("extends",))):
        family = root
        root = family.find(("layout",)) or Node({}, family.place)
        for theirs, ours in (("model_type", "model_type"), ("extends", "base")):
            if (node := family.find((theirs,))) and not root.find((ours,)):
                root = root.assign((ours,), node)
    written = validate(root, LayoutSection, problems)
    if problems or not written:
        raise InputError(problems)
    layout = build_layout(written, root, path.parent, path, depth)
    return replace(layout, model_types=(*layout.model_types, *containers))
