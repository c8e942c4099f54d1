"""A Transformer written straight from the formulas. It takes unpadded [batch, sequence] inputs."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockc.reference.positions import alibi, rotate, sinusoids
from blockc.spec.model import (
    Attention,
    Layer,
    LearnedPositions,
    Nonlinearity,
    Norm,
    NormKind,
    Placement,
    Pooling,
    Spec,
    Waves,
)

_NONLINEARITIES: dict[Nonlinearity, Callable[[Tensor], Tensor]] = {
    Nonlinearity.RELU: functional.relu,
    Nonlinearity.GELU: functional.gelu,
    Nonlinearity.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Nonlinearity.SILU: functional.silu,
    Nonlinearity.SIGMOID: torch.sigmoid,
    Nonlinearity.TANH: torch.tanh,
}


def _norm(norm: Norm | None, width: int) -> nn.Module:
    if norm is None:
        return nn.Identity()
    if norm.kind is NormKind.RMS:
        return nn.RMSNorm(width, norm.eps)
    return nn.LayerNorm(width, norm.eps, bias=norm.bias)


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


class Table(nn.Module):
    """`nn.Embedding`, less a normal draw that costs seconds of imports on the meta device."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width).uniform_(-(3**0.5), 3**0.5))

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weight)


class Embeddings(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        tokens = spec.embeddings
        self.scale = tokens.scale if tokens else 1.0
        self.token = Table(tokens.vocab, spec.width) if tokens else None
        self.token_type = Table(tokens.token_types, spec.width) if tokens and tokens.token_types else None
        self.encoding = encoding = spec.positions
        self.position = Table(encoding.size, spec.width) if isinstance(encoding, LearnedPositions) else None
        self.norm = _norm(tokens.norm if tokens else None, spec.width)

    def forward(self, x: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        if self.token:
            x = self.token(x) * self.scale
        if self.token_type:
            x = x + (self.token_type.weight[0] if token_type_ids is None else self.token_type(token_type_ids))
        if self.position and isinstance(self.encoding, LearnedPositions):
            x = x + self.position.weight[self.encoding.offset :][: x.shape[1]]
        elif isinstance(self.encoding, Waves):
            x = x + sinusoids(self.encoding, x)
        return self.norm(x)


class Sublayer(nn.Module):
    """A residual branch with its norms."""

    def __init__(self, layer: Layer, width: int, has_norm: bool) -> None:
        super().__init__()
        self.placement = layer.placement
        self.norm = _norm(layer.norm if has_norm else None, width)
        self.output_norm = _norm(layer.norm if layer.placement is Placement.SANDWICH else None, width)

    def branch(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if self.placement is Placement.POST:
            return self.norm(x + self.branch(x))
        return x + self.output_norm(self.branch(self.norm(x)))


class SelfAttention(Sublayer):
    def __init__(self, layer: Layer, width: int) -> None:
        super().__init__(layer, width, layer.attention.input_norm)
        self.spec = spec = layer.attention
        self.query = nn.Linear(width, spec.heads * spec.head_size, spec.bias)
        self.key = nn.Linear(width, spec.kv_heads * spec.head_size, spec.bias)
        self.value = nn.Linear(width, spec.kv_heads * spec.head_size, spec.bias)
        self.query_norm = _norm(layer.norm if spec.qk_norm else None, spec.head_size)
        self.key_norm = _norm(layer.norm if spec.qk_norm else None, spec.head_size)
        self.output = nn.Linear(spec.heads * spec.head_size, width, spec.output_bias)

    def branch(self, x: Tensor) -> Tensor:
        spec = self.spec
        query, key, value = (
            project(x).unflatten(-1, (-1, spec.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        query, key = self.query_norm(query), self.key_norm(key)
        if spec.rotary:
            query, key = rotate(spec.rotary, query), rotate(spec.rotary, key)
        key, value = (shared.repeat_interleave(spec.heads // spec.kv_heads, dim=1) for shared in (key, value))
        return self.output(_attend(spec, query, key, value).transpose(1, 2).flatten(2))


def _attend(spec: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """On [batch, heads, sequence, head size]."""
    if not (spec.window or spec.softcap or spec.alibi):
        return functional.scaled_dot_product_attention(
            query, key, value, is_causal=spec.causal, scale=spec.scale
        )
    length = query.shape[2]
    reach = (spec.window or length) - 1
    visible = query.new_ones(length, length, dtype=torch.bool).triu(-reach).tril(0 if spec.causal else reach)
    if not (spec.softcap or spec.alibi):
        return functional.scaled_dot_product_attention(query, key, value, visible, scale=spec.scale)
    scores = _capped(query @ key.mT * spec.scale, spec.softcap)
    if spec.alibi:
        scores = scores + alibi(query)
    return scores.masked_fill(~visible, -torch.inf).softmax(dim=-1) @ value


class FeedForward(Sublayer):
    def __init__(self, layer: Layer, width: int) -> None:
        super().__init__(layer, width, layer.placement is not Placement.PARALLEL_SHARED)
        spec = layer.ffn
        self.activate = _NONLINEARITIES[spec.activation.nonlinearity]
        self.gate = nn.Linear(width, spec.hidden, spec.bias) if spec.activation.gated else None
        self.up = nn.Linear(width, spec.hidden, spec.bias)
        self.down = nn.Linear(spec.hidden, width, spec.bias)

    def branch(self, x: Tensor) -> Tensor:
        hidden = self.activate(self.gate(x)) * self.up(x) if self.gate else self.activate(self.up(x))
        return self.down(hidden)


class Block(nn.Module):
    def __init__(self, layer: Layer, width: int) -> None:
        super().__init__()
        self.placement = layer.placement
        self.attention, self.ffn = SelfAttention(layer, width), FeedForward(layer, width)

    def forward(self, x: Tensor) -> Tensor:
        if not self.placement.is_parallel:
            return self.ffn(self.attention(x))
        ffn_norm = self.attention.norm if self.placement is Placement.PARALLEL_SHARED else self.ffn.norm
        return self.attention(x) + self.ffn.branch(ffn_norm(x))


class Head(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, width = spec.head, spec.width
        dense, output = (spec.head.dense, spec.head.output) if spec.head else (None, None)
        self.dense = nn.Linear(width, width, dense.bias) if dense else nn.Identity()
        self.activate = _NONLINEARITIES[dense.activation] if dense else nn.Identity()
        self.norm = _norm(dense.norm if dense else None, width)
        self.output = nn.Linear(width, output.size, output.bias) if output else nn.Identity()

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        outputs, spec = {"last_hidden_state": x}, self.spec
        if spec is None:
            return outputs
        if spec.pool:
            x = {Pooling.MEAN: x.mean(1), Pooling.FIRST: x[:, 0], Pooling.LAST: x[:, -1]}[spec.pool]
        x = self.norm(self.activate(self.dense(x)))
        if spec.output:
            x = _capped(self.output(x), spec.output.softcap)
        return outputs | {spec.result: functional.normalize(x) if spec.normalize else x}


class Transformer(nn.Module):
    """Its state dict has exactly the names and shapes of `parameter_shapes`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.embeddings = Embeddings(spec)
        self.layers = nn.ModuleList(Block(layer, spec.width) for layer in spec.layers)
        self.final_norm = _norm(spec.final_norm, spec.width) if spec.final_norm else None
        self.head = Head(spec)
        if spec.head and spec.head.output and spec.head.output.tied and self.embeddings.token:
            self.head.output.weight = self.embeddings.token.weight

    def stages(self) -> list[tuple[str, nn.Module]]:
        """The steps from input to outputs. Each takes what the one before it returned."""
        inner: list[tuple[str, nn.Module]] = [
            (name, module)
            for name, module in self.named_modules()
            if isinstance(module, Block | Sublayer)
            and isinstance(module, Block) == module.placement.is_parallel
        ]
        last = [("final_norm", self.final_norm)] if self.final_norm else []
        return [("embeddings", self.embeddings), *inner, *last, ("head", self.head)]

    def forward(self, x: Tensor, token_type_ids: Tensor | None = None) -> dict[str, Tensor]:
        """`x` is `input_ids` if the spec has embeddings, else `hidden_states`."""
        x = self.embeddings(x, token_type_ids)
        for _, stage in self.stages()[1:-1]:
            x = stage(x)
        return self.head(x)
