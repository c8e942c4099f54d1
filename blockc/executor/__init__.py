"""Runs an ONNX graph on PyTorch operators, in the graph's real types.

ONNX Runtime's CPU provider computes fp16 graphs in fp32, which hides overflow, and has no bf16.
"""

from blockc.executor.interpreter import Executor, Unmodelled

__all__ = ["Executor", "Unmodelled"]
