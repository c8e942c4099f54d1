"""What readers of blockc's graphs may rely on. The slim install imports this, so it needs no library."""

import re

MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's contrib operators."""
FUNCTIONS = "blockc"
"""The domain of a graph's local functions."""
LAYER = "Layer"
TRT_ATTENTION = "TRT_Attention"
"""TensorRT's own operator. It is written as a function, so that other runtimes can run its body."""
INDEX_NODES = "blockc.index_nodes"
"""The metadata key that lists, a line each, the nodes that compute only integers and masks."""
TOKEN_SLOTS, MEMORY_SLOTS = "token_slots", "memory_slots"
"""Values of a masked graph, [batch, sequence]: the row of an activation that holds each token, from 1."""
MIN_EXTERNAL_BYTES = 1024
"""Smaller tensors stay in the graph's own file, where shape inference can read them."""


def function_kind(name: str) -> str:
    """Functions of one kind with different bodies are `Layer`, `Layer_2` and so on."""
    return re.sub(r"_\d+$", "", name)
