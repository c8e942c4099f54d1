"""The parts of a summary in the terminal."""

from collections.abc import Iterator, Sequence

from blockc.tools.inspection.sublayers import Became


def table(rows: Sequence[Sequence[str]], ends_in_text: bool = False) -> Iterator[str]:
    """A column of names, and then columns of numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if ends_in_text:
        widths[-1] = 0
    for name, *cells in rows:
        yield ("  " + "   ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])).rstrip()


def became_lines(became: Sequence[Became]) -> Iterator[str]:
    for each in became:
        yield f"  {each.scope}: {each.operators}"
        yield from (f"      {line}" for line in each.decisions)
