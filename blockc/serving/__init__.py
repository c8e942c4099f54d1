"""`blockc serve`: an engine behind the Open Inference Protocol and OpenAI's API."""

from blockc.errors import MachineError

try:
    from blockc.serving.server import serve
except ModuleNotFoundError as error:
    raise MachineError(
        f"serving needs `{error.name}`, which is not installed",
        "in a clone of blockc, run `pip install '.[serve]'`",
    ) from None

__all__ = ["serve"]
