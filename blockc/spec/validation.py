"""Validates a document against a schema section, and words each of pydantic's errors for the user."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from blockc.errors import Problem, suggest
from blockc.spec.document import Key, Node, dotted
from blockc.spec.schema import Section

S = TypeVar("S", bound=Section)

_OPEN_MAPPINGS = (("map",), ("prompts",), ("adapters",))
_EXPECTED = {
    "int_parsing": "a whole number",
    "int_parsing_size": "a smaller number",
    "int_type": "a whole number",
    "float_parsing": "a finite number, such as 0.5 or 1e-5",
    "float_type": "a finite number, such as 0.5 or 1e-5",
    "finite_number": "a finite number, such as 0.5 or 1e-5",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "text",
    "string_too_short": "text",
    "string_too_long": "at most {max_length} characters",
    "list_type": "a list",
    "too_short": "at least one item",
    "too_long": "at most {max_length} items",
    "dict_type": "`key: value` pairs",
    "model_type": "`key: value` pairs",
    "greater_than": "a number above {gt}",
    "greater_than_equal": "a number of at least {ge}",
    "less_than": "a number below {lt}",
    "less_than_equal": "a number of at most {le}",
}


def validate(
    root: Node, section: type[S], problems: list[Problem], stand_ins: Mapping[Key, str] | None = None
) -> S | None:
    """Add every error to `problems`.

    If the document is valid without its faulty parts, return the valid rest, so that the checks which
    span several keys can report in the same run. To that end, `stand_ins` replace faulty required keys.
    """
    reported = False
    while True:
        try:
            return section.model_validate(root.data())
        except ValidationError as failure:
            errors = failure.errors()
        if not reported:
            problems.extend(_describe(error, root, section) for error in errors)
            reported = True
        for error in reversed(errors):
            key = error["loc"]
            if stand_ins and key in stand_ins:
                root = root.assign(key, Node(stand_ins[key], root.place))
                continue
            while key and not root.find(key):
                key = key[:-1]
            if not key:
                return None
            root = root.assign(key, None)


def is_key(key: Key, section: type[Section]) -> bool:
    return _pattern(key) in _keys(section)


def _describe(error: ErrorDetails, root: Node, section: type[Section]) -> Problem:
    key, kind, value = error["loc"], error["type"], error["input"]
    name = f"`{dotted(key)}`" if key else "the file"
    place = root.locate(key)
    if kind == "extra_forbidden":
        return Problem(f"unknown key {name}", _remedy_for_unknown(key, section), place)
    if kind == "missing":
        parent = f"`{dotted(key[:-1])}`" if key[:-1] else "the top level"
        return Problem(f"{name} is required", f"add `{key[-1]}:` to {parent}", place)
    if kind == "enum":
        remedy = suggest(str(value or ""), error["ctx"]["expected"].replace(" or ", ", ").split("'")[1::2])
    elif kind in _EXPECTED:
        remedy = "write " + _EXPECTED[kind].format(**error.get("ctx", {}))
        if inner := [known[-1] for known in _keys(section) if known[:-1] == _pattern(key)]:
            remedy += f", with keys among: {', '.join(inner)}"
    else:
        remedy = error["msg"]
    if value is None:
        return Problem(f"{name} is empty", remedy, place)
    if isinstance(value, str):
        return Problem(f"{name} cannot be `{value[:60]}`", remedy, place)
    return Problem(f"{name} cannot be {'a list' if isinstance(value, list) else 'a mapping'}", remedy, place)


def _remedy_for_unknown(key: Key, section: type[Section]) -> str:
    known = list(_keys(section))
    word = str(key[-1])
    siblings = [other[-1] for other in known if other[:-1] == _pattern(key[:-1])]
    homes = [dotted(other) for other in known if "*" not in other and word in (other[-1], dotted(other))]
    if word in homes and "." in word:
        return "write each part of a dotted key as a section of its own"
    if not homes:
        return suggest(word, siblings)
    elsewhere = "it belongs at " + " or ".join(f"`{home}`" for home in homes)
    return f"{elsewhere}; the keys here are: {', '.join(siblings)}"


def _pattern(key: Key) -> tuple[str, ...]:
    """The key as `_keys` would list it: list indices and the user's own names become `*`."""
    return tuple(
        "*" if isinstance(part, int) or key[at - 1 : at] in _OPEN_MAPPINGS else part
        for at, part in enumerate(key)
    )


def _keys(annotation: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield (*above, name)
            yield from _keys(field.annotation, (*above, name))
    else:
        inside = (*above, "*") if get_origin(annotation) in (list, dict) else above
        for argument in get_args(annotation):
            yield from _keys(argument, inside)
