"""A program as JSON. Weights are stored as expressions over the parameters' names, never as values."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from blockc.errors import CompilerBug
from blockc.frontend.weights import Parameters, Weight, tensors
from blockc.ir import entries, folded, graph, ops, tables
from blockc.ir.entries import Program
from blockc.ir.serialization import decode, encode, reading_ir, record_types
from blockc.spec.model import Sparse


@dataclass(frozen=True)
class Parameter:
    """Stands for a weight whose values are not at hand."""

    name: str
    shape: tuple[int, ...]

    def load(self) -> NoReturn:
        raise CompilerBug(f"the stored IR has no values for `{self.name}`")


_MODULES = (tensors, tables, folded, entries, graph, ops)
_TYPES = record_types([Sparse, *(kind for module in _MODULES for kind in vars(module).values())])


def write_program(path: Path, program: Program, parameters: Parameters) -> None:
    named = {id(weight): Parameter(name, weight.shape) for name, weight in parameters.items()}
    encoded = encode(program, lambda value: named.get(id(value)))
    path.write_text(json.dumps(encoded, separators=(",", ":")), encoding="utf-8")


def read_program(path: Path, parameters: Parameters | None = None) -> Program:
    """Without `parameters`, the program has its weights' shapes only."""

    def parameter(name: str, shape: tuple[int, ...]) -> Weight:
        return parameters[name] if parameters else Parameter(name, shape)

    with reading_ir(path):
        program: Program = decode(json.loads(path.read_bytes()), _TYPES | {Parameter.__name__: parameter})
        for each in (*program.entries.values(), *program.exports.values()):
            each.verify()
    return program
