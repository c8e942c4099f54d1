"""All that a service imports: the bundle and the `Engine`."""

from blockc.bundle.folder import Bundle
from blockc.runtime.cache import Cache
from blockc.runtime.engine import Engine
from blockc.runtime.generation import Token
from blockc.runtime.loading import load
from blockc.runtime.spans import Span

__all__ = ["Bundle", "Cache", "Engine", "Span", "Token", "load"]
