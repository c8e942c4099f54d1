"""What a runtime cannot do with a node of anyone's graph, and how the graph's owner avoids that."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx
import onnx_ir as ir

_QUANTISED = ("Integer", "QEmbed", "QGemm", "QLinear", "DynamicQuantize")


@dataclass(frozen=True)
class Gap:
    reason: str
    remedy: str


NodeCheck = Callable[[ir.Node], Gap | None]


def is_not_standard(node: ir.Node) -> Gap | None:
    if not node.domain and onnx.defs.has(node.op_type):
        return None
    remedy = (
        "use the graph from before ONNX Runtime's optimiser ran (in Optimum, leave out --optimize); "
        "write an operator of your own in standard ones"
    )
    return Gap(f"`{node.op_type}` is not a standard operator", remedy_for_lacking(node, remedy))


def remedy_for_lacking(node: ir.Node, usual: str | None = None) -> str:
    """A quantiser's operator has a remedy of its own. Any other gets `usual`, or else must be rewritten."""
    if any(sign in node.op_type for sign in _QUANTISED):
        return (
            "use the graph from before it was quantised, or quantise with ONNX Runtime's "
            "quantize_static(quant_format=QuantFormat.QDQ), which adds only QuantizeLinear and "
            "DequantizeLinear"
        )
    return usual or (
        f"rewrite the model's code that exports as `{node.op_type}`, "
        "or compute that step outside the graph and pass its result as an input"
    )
