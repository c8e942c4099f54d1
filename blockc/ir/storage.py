"""A program as JSON. Weights are stored as expressions over the parameters' names, never as values."""

import json
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn

from blockc.errors import CompilerBug, InputError
from blockc.frontend.weights import Parameters, tensors
from blockc.ir import entries, graph, ops, tables
from blockc.ir.entries import Program


@dataclass(frozen=True)
class Parameter:
    """Stands for a weight whose values are not at hand."""

    name: str
    shape: tuple[int, ...]

    def load(self) -> NoReturn:
        raise CompilerBug(f"the stored IR has no values for `{self.name}`")


# Reading a program constructs these plain records and nothing else.
_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for module in (tensors, tables, entries, graph, ops)
    for kind in vars(module).values()
    if isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, Enum))
}


def write_program(path: Path, program: Program, parameters: Parameters) -> None:
    names = {id(weight): name for name, weight in parameters.items()}

    def encode(value: Any) -> Any:
        if id(value) in names:
            return {"type": Parameter.__name__, "name": names[id(value)], "shape": value.shape}
        if isinstance(value, Enum):
            return {"type": type(value).__name__, "value": value.value}
        if is_dataclass(value):
            return {"type": type(value).__name__} | {
                x.name: encode(getattr(value, x.name)) for x in fields(value)
            }
        if isinstance(value, dict):
            return {"type": "dict", "items": encode(tuple(value.items()))}
        return list(map(encode, value)) if isinstance(value, tuple) else value

    path.write_text(json.dumps(encode(program), separators=(",", ":")), encoding="utf-8")


def read_program(path: Path, parameters: Parameters | None = None) -> Program:
    """Without `parameters`, the program has its weights' shapes only."""

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(decode, value)) if isinstance(value, list) else value
        kind = value["type"]
        settings = {name: decode(item) for name, item in value.items() if name != "type"}
        if kind == Parameter.__name__:
            return parameters[settings["name"]] if parameters else Parameter(**settings)
        return dict(settings["items"]) if kind == "dict" else _TYPES[kind](**settings)

    try:
        program: Program = decode(json.loads(path.read_bytes()))
        for each in (*program.entries.values(), *program.exports.values()):
            each.verify()
    except (AttributeError, CompilerBug, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks or does not know {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"the IR in {path} is damaged: {cause}", "compile the bundle again") from None
    return program
