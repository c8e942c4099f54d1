"""`blockc serve`: an engine behind the Open Inference Protocol and OpenAI's API."""

from blockc.serving.server import serve

__all__ = ["serve"]
