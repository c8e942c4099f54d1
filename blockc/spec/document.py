"""YAML as a tree that remembers where each value was written.

Scalars stay text, and the schema types them. So `1e-5` is a number wherever a number belongs,
and `no` or `1.10` is a name wherever a name belongs.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from blockc.errors import InputError, Problem, SourceLocation

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
MAX_DEPTH = 32
BLANK = "???"
"""Unquoted, this text stands for a value that the user has still to give."""

Key = tuple[str | int, ...]

_NULLS = {"", "~", "null", "Null", "NULL"}
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_LINE_BREAK = re.compile("\r\n|[\n\r\x85\u2028\u2029]")


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    place: SourceLocation
    is_blank: bool = False

    @staticmethod
    def of(data: object, place: SourceLocation) -> "Node":
        """The tree that reading these values as YAML would give."""
        if isinstance(data, dict):
            return Node({name: Node.of(item, place) for name, item in data.items()}, place)
        if isinstance(data, list):
            return Node([Node.of(item, place) for item in data], place)
        return Node(None if data is None else str(data), place, is_blank=data is ...)

    def data(self) -> object:
        if isinstance(self.value, dict):
            return {name: child.data() for name, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.data() for child in self.value]
        return self.value

    def blanks(self, above: Key = ()) -> Iterator[tuple[Key, SourceLocation]]:
        if self.is_blank:
            yield above, self.place
        for name, child in self._children().items():
            yield from child.blanks((*above, name))

    def find(self, key: Key) -> "Node | None":
        if not key:
            return self
        child = self._children().get(str(key[0]))
        return child.find(key[1:]) if child else None

    def locate(self, key: Key) -> SourceLocation:
        """Where the key is written, or else the nearest section around it."""
        node = self.find(key)
        return node.place if node else self.locate(key[:-1])

    def assign(self, key: Key, node: "Node | None") -> "Node":
        """A copy with the key set to the node, or removed if the node is None."""
        children = self._children()
        name = str(key[0])
        if node is None and name not in children:
            return self
        if isinstance(self.value, list) and node and name not in children:
            cause = f"there is no item `{name}` in a list of {len(children)}"
            raise InputError(cause, "items are numbered from 0; to add one, set the whole list", node.place)
        if key[1:]:
            node = children.get(name, Node({}, (node or self).place)).assign(key[1:], node)
        if node:
            children[name] = node
        else:
            del children[name]
        if isinstance(self.value, list):
            return Node(list(children.values()), self.place)
        return Node(children, node.place if node and isinstance(self.value, str) else self.place)

    def _children(self) -> "dict[str, Node]":
        if isinstance(self.value, list):
            return {str(index): child for index, child in enumerate(self.value)}
        return dict(self.value) if isinstance(self.value, dict) else {}


def read_content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "give the path of a YAML file") from None


def read_document(path: Path, problems: list[Problem]) -> Node:
    return parse_document(read_content(path), str(path), problems)


def parse_document(content: bytes | str, file: str, problems: list[Problem]) -> Node:
    """Faults that leave the rest readable are added to `problems`; any other fault raises them all."""
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{file} is larger than {MAX_BYTES // 1024} KiB, the limit for a spec",
            "give a YAML spec here; a checkpoint goes in `weights.source` or `--weights`",
        )
    reader = _Reader(yaml.parse(content, yaml.SafeLoader), file, problems)
    try:
        return reader.document()
    except yaml.MarkedYAMLError as error:
        fatal = [reader.syntax_problem(error)]
    except yaml.reader.ReaderError as error:
        cause = f"not readable as text at byte {error.position}: {error.reason}"
        fatal = [Problem(cause, "save the file as UTF-8", SourceLocation(file))]
    except InputError as error:
        fatal = list(error.problems)
    raise InputError(problems + fatal)


class _Reader:
    """Builds the tree from parser events, so that limits apply before anything is expanded."""

    def __init__(self, events: Iterator[yaml.Event], file: str, problems: list[Problem]) -> None:
        self.events = events
        self.file = file
        self.problems = problems
        self.anchors: dict[str, Node] = {}
        self.lines: list[str] = []
        self.values = 0

    def document(self) -> Node:
        roots = [self.node(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]
        roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            raise InputError("a second YAML document starts here", "keep one per file", roots[1].place)
        return roots[0] if roots else Node(None, SourceLocation(self.file))

    def node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent)
        place = self.place(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                cause = f"`*{event.anchor}` names no finished `&{event.anchor}` above it"
                raise InputError(cause, "define the anchor first, or put the text in quotes", place)
            self.count_alias(self.anchors[event.anchor], depth, place)
            return self.anchors[event.anchor]
        self.count(depth, place)
        tag = getattr(event, "tag", None)
        if tag and tag not in _CORE_TAGS:
            raise InputError(f"the YAML tag `{tag}` is not allowed", "a spec holds plain values only", place)
        if isinstance(event, yaml.ScalarEvent):
            bare = None if event.style else event.value
            node = Node(None if bare in _NULLS else event.value, place, bare == BLANK)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self.node(item, depth + 1) for item in self.members()], place)
        else:
            node = Node(self.mapping(depth + 1), place)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def members(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        for event in self.members():
            key, value = self.node(event, depth), self.node(next(self.events), depth)
            if not isinstance(key.value, str):
                self.problems.append(Problem("a key must be a name", "write `name: value`", key.place))
            elif first := entries.get(key.value):
                cause = f"`{key.value}` is repeated: on line {first.place.line} and on line {key.place.line}"
                self.problems.append(Problem(cause, "keep one of them", key.place))
            else:
                entries[key.value] = replace(value, place=key.place)
        if merge := entries.pop("<<", None):
            for source in merge.value if isinstance(merge.value, list) else [merge]:
                if not isinstance(source.value, dict):
                    raise InputError("`<<` merges mappings only", "write `<<: *anchor`", merge.place)
                entries = source.value | entries
        return entries

    def count(self, depth: int, place: SourceLocation) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            raise InputError(f"nesting is deeper than {MAX_DEPTH} levels", "flatten it", place)
        if self.values > MAX_VALUES:
            cause = f"with its aliases expanded, the file holds more than {MAX_VALUES:,} values"
            raise InputError(cause, "remove aliases that repeat other aliases", place)

    def count_alias(self, node: Node, depth: int, place: SourceLocation) -> None:
        self.count(depth, place)
        for child in node._children().values():
            self.count_alias(child, depth + 1, place)

    def place(self, mark: object) -> SourceLocation:
        if not isinstance(mark, yaml.Mark):
            return SourceLocation(self.file)
        self.lines = self.lines or _LINE_BREAK.split((mark.buffer or "").strip("\0\ufeff"))
        text = self.lines[mark.line] if mark.line < len(self.lines) else ""
        return SourceLocation(self.file, mark.line + 1, mark.column + 1, text)

    def syntax_problem(self, error: yaml.MarkedYAMLError) -> Problem:
        place = self.place(error.problem_mark)
        nearby = "".join(self.lines[max(0, place.line - 2) : place.line])
        if "\t" in place.text:
            remedy = "use spaces, not tabs"
        elif stray := next((char for char in nearby if char.isspace() and not char.isascii()), None):
            remedy = f"replace {unicodedata.name(stray).lower()} characters near this line with plain spaces"
        elif place.text.startswith("```"):
            remedy = "remove the Markdown fence lines"
        elif "{i}" in place.text:
            remedy = "inside `{...}` or `[...]`, put a name that holds `{i}` in quotes"
        else:
            remedy = "check the indentation, brackets and quotes, and put a space after each colon"
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        return Problem(f"not valid YAML: {error.problem}{context}", remedy, place)
