"""The reference as a module to train."""

from blockc.training.module import trainable

__all__ = ["trainable"]
