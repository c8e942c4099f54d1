"""Writes a spec's YAML as a person would: short sections on one line, and comments."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from blockc.spec.document import BLANK
from blockc.spec.schema import SpecSection

UNKNOWN: Any = ...
"""A value that is written as `BLANK`, for the user to fill in."""

_WIDTH = 110
_PLAIN = re.compile(r"[A-Za-z_./][\w./+-]*", re.ASCII)


@dataclass
class CommentedSpec:
    data: dict[str, Any]
    preface: list[str] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    """A comment for the line of each dotted key."""

    def text(self) -> str:
        return "\n".join([*map(_comment, self.preface), *self._lines(self.data, "", "")]) + "\n"

    def _lines(self, section: dict[str, Any], above: str, indent: str) -> Iterator[str]:
        for name, value in section.items():
            key = f"{above}{name}"
            start = f"{indent}{_inline(name, in_flow=False)}:"
            note = f"  {_comment(self.notes[key])}" if key in self.notes else ""
            line = f"{start} {_inline(value, in_flow=False)}"
            if isinstance(value, dict) and self._needs_lines(key, value, line):
                yield start + note
                yield from self._lines(value, f"{key}.", f"{indent}  ")
            elif isinstance(value, list) and any(isinstance(item, dict) or item is UNKNOWN for item in value):
                yield start + note
                yield from (f"{indent}  - {_inline(item)}" for item in value)
            else:
                yield line + note

    def _needs_lines(self, key: str, section: dict[str, Any], line: str) -> bool:
        has_notes = any(noted.startswith(f"{key}.") for noted in self.notes)
        has_nested_or_blank = any(isinstance(x, dict) or x is UNKNOWN for x in section.values())
        return has_notes or has_nested_or_blank or len(line) > _WIDTH


def in_schema_order(spec: dict[str, Any]) -> dict[str, Any]:
    """The sections that are not null, in the schema's order."""
    order = list(SpecSection.model_fields)
    keys = sorted(spec, key=lambda key: order.index(key) if key in order else len(order))
    return {key: spec[key] for key in keys if spec[key] is not None}


def _comment(text: str) -> str:
    """Names from a checkpoint must not end the comment."""
    return f"# {''.join(char if char.isprintable() else ' ' for char in text)}".rstrip()


def _inline(value: object, in_flow: bool = True) -> str:
    """The value on one line. `in_flow` says that the value stands inside braces or brackets."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(name)}: {_inline(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if value is UNKNOWN:
        return BLANK
    if isinstance(value, float):
        return re.sub(r"\.0$|(?<=e-)0", "", repr(value))
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_plain = _PLAIN.fullmatch(value if in_flow else value.replace("{i}", "i", 1)) and value[0] != "{"
    if is_plain and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', width=math.inf, allow_unicode=True).strip()
