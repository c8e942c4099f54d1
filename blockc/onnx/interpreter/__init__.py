"""Evaluates an ONNX graph with PyTorch operators, in the graph's real types.

ONNX Runtime's CPU provider computes fp16 graphs in fp32, which hides overflow, and has no bf16.
"""
