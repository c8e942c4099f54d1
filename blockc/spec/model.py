"""The resolved spec: every default filled in, one entry per layer. All later stages read this."""

import hashlib
from dataclasses import dataclass
from enum import StrEnum

from blockc.kinds import Nonlinearity as Nonlinearity
from blockc.kinds import NormKind as NormKind
from blockc.kinds import Pairs as Pairs
from blockc.kinds import Pooling as Pooling


class Placement(StrEnum):
    PRE = "pre"
    POST = "post"
    DEEPNORM = "deepnorm"
    SANDWICH = "sandwich"
    PARALLEL = "parallel"
    PARALLEL_SHARED = "parallel_shared"

    @property
    def is_parallel(self) -> bool:
        return self in (Placement.PARALLEL, Placement.PARALLEL_SHARED)

    @property
    def norms_the_sum(self) -> bool:
        return self in (Placement.POST, Placement.DEEPNORM)


class AttentionKind(StrEnum):
    SOFTMAX = "softmax"
    LINEAR = "linear"


class GlobalDefault(StrEnum):
    NONE = "none"
    FIRST = "first"


class AdapterPlacement(StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"


class LoraMode(StrEnum):
    MERGED = "merged"
    SWITCHABLE = "switchable"


class Initialisation(StrEnum):
    XAVIER = "xavier"
    KAIMING = "kaiming"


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


@dataclass(frozen=True)
class Norm:
    kind: NormKind
    eps: float
    bias: bool


@dataclass(frozen=True)
class RopeFrequencies:
    """At position p, channel pair i has the angle p * frequencies[i]."""

    frequencies: tuple[float, ...]
    pairs: Pairs
    magnitude: float = 1.0
    """Multiplies the sines and cosines."""

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class GlobalTokens:
    separate: bool
    default: GlobalDefault


@dataclass(frozen=True)
class Sparse:
    size: int
    window_blocks: int
    global_blocks: int
    random_blocks: int
    seed: int

    @property
    def seen(self) -> int:
        """The most blocks that a non-global block attends to."""
        return 2 * self.window_blocks + 1 + self.global_blocks + self.random_blocks

    @property
    def telling_length(self) -> int:
        """A length at which some blocks do not see each other. On shorter rows, dense attention may pass."""
        return (self.seen + 2) * self.size + 1

    def draws(self, block: int) -> list[int]:
        """The random blocks that `block` attends to, once taken modulo the number of blocks in the row."""
        texts = (f"{self.seed},{block},{draw}".encode() for draw in range(self.random_blocks))
        return [int.from_bytes(hashlib.sha256(text).digest()[:3]) for text in texts]


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    bias: bool
    """Whether the query, key and value projections have biases."""
    output_bias: bool
    kind: AttentionKind = AttentionKind.SOFTMAX
    causal: bool = False
    window: int | None = None
    input_norm: bool = True
    qk_norm: bool = False
    softcap: float | None = None
    rotary: RopeFrequencies | None = None
    alibi: bool = False
    mask: bool = False
    global_tokens: GlobalTokens | None = None
    sparse: Sparse | None = None


LEAST_LINEAR_WEIGHT = 1e-20
"""Linear attention divides by at least this, so that weights which underflow give zeros and not NaN."""


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    renormalize: bool


@dataclass(frozen=True)
class Adapter:
    size: int
    placement: AdapterPlacement
    activation: Nonlinearity
    scale: float
    bias: bool


@dataclass(frozen=True)
class FeedForward:
    activation: Activation
    hidden: int
    bias: bool
    experts: Experts | None
    adapter: Adapter | None


@dataclass(frozen=True)
class Layer:
    placement: Placement
    norm: Norm
    attention: Attention
    cross_attention: Attention | None
    ffn: FeedForward
    skip_scale: float
    """Multiplies the residual stream where a branch joins it: DeepNorm's alpha, or else 1."""
    initial_gain: float
    """Multiplies the initial value, output and feed-forward matrices: DeepNorm's beta, or 1."""


@dataclass(frozen=True)
class Embeddings:
    vocab: int
    token_types: int | None
    scale: float
    norm: Norm | None
    start: tuple[int, ...]


@dataclass(frozen=True)
class Patches:
    size: int
    image: tuple[int, int]
    channels: int
    class_token: bool

    @property
    def tokens(self) -> int:
        return (self.image[0] // self.size) * (self.image[1] // self.size) + self.class_token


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
    """The linear layer that computes `logits`."""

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
    memory: int | None = None
    global_tokens: int | None = None


@dataclass(frozen=True)
class Training:
    dropout: float
    ffn_dropout: float
    attention_dropout: float
    stochastic_depth: float
    init: Initialisation
    output_gain: float


@dataclass(frozen=True)
class Spec:
    name: str
    width: int
    embeddings: Embeddings | None
    positions: LearnedPositions | RopeFrequencies | None
    """What is added to the embeddings. Rotary positions and ALiBi belong to each layer's attention."""
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    limits: Limits
    training: Training
    head: Head | None = None
    patches: Patches | None = None
    encoder: "Spec | None" = None
    encoder_is_tied: bool = False
    adapters: tuple[str, ...] = ()
    """The LoRA adapters that a call can pick, numbered from 1."""

    @property
    def stacks(self) -> "dict[str, Spec]":
        """The stacks in the order of the computation, keyed by the prefix of their parameters' names."""
        return ({"encoder.": self.encoder} if self.encoder else {}) | {"": self}

    @property
    def depth(self) -> int:
        return max(len(stack.layers) for stack in self.stacks.values())

    @property
    def main_input(self) -> str:
        name = "pixel_values" if self.patches else "input_ids" if self.embeddings else "hidden_states"
        return f"decoder_{name}" if self.encoder else name

    @property
    def main_mask(self) -> str:
        return "decoder_attention_mask" if self.encoder else "attention_mask"

    @property
    def memory_input_and_mask(self) -> tuple[str, str] | None:
        if self.encoder:
            return self.encoder.main_input, self.encoder.main_mask
        return ("encoder_hidden_states", "encoder_attention_mask") if self.limits.memory else None

    @property
    def first_token_is_global(self) -> bool:
        settings = (layer.attention.global_tokens for layer in self.layers)
        return any(each and each.default is GlobalDefault.FIRST for each in settings)

    @property
    def generates(self) -> bool:
        return self.head is not None and self.head.kind is HeadKind.LANGUAGE_MODEL
