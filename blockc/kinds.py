"""The choices that a spec and the IR both name. A service reads the IR, and imports no spec reader."""

from enum import StrEnum

QUICK_GELU_SLOPE = 1.702
"""Quick GELU is x * sigmoid(slope * x)."""


class NormKind(StrEnum):
    LAYER = "layer"
    RMS = "rms"


class Nonlinearity(StrEnum):
    RELU = "relu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    QUICK_GELU = "quick_gelu"
    SILU = "silu"
    SIGMOID = "sigmoid"
    TANH = "tanh"


class Pairs(StrEnum):
    """Which two channels share a frequency: i and i + half, or 2i and 2i + 1."""

    HALVES = "halves"
    INTERLEAVED = "interleaved"


class Pooling(StrEnum):
    MEAN = "mean"
    FIRST = "first"
    LAST = "last"
    MAX = "max"
