"""The spec as an ordinary PyTorch module. As the check's oracle, it shares nothing with the compiler."""

from blockc.reference.model import Stack, Transformer
from blockc.reference.parts import Context

__all__ = ["Context", "Stack", "Transformer"]
