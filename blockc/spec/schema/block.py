"""What a layer is made of."""

from typing import Annotated, Literal

from pydantic import Field, PlainValidator, TypeAdapter

from blockc.kinds import Nonlinearity, NormKind
from blockc.spec.model import Activation, AdapterPlacement, AttentionKind, GlobalDefault, Placement, Terms
from blockc.spec.schema.fields import (
    MAX_TOKENS,
    AnyActivation,
    AnyNonlinearity,
    AnyNormKind,
    AnyPlacement,
    Count,
    Positive,
    Section,
    Seed,
    spellings,
    switch,
)

MAX_EXPERTS = 1024
Distance = Annotated[int, Field(ge=2, le=2**16)]


def _switch_or(word: str) -> PlainValidator:
    def validate(value: object) -> object:
        return word if str(value).lower() == word else TypeAdapter(bool).validate_python(value)

    return PlainValidator(validate, json_schema_input_type=bool | Literal[word])


class NormSection(Section):
    kind: AnyNormKind = NormKind.LAYER
    """LayerNorm or RMSNorm."""
    eps: Positive = 1e-5
    """Added to the variance, inside the square root."""
    bias: bool | None = None
    """Whether a LayerNorm has a bias; it does by default. An RMSNorm has none."""


OuterNorm = Annotated[NormSection | None, switch(NormSection)]


class BlockNormSection(NormSection):
    placement: AnyPlacement = Placement.PRE
    """`pre` is x + f(norm(x)), `post` norm(x + f(x)), and `sandwich` x + norm(f(norm(x))).
    `parallel` is x + attention(norm(x)) + ffn(norm(x)); `parallel_shared` has one norm for both.
    `deepnorm` is norm(alpha * x + f(x)), with alpha derived from the depth (arXiv 2203.00555)."""


class GlobalTokensSection(Section):
    separate: bool = False
    """Whether global queries have query, key and value projections of their own, as in Longformer."""
    default: Annotated[GlobalDefault, spellings(GlobalDefault)] = GlobalDefault.NONE
    """The tokens that are global if a call marks none."""


class SparseSection(Section):
    size: Annotated[int, Field(ge=1, le=4096)] = 64
    """Tokens in a block."""
    window_blocks: Annotated[int, Field(ge=0, le=64)] = 1
    """A block sees itself, and this many neighbours on each side."""
    global_blocks: Annotated[int, Field(ge=0, le=64)] = 1
    """This many blocks at the start see every token, and every token sees them."""
    random_blocks: Annotated[int, Field(ge=0, le=64)] = 3
    """Further blocks that each one sees, drawn from its own row."""
    seed: Seed = 0
    """Decides the draws."""


class RelativeBiasSection(Section):
    buckets: Annotated[int, Field(ge=4, le=2**16)] = 32
    """Rows of the table. Unless attention is causal, half of them are for later keys."""
    distance: Distance = 128
    """From this distance on, all keys on one side share a bucket."""
    shared: bool = True
    """Whether the stack's layers have one table, or each its own."""


class DisentangledSection(Section):
    distance: Distance = 512
    """From about this distance on, all keys on one side share a row of the table."""
    buckets: Annotated[int, Field(ge=4, le=2**16)] | None = None
    """Rows for each side, the far half of them spaced logarithmically. Default: one for each distance."""
    terms: Annotated[Terms, spellings(Terms)] = Terms.BOTH
    """`c2p` has only the query times the position's key; `p2c` only the key times the position's query."""
    norm: bool = False
    """Whether the table gets a norm like `block.norm`."""
    separate: bool = False
    """Whether positions have query and key projections of their own."""


class AttentionChanges(Section):
    kind: Annotated[AttentionKind, spellings(AttentionKind)] = AttentionKind.SOFTMAX
    """`linear` weighs values by (elu(q) + 1) . (elu(k) + 1) in place of a softmax (arXiv 2006.16236)."""
    heads: Count | None = None
    """Query heads."""
    kv_heads: Count | None = None
    """Key and value heads, a divisor of `heads`. Default: `heads`."""
    head_size: Count | None = None
    """Default: width / heads."""
    scale: Positive | None = None
    """Multiplies the scores. Default: 1 / sqrt(head_size)."""
    causal: bool = False
    """Whether a token sees only itself and earlier tokens."""
    window: Count | None = None
    """Token i sees the keys j with |i - j| < window."""
    bias: Annotated[bool | Literal["qkv"], _switch_or("qkv")] = True
    """Whether the four projections have biases. `qkv` leaves out that of the output."""
    input_norm: bool = True
    """`false` leaves out the norm before attention."""
    qk_norm: bool = False
    """Whether each query and key head gets a norm like `block.norm`, before it is rotated."""
    softcap: Positive | None = None
    """The scaled scores become softcap * tanh(scores / softcap)."""
    mask: bool = False
    """Whether each call can hide keys from queries or shift their scores, through the input `attn_mask`."""
    global_tokens: Annotated[GlobalTokensSection | None, switch(GlobalTokensSection)] = None
    """Tokens marked in `global_attention_mask` see and are seen past the window (arXiv 2004.05150)."""
    sparse: Annotated[SparseSection | None, switch(SparseSection)] = None
    """BigBird's window, global and random blocks (arXiv 2007.14062): `true`, or the keys that differ."""
    relative_bias: Annotated[RelativeBiasSection | None, switch(RelativeBiasSection)] = None
    """Each head adds a learned number for the bucket of the key's distance, as in T5 (arXiv 1910.10683)."""
    disentangled: Annotated[DisentangledSection | None, switch(DisentangledSection)] = None
    """Queries and keys also meet a table of relative positions, as in DeBERTa (arXiv 2006.03654)."""


class AttentionSection(AttentionChanges):
    heads: Count
    """Query heads."""


class CrossAttentionSection(Section):
    heads: Count | None = None
    """Query heads. Default: as in the layer's own attention."""
    kv_heads: Count | None = None
    """Key and value heads, a divisor of `heads`. Default: `heads`."""
    head_size: Count | None = None
    """Default: width / heads."""
    scale: Positive | None = None
    """Multiplies the scores. Default: 1 / sqrt(head_size)."""
    bias: bool | None = None
    """Whether the four projections have biases. Default: as in the layer's own attention."""


CrossAttention = Annotated[CrossAttentionSection | None, switch(CrossAttentionSection)]


class ExpertsSection(Section):
    count: Annotated[int, Field(ge=2, le=MAX_EXPERTS)]
    """Feed-forward networks in each layer."""
    top_k: Count = 2
    """How many of them the router picks for each token."""
    renormalize: bool = True
    """Whether the picked experts' softmax weights are scaled to sum to 1."""


class AdapterSection(Section):
    size: Count
    """The bottleneck."""
    placement: Annotated[AdapterPlacement, spellings(AdapterPlacement)] = AdapterPlacement.SERIAL
    """Whether it reads the feed-forward's result or its input. Either way it adds to that result."""
    activation: AnyNonlinearity = Nonlinearity.RELU
    """Between its two projections."""
    scale: Positive = 1.0
    """Multiplies what it adds."""
    bias: bool = True
    """Whether its projections have biases."""


class FeedForwardSection(Section):
    activation: AnyActivation = Activation.GELU
    """The names that hold `glu` are gated: act(gate(x)) * up(x)."""
    ratio: Annotated[float, Field(gt=0, le=MAX_TOKENS)] | None = None
    """The hidden size is int(width * ratio). Default: 4."""
    hidden: Count | None = None
    """The hidden size, in place of `ratio`."""
    bias: Annotated[bool | Literal["down"], _switch_or("down")] = True
    """Whether the projections have biases. With `down`, only the last has one."""
    experts: ExpertsSection | None = None
    """Makes it a mixture of such networks."""
    adapter: AdapterSection | None = None
    """A bottleneck adapter (arXiv 1902.00751)."""


class ConvolutionSection(Section):
    size: Annotated[int, Field(ge=1, le=63)] = 3
    """The tokens that it covers, an odd number."""
    activation: AnyNonlinearity = Nonlinearity.TANH
    """Follows the convolution."""


Convolution = Annotated[ConvolutionSection | None, switch(ConvolutionSection)]


class BlockSection(Section):
    norm: BlockNormSection = BlockNormSection()
    attention: AttentionSection
    cross_attention: CrossAttention = None
    """Attention over a memory, before the feed-forward: `true`, or the keys that differ."""
    ffn: FeedForwardSection = FeedForwardSection()
    layer_scale: bool = False
    """Whether a learned gain for each channel multiplies each branch's result (arXiv 2103.17239)."""
    convolution: Convolution = None
    """Makes the layer norm(layer(x) + activation(convolution(x))), as DeBERTa v2's first layer is."""
