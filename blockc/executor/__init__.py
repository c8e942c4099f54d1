"""Runs an ONNX graph on PyTorch operators, in the graph's real types.

ONNX Runtime's CPU provider computes fp16 graphs in fp32, which hides overflow, and has no bf16.
The same walk, traced, is what the `inductor` target compiles.
"""

from blockc.executor.runner import Executor
from blockc.executor.table import Unmodelled

__all__ = ["Executor", "Unmodelled"]
