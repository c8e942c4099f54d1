"""A spec as the user gave it: the resolved Spec, and where each of its keys was written."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from blockc.errors import InputError, Problem, SourceLocation
from blockc.spec.document import Key, Node, dotted, parse_document, read_content
from blockc.spec.model import Spec
from blockc.spec.resolve import resolve
from blockc.spec.schema import MAX_LAYERS, SpecSection
from blockc.spec.stack import EXCLUSIVE_KEYS
from blockc.spec.validation import is_key, validate

Settings = Mapping[str, object] | Iterable[str]
"""Overrides of spec keys: `{"block.attention.heads": 4}` or `["block.attention.heads=4"]`."""


@dataclass(frozen=True)
class SpecFile:
    path: Path
    root: Node
    written: SpecSection
    spec: Spec
    source_folder: Path
    """The folder that `weights.source` is relative to."""
    content: bytes = b""
    settings: tuple[str, ...] = ()
    """`content` and `settings` record what `read_spec` was given."""

    def place(self, key: str) -> SourceLocation:
        return self.root.locate(_split(key))

    def states(self, key: str) -> bool:
        """Whether the user wrote this key, rather than taking its default."""
        return self.root.find(_split(key)) is not None

    def changed(self, settings: Settings) -> "SpecFile":
        return _finish(self.path, _apply(self.root, settings, []), self.source_folder, [])


def read_spec(
    path: str | os.PathLike[str], settings: Settings = (), weights: str | os.PathLike[str] | None = None
) -> SpecFile:
    """Read, validate and resolve a spec. Raises `InputError` with every problem found.

    `weights` replaces the spec's source, along with the revision or seed that belonged to the old source.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the spec is a {type(path).__name__}", "give the path of a YAML file")
    path = Path(path)
    content = read_content(path)
    given = assignments(settings)
    problems: list[Problem] = []
    root = parse_document(content, str(path), problems)
    if weights is not None:
        if not isinstance(weights, str | os.PathLike):
            cause = f"`weights` is a {type(weights).__name__}"
            raise InputError(cause, "save it to a file, and give the path")
        source = os.fspath(weights)
        written = root.find(("weights", "source"))
        if not written or written.value != source:
            root = root.assign(("weights", "revision"), None).assign(("weights", "seed"), None)
        root = root.assign(("weights", "source"), Node(source, SourceLocation(f"--weights {source}")))
    folder = path.parent if weights is None else Path()
    file = _finish(path, _apply(root, given, problems), folder, problems)
    return replace(file, content=content, settings=tuple(given))


def parse_spec(text: str, path: Path) -> SpecFile:
    """Parse the text as if it were the file at `path`."""
    problems: list[Problem] = []
    return _finish(path, parse_document(text, str(path), problems), path.parent, problems)


def spec_from(data: Mapping[str, object], path: Path) -> SpecFile:
    """Like `parse_spec`, for values that are not written yet."""
    return _finish(path, Node.of(dict(data), SourceLocation(str(path))), path.parent, [])


def assignments(settings: Settings) -> list[str]:
    if isinstance(settings, Mapping):
        return [
            f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in settings.items()
        ]
    return [settings] if isinstance(settings, str) else list(settings)


def _apply(root: Node, settings: Settings, problems: list[Problem]) -> Node:
    for assignment in assignments(settings):
        try:
            root = _assign(root, assignment, problems)
        except InputError as error:
            problems.extend(problem for problem in error.problems if problem not in problems)
    return root


def _finish(path: Path, root: Node, source_folder: Path, problems: list[Problem]) -> SpecFile:
    remedy = "fill it in from the model's code"
    if blanks := [Problem(f"`{dotted(key)}` is blank", remedy, place) for key, place in root.blanks()]:
        raise InputError(problems + blanks)
    written = validate(root, SpecSection, problems, stand_ins={("layers",): str(MAX_LAYERS)})
    spec = resolve(written, root, path.stem, problems) if written else None
    if problems or not written or not spec:
        raise InputError(sorted(problems, key=lambda problem: problem.place.line if problem.place else 0))
    return SpecFile(path, root, written, spec, source_folder)


def _assign(root: Node, assignment: str, problems: list[Problem]) -> Node:
    name, equals, text = assignment.partition("=")
    key = _split(name.strip())
    place = SourceLocation(f"--set {assignment}")
    if not equals or not all(key) or len(key) > 8:
        raise InputError("a setting is KEY=VALUE", "for example, --set block.attention.heads=4", place)
    value = parse_document(text, place.file, problems)
    # Inside an override, null is a value of its own. An unknown key stays, for the schema to refuse.
    in_override = key[0] == "overrides" and len(key) > 2
    if value.value is None and not in_override and (root.find(key) or is_key(key, SpecSection)):
        return root.assign(key, None)
    if key[-1] in EXCLUSIVE_KEYS and value.value is not None:
        root = root.assign((*key[:-1], EXCLUSIVE_KEYS[str(key[-1])]), None)
    return root.assign(key, Node(value.value, place))


def _split(key: str) -> Key:
    return tuple(key.split("."))
