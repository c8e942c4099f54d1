"""All that a service imports: the bundle and the `Engine`."""

from blockc.runtime.bundle import Bundle
from blockc.runtime.engine import Engine, load

__all__ = ["Bundle", "Engine", "load"]
