"""What can go wrong, and how it is told: the place, the offending line, the cause, the remedy."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_LONGEST_EXCERPT = 120
_MOST_PROBLEMS = 40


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
class Place:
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
    place: Place | None = None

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

    def __init__(self, cause: str | Sequence[Problem], remedy: str = "", place: Place | None = None) -> None:
        self.problems = (Problem(cause, remedy, place),) if isinstance(cause, str) else tuple(cause)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return self.render()

    def render(self, prefix: str = "") -> str:
        parts = [f"{prefix}{problem}" for problem in self.problems[:_MOST_PROBLEMS]]
        if len(self.problems) > _MOST_PROBLEMS:
            parts.append(f"and {len(self.problems) - _MOST_PROBLEMS} more problems")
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


def not_installed(error: ModuleNotFoundError) -> MachineError:
    """What a slim install lacks."""
    remedy = (
        "in a clone of blockc, run `pip install '.[serve]'`; for a service, requirements/serve.txt is enough"
    )
    return MachineError(f"this needs `{error.name}`, which is not installed", remedy)


class CompilerBug(Exception):
    """blockc broke one of its own invariants."""
