"""The two TensorRT packages."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from blockc.errors import MachineError

RTX = "tensorrt-rtx"
# Earlier parsers lack Attention or RMSNormalization.
_OLDEST = {"tensorrt": (10, 15), RTX: (1, 7)}


class Library:
    def __init__(self, target: str) -> None:
        try:
            self.trt: Any = import_module(target.replace("-", "_"))
        except ImportError as error:
            raise MachineError(f"{target} does not import: {error}", f"run `pip install {target}`") from None
        self.is_rtx = target == RTX
        self.name = f"{target} {self.trt.__version__}"
        if tuple(map(int, self.trt.__version__.split(".")[:2])) < _OLDEST[target]:
            oldest = ".".join(map(str, _OLDEST[target]))
            raise MachineError(f"{self.name} is older than {oldest}", f"run `pip install --upgrade {target}`")
        self.has_key_lengths = hasattr(self.trt.IAttention, "key_value_lengths")
        """Whether attention can stop at a row's last key."""
        self._messages: list[str] = []
        self._logs: list[list[str]] = []
        self.logger = self._logger()
        self.building = threading.Lock()
        """Builds take turns, because their warnings all arrive at the one logger."""

    def messages(self) -> list[str]:
        """The warnings and errors since the last call."""
        taken, self._messages[:] = self._messages[:], []
        return taken

    @contextmanager
    def logging(self) -> Iterator[list[str]]:
        """Collects the messages of every severity meanwhile."""
        self._logs.append([])
        try:
            yield self._logs[-1]
        finally:
            self._logs.pop()

    def require(self, succeeded: Any, action: str, remedy: str = "see TensorRT's message") -> Any:
        """TensorRT reports failure with None or False, and gives the cause to the logger."""
        if succeeded is None or succeeded is False:
            raise MachineError(f"{self.name} could not {action}: {' '.join(self.messages()[-2:])}", remedy)
        return succeeded

    def _logger(self) -> Any:
        trt = self.trt
        messages = self._messages
        logs = self._logs

        class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, message: str) -> None:
                for log in logs:
                    log.append(message)
                if "has Int64 binding" in message:  # said of every graph that takes ids or a mask
                    return
                if int(severity) <= int(trt.ILogger.WARNING) and message not in messages:
                    messages[:] = [*messages[-999:], message]

        return Logger()


@cache
def library(target: str) -> Library:
    """A process has one of each, because TensorRT keeps the first logger that it is given."""
    return Library(target)
