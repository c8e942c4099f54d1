"""The resolved spec: every default filled in, one entry per layer. All later stages read this."""

from dataclasses import dataclass
from enum import StrEnum


class NormKind(StrEnum):
    LAYER = "layer"
    RMS = "rms"


class Placement(StrEnum):
    PRE = "pre"
    POST = "post"


class Nonlinearity(StrEnum):
    RELU = "relu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    SILU = "silu"
    SIGMOID = "sigmoid"


class Activation(StrEnum):
    RELU = "relu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    SILU = "silu"
    SWIGLU = "swiglu"
    GEGLU = "geglu"
    GEGLU_TANH = "geglu_tanh"
    REGLU = "reglu"
    GLU = "glu"

    @property
    def gated(self) -> bool:
        return self in _GATES

    @property
    def nonlinearity(self) -> Nonlinearity:
        return _GATES[self] if self.gated else Nonlinearity(self.value)


_GATES = {
    Activation.SWIGLU: Nonlinearity.SILU,
    Activation.GEGLU: Nonlinearity.GELU,
    Activation.GEGLU_TANH: Nonlinearity.GELU_TANH,
    Activation.REGLU: Nonlinearity.RELU,
    Activation.GLU: Nonlinearity.SIGMOID,
}


class PositionKind(StrEnum):
    LEARNED = "learned"


class HeadKind(StrEnum):
    POOLING = "pooling"


class Pooling(StrEnum):
    MEAN = "mean"
    FIRST = "first"
    LAST = "last"


@dataclass(frozen=True)
class Norm:
    kind: NormKind
    eps: float
    bias: bool


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool
    window: int | None
    bias: bool


@dataclass(frozen=True)
class FeedForward:
    activation: Activation
    hidden: int
    bias: bool


@dataclass(frozen=True)
class Layer:
    placement: Placement
    norm: Norm
    attention: Attention
    ffn: FeedForward


@dataclass(frozen=True)
class Embeddings:
    vocab: int
    token_types: int | None
    scale: float
    norm: Norm | None


@dataclass(frozen=True)
class Positions:
    kind: PositionKind
    size: int


@dataclass(frozen=True)
class Head:
    kind: HeadKind
    pool: Pooling
    normalize: bool


@dataclass(frozen=True)
class Limits:
    batch: int
    sequence: int


@dataclass(frozen=True)
class Spec:
    name: str
    width: int
    embeddings: Embeddings | None
    positions: Positions | None
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    head: Head | None
    limits: Limits
