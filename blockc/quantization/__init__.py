"""From a model's parameters to quantised ones. The reference computes with them as with any others."""

from blockc.quantization.calibration import Calibration, calibration_for
from blockc.quantization.quantizer import KINDS, Request, quantize

__all__ = ["KINDS", "Calibration", "Request", "calibration_for", "quantize"]
