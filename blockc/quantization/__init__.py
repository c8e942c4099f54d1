"""Quantised weights: their formats, calibration, rounding and checks."""
