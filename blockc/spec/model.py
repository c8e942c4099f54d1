"""The resolved spec: every default filled in, one entry per layer. All later stages read this."""

from dataclasses import dataclass
from enum import StrEnum


class NormKind(StrEnum):
    LAYER = "layer"
    RMS = "rms"


class Placement(StrEnum):
    PRE = "pre"
    POST = "post"
    SANDWICH = "sandwich"
    PARALLEL = "parallel"
    PARALLEL_SHARED = "parallel_shared"

    @property
    def is_parallel(self) -> bool:
        return self in (Placement.PARALLEL, Placement.PARALLEL_SHARED)


class Nonlinearity(StrEnum):
    RELU = "relu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    SILU = "silu"
    SIGMOID = "sigmoid"
    TANH = "tanh"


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
    SINUSOIDAL = "sinusoidal"
    ROTARY = "rotary"
    ALIBI = "alibi"


class Pairs(StrEnum):
    """Which two channels share a frequency: i and i + half, or 2i and 2i + 1."""

    HALVES = "halves"
    INTERLEAVED = "interleaved"


class ScalingKind(StrEnum):
    LINEAR = "linear"
    LLAMA3 = "llama3"
    YARN = "yarn"
    DYNAMIC = "dynamic"
    LONGROPE = "longrope"


class HeadKind(StrEnum):
    POOLING = "pooling"
    SEQUENCE_CLASSIFICATION = "sequence_classification"
    TOKEN_CLASSIFICATION = "token_classification"
    LANGUAGE_MODEL = "language_model"


class Score(StrEnum):
    IDENTITY = "identity"
    SIGMOID = "sigmoid"
    TANH = "tanh"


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
class Waves:
    """At position p, channel pair i has the angle p * frequencies[i]."""

    frequencies: tuple[float, ...]
    pairs: Pairs
    magnitude: float = 1.0
    """Multiplies the sines and cosines."""

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool
    window: int | None
    bias: bool
    """On the query, the key and the value."""
    output_bias: bool
    input_norm: bool
    qk_norm: bool
    softcap: float | None
    rotary: Waves | None
    alibi: bool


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
class LearnedPositions:
    size: int
    offset: int


@dataclass(frozen=True)
class Dense:
    activation: Nonlinearity
    bias: bool
    norm: Norm | None


@dataclass(frozen=True)
class Projection:
    """What makes `logits`."""

    size: int
    bias: bool
    tied: bool
    softcap: float | None


@dataclass(frozen=True)
class Head:
    """The steps that are present apply in the order of the fields."""

    kind: HeadKind
    pool: Pooling | None
    dense: Dense | None
    normalize: bool
    output: Projection | None

    @property
    def result(self) -> str:
        return "logits" if self.output else "sentence_embedding"


@dataclass(frozen=True)
class Limits:
    batch: int
    sequence: int


@dataclass(frozen=True)
class Spec:
    name: str
    width: int
    embeddings: Embeddings | None
    positions: LearnedPositions | Waves | None
    """What is added to the embeddings. Rotary positions and ALiBi belong to each layer's attention."""
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    head: Head | None
    limits: Limits

    @property
    def generates(self) -> bool:
        return self.head is not None and self.head.kind is HeadKind.LANGUAGE_MODEL
