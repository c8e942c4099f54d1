"""IR to ONNX: per target, an ordered list of guarded rules over one shared set of plain rules."""

from blockc.lowering.model import Lowered, lower, save
from blockc.lowering.targets import TARGETS, Target, default_dtype, require_supported

__all__ = ["TARGETS", "Lowered", "Target", "default_dtype", "lower", "require_supported", "save"]
