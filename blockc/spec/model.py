"""The resolved spec: every default filled in, one entry per layer. All later stages read this."""

import hashlib
import math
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
    QUICK_GELU = "quick_gelu"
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
    QUESTION_ANSWERING = "question_answering"
    LANGUAGE_MODEL = "language_model"
    MASKED_LANGUAGE_MODEL = "masked_language_model"
    SPLADE = "splade"
    YES_NO = "yes_no"

    @property
    def base(self) -> "HeadKind":
        """The head whose parameters this one uses."""
        bases = {self.SPLADE: self.MASKED_LANGUAGE_MODEL, self.YES_NO: self.LANGUAGE_MODEL}
        return HeadKind(bases.get(self, self))

    @property
    def spans_the_vocabulary(self) -> bool:
        return self.base in (HeadKind.LANGUAGE_MODEL, HeadKind.MASKED_LANGUAGE_MODEL)

    @property
    def embeds(self) -> bool:
        return self in (HeadKind.POOLING, HeadKind.SPLADE)

    @property
    def scores(self) -> bool:
        return self in (HeadKind.SEQUENCE_CLASSIFICATION, HeadKind.YES_NO)


class Pool(StrEnum):
    MEAN = "mean"
    FIRST = "first"
    LAST = "last"
    MAX = "max"
    PATCH_MEAN = "patch_mean"
    END_TOKEN = "end_token"
    HIGHEST_ID = "highest_id"

    @property
    def finds_a_token(self) -> bool:
        return self in (Pool.END_TOKEN, Pool.HIGHEST_ID)

    @property
    def reduction(self) -> Pooling:
        """What is done with the tokens from the first pooled one on."""
        if self.finds_a_token:
            return Pooling.FIRST
        return Pooling.MEAN if self is Pool.PATCH_MEAN else Pooling(self.value)


class Positioned(StrEnum):
    """Which of an image's tokens get a position vector."""

    PATCHES = "patches"
    CLASS = "class"
    ALL = "all"


class Resize(StrEnum):
    BICUBIC = "bicubic"
    BICUBIC_ANTIALIASED = "bicubic_antialiased"


class Terms(StrEnum):
    """DeBERTa's names for a query meeting the key's relative position, and the reverse."""

    BOTH = "both"
    CONTENT_TO_POSITION = "c2p"
    POSITION_TO_CONTENT = "p2c"

    @property
    def projections(self) -> list[str]:
        """What the relative positions are projected to."""
        return {"both": ["key", "query"], "c2p": ["key"], "p2c": ["query"]}[self]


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
class RelativeBias:
    buckets: int
    distance: int
    shared: bool


@dataclass(frozen=True)
class Disentangled:
    distance: int
    buckets: int | None
    terms: Terms
    norm: bool
    separate: bool

    @property
    def rows(self) -> int:
        """Of the table of relative positions."""
        return 2 * (self.buckets or self.distance)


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
    relative_bias: RelativeBias | None = None
    disentangled: Disentangled | None = None

    @property
    def has_position_bias(self) -> bool:
        """Whether something that depends on two tokens' distance is added to their score."""
        return bool(self.alibi or self.relative_bias or self.disentangled)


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
    """Whether the gate and up projections have biases."""
    down_bias: bool
    experts: Experts | None
    adapter: Adapter | None


@dataclass(frozen=True)
class Convolution:
    size: int
    activation: Nonlinearity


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
    layer_scale: bool = False
    convolution: Convolution | None = None

    @property
    def is_one_stage(self) -> bool:
        """Whether a later part of the layer reads the layer's input, so that it cannot be run in parts."""
        return self.placement.is_parallel or self.convolution is not None


@dataclass(frozen=True)
class Embeddings:
    vocab: int
    token_types: int | None
    scale: float
    norm: Norm | None
    start: tuple[int, ...]
    width: int


@dataclass(frozen=True)
class Patches:
    size: int
    image: tuple[int, int]
    channels: int
    class_token: bool
    registers: int
    positioned: Positioned
    bias: bool
    norm: Norm | None

    @property
    def grid(self) -> tuple[int, int]:
        return self.image[0] // self.size, self.image[1] // self.size

    @property
    def leading(self) -> int:
        """The learned tokens before the patches."""
        return self.class_token + self.registers

    @property
    def leading_with_positions(self) -> int:
        """These come first among the leading tokens."""
        return {"patches": 0, "class": int(self.class_token), "all": self.leading}[self.positioned]

    @property
    def tokens(self) -> int:
        return self.leading + math.prod(self.grid)


@dataclass(frozen=True)
class LearnedPositions:
    size: int
    offset: int
    resize: Resize | None = None


@dataclass(frozen=True)
class Dense:
    size: int
    activation: Nonlinearity | None
    bias: bool
    residual: bool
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
    """The steps that are present apply in the order of the fields, except that SPLADE pools last."""

    kind: HeadKind
    pool: Pool | None
    input_norm: Norm | None
    scale: float
    dense: tuple[Dense, ...]
    normalize: bool
    dimensions: int | None
    output: Projection | None
    skips_prompt: bool = False
    end_token: int | None = None
    yes_token: int | None = None
    no_token: int | None = None

    @property
    def result(self) -> str:
        return "sentence_embedding" if self.kind.embeds else "logits"

    @property
    def pools_first(self) -> bool:
        """Whether the other steps run once for each row, rather than for each token."""
        return self.pool is not None and self.kind is not HeadKind.SPLADE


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
    def embedding_width(self) -> int:
        return self.embeddings.width if self.embeddings else self.width

    @property
    def embedding_norm(self) -> Norm | None:
        inputs = self.embeddings or self.patches
        return inputs.norm if inputs else None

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
