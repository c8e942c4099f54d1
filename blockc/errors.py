"""blockc's exceptions. A message gives the place, the offending line, the cause, the remedy."""

import difflib
import errno
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_EXCERPT = 120
_MAX_PROBLEMS = 40
_LACK_OF_MEMORY = re.compile(
    "out of memory|can.?t allocate memory|Failed to allocate|bad.alloc|ALLOC_FAILED|OUT_OF_MEMORY"
)
LESS_MEMORY = "send smaller batches, or lower `limits`"


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def listing(names: Iterable[str], most: int = 12) -> str:
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def suggest(word: str, choices: Iterable[str]) -> str:
    """A remedy for a word that is not among the choices."""
    options = list(choices)
    if close := difflib.get_close_matches(word[:_LONGEST_EXCERPT].lower(), options, n=1):
        return f"did you mean `{close[0]}`?"
    return f"use one of: {listing(options)}"


@dataclass(frozen=True)
class SourceLocation:
    """A position in a user's file, counted from 1. Line 0 stands for the file as a whole."""

    file: str
    line: int = 0
    column: int = 0
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.line else self.file

    def excerpt(self) -> list[str]:
        if not self.text:
            return []
        start = max(0, self.column - _LONGEST_EXCERPT + 20)
        shown = self.text[start : start + _LONGEST_EXCERPT].replace("\t", " ")
        return [f"{self.line:>4} | {shown}", f"     | {'^':>{self.column - start}}"]


@dataclass(frozen=True)
class Problem:
    cause: str
    remedy: str = ""
    place: SourceLocation | None = None

    def __str__(self) -> str:
        lines = [self.cause]
        if self.place:
            lines += [f"    --> {self.place}", *self.place.excerpt()]
        if self.remedy:
            lines.append(f"     = help: {self.remedy}")
        return printable("\n".join(lines))


class BlockcError(Exception):
    """Something that the user can put right. A fault in blockc itself is a `CompilerBug`."""

    exit_status: int

    def __init__(
        self, cause: str | Sequence[Problem], remedy: str = "", place: SourceLocation | None = None
    ) -> None:
        self.problems = (Problem(cause, remedy, place),) if isinstance(cause, str) else tuple(cause)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return self.render()

    def render(self, prefix: str = "") -> str:
        parts = [f"{prefix}{problem}" for problem in self.problems[:_MAX_PROBLEMS]]
        if len(self.problems) > _MAX_PROBLEMS:
            parts.append(f"and {len(self.problems) - _MAX_PROBLEMS} more problems")
        return "\n\n".join(parts)


class CheckError(BlockcError):
    """A numerical check failed."""

    exit_status = 1


class InputError(BlockcError, ValueError):
    """A spec, checkpoint, bundle, option or input tensor is wrong."""

    exit_status = 2


class MachineError(BlockcError):
    """The machine lacks something: a library, a device, the network, disk space."""

    exit_status = 3


def is_lack_of_memory(error: BaseException) -> bool:
    """PyTorch and ONNX Runtime raise no MemoryError, so their errors are recognised by the message."""
    return isinstance(error, MemoryError) or bool(_LACK_OF_MEMORY.search(str(error)))


def reporting_lack_of_memory(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a public function, so that any library's out-of-memory error becomes a `MachineError`."""

    @wraps(function)
    def reporting(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except (MemoryError, RuntimeError) as error:
            if not is_lack_of_memory(error):
                raise
            detail = str(error).partition("\n")[0]
            cause = f"this machine ran out of memory: {detail}".rstrip(": ")
            raise MachineError(cause, LESS_MEMORY) from error

    return reporting


def real_path(path: str | os.PathLike[str]) -> Path:
    """Like `Path.resolve`, whose error for a loop of links is a bare RuntimeError."""
    try:
        return Path(os.path.realpath(path, strict=True))
    except OSError as error:
        if error.errno == errno.ELOOP:
            remedy = "remove the link, or choose another path"
            raise InputError(f"{path} is a loop of symbolic links", remedy) from None
        return Path(os.path.realpath(path))


def not_installed(error: ModuleNotFoundError) -> MachineError:
    """The error for a module that a slim install lacks."""
    remedy = (
        "in a clone of blockc, run `pip install '.[serve]'`; for a service, requirements/serve.txt is enough"
    )
    return MachineError(f"this needs `{error.name}`, which is not installed", remedy)


class CompilerBug(Exception):
    """blockc broke one of its own invariants."""
