"""The views that `inspect` offers. Each kind of subject gives some, and says why it lacks the others."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable

from blockc.progress import Progress, silent

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def file_names(files: Files) -> tuple[str, ...]:
    return tuple(os.fspath(each) for each in ([files] if isinstance(files, str | os.PathLike) else files))


class Inspection(ABC):
    @abstractmethod
    def summary(self) -> str: ...

    @abstractmethod
    def ir(self) -> str: ...

    @abstractmethod
    def kernels(self) -> str: ...

    @abstractmethod
    def svg(self, layer: int = 0) -> str: ...

    @abstractmethod
    def html(self, layer: int = 0, *, inputs: Files = (), progress: Progress = silent) -> str: ...

    def __repr__(self) -> str:
        return self.summary()
