"""The stages of a compile, in order."""

from blockc.pipeline.stages import compile

__all__ = ["compile"]
