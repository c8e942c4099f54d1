"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.console
import rich.progress
from rich.progress import BarColumn, SpinnerColumn, TimeElapsedColumn

from blockc.progress import Progress

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def showing_progress() -> Iterator[Progress]:
    console = rich.console.Console(stderr=True)
    if not console.is_interactive:
        yield _Log()
        return
    columns = (SpinnerColumn(), "{task.description}", BarColumn(), TimeElapsedColumn())
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("")
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


class _Log:
    def __init__(self) -> None:
        self.last = time.monotonic()

    def __call__(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() - self.last >= _SECONDS_BETWEEN_LINES:
            print(stage + (f" ({done}/{total})" if total > 1 else ""), file=sys.stderr, flush=True)
            self.last = time.monotonic()
