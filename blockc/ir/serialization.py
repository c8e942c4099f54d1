"""The IR's records as JSON values. Reading them constructs the given types and nothing else."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from blockc.errors import CompilerBug, InputError


def record_types(candidates: Iterable[object]) -> dict[str, Any]:
    return {
        kind.__name__: kind
        for kind in candidates
        if isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, Enum))
    }


def encode(value: Any, replacement: Callable[[Any], object]) -> Any:
    """`replacement` gives the record to store in place of a weight, and None for anything else."""
    value = replacement(value) or value
    if isinstance(value, Enum):
        return {"type": type(value).__name__, "value": value.value}
    if is_dataclass(value):
        settings = {x.name: encode(getattr(value, x.name), replacement) for x in fields(value)}
        return {"type": type(value).__name__} | settings
    if isinstance(value, dict):
        return {"type": "dict", "items": encode(tuple(value.items()), replacement)}
    return [encode(item, replacement) for item in value] if isinstance(value, tuple) else value


def decode(value: Any, types: Mapping[str, Callable[..., Any]]) -> Any:
    if not isinstance(value, dict):
        return tuple(decode(item, types) for item in value) if isinstance(value, list) else value
    settings = {name: decode(item, types) for name, item in value.items() if name != "type"}
    return dict(settings["items"]) if value["type"] == "dict" else types[value["type"]](**settings)


@contextmanager
def reading_ir(path: Path) -> Iterator[None]:
    """Whatever goes wrong with what that file holds is the file's fault."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        CompilerBug,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"it lacks or does not know {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"the IR in {path} is damaged: {cause}", "compile the bundle again") from error
