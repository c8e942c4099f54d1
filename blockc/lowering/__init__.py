"""IR to ONNX: per target, an ordered list of guarded rules over one shared set of plain rules."""

from blockc.lowering.model import Lowered, lower
from blockc.lowering.targets import Target, choose_target

__all__ = ["Lowered", "Target", "choose_target", "lower"]
