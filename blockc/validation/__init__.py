"""The check by itself, for a bundle or for anyone's ONNX graph, with a report that CI can act on."""

from blockc.validation.report import Report
from blockc.validation.stages import assert_valid, validate

__all__ = ["Report", "assert_valid", "validate"]
