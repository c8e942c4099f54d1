"""A Transformer written straight from the formulas. It takes unpadded [batch, sequence] inputs."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockc.spec.model import Head, Layer, Nonlinearity, Norm, NormKind, Placement, Pooling, Spec

_NONLINEARITIES: dict[Nonlinearity, Callable[[Tensor], Tensor]] = {
    Nonlinearity.RELU: functional.relu,
    Nonlinearity.GELU: functional.gelu,
    Nonlinearity.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Nonlinearity.SILU: functional.silu,
    Nonlinearity.SIGMOID: torch.sigmoid,
}


def _norm(norm: Norm | None, width: int) -> nn.Module:
    if norm is None:
        return nn.Identity()
    if norm.kind is NormKind.RMS:
        return nn.RMSNorm(width, norm.eps)
    return nn.LayerNorm(width, norm.eps, bias=norm.bias)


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
        self.position = Table(spec.positions.size, spec.width) if spec.positions else None
        self.norm = _norm(tokens.norm if tokens else None, spec.width)

    def forward(self, x: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        if self.token:
            x = self.token(x) * self.scale
        if self.token_type:
            x = x + (self.token_type.weight[0] if token_type_ids is None else self.token_type(token_type_ids))
        if self.position:
            x = x + self.position.weight[: x.shape[1]]
        return self.norm(x)


class Sublayer(nn.Module):
    """A residual branch with its norm."""

    def __init__(self, layer: Layer, width: int) -> None:
        super().__init__()
        self.placement = layer.placement
        self.norm = _norm(layer.norm, width)

    def branch(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        match self.placement:
            case Placement.PRE:
                x = x + self.branch(self.norm(x))
            case Placement.POST:
                x = self.norm(x + self.branch(x))
        return x


class SelfAttention(Sublayer):
    def __init__(self, layer: Layer, width: int) -> None:
        super().__init__(layer, width)
        self.spec = spec = layer.attention
        self.query = nn.Linear(width, spec.heads * spec.head_size, spec.bias)
        self.key = nn.Linear(width, spec.kv_heads * spec.head_size, spec.bias)
        self.value = nn.Linear(width, spec.kv_heads * spec.head_size, spec.bias)
        self.output = nn.Linear(spec.heads * spec.head_size, width, spec.bias)

    def branch(self, x: Tensor) -> Tensor:
        spec = self.spec
        query, key, value = (
            project(x).unflatten(-1, (-1, spec.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        key, value = (shared.repeat_interleave(spec.heads // spec.kv_heads, dim=1) for shared in (key, value))
        visible = None
        if spec.window:
            everything = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
            visible = everything.triu(1 - spec.window).tril(0 if spec.causal else spec.window - 1)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, visible, is_causal=spec.causal and visible is None, scale=spec.scale
        )
        return self.output(mixed.transpose(1, 2).flatten(2))


class FeedForward(Sublayer):
    def __init__(self, layer: Layer, width: int) -> None:
        super().__init__(layer, width)
        spec = layer.ffn
        self.activate = _NONLINEARITIES[spec.activation.nonlinearity]
        self.gate = nn.Linear(width, spec.hidden, spec.bias) if spec.activation.gated else None
        self.up = nn.Linear(width, spec.hidden, spec.bias)
        self.down = nn.Linear(spec.hidden, width, spec.bias)

    def branch(self, x: Tensor) -> Tensor:
        hidden = self.activate(self.gate(x)) * self.up(x) if self.gate else self.activate(self.up(x))
        return self.down(hidden)


class Outputs(nn.Module):
    def __init__(self, head: Head | None) -> None:
        super().__init__()
        self.head = head

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        outputs = {"last_hidden_state": x}
        if self.head:
            pooled = {Pooling.MEAN: x.mean(1), Pooling.FIRST: x[:, 0], Pooling.LAST: x[:, -1]}[self.head.pool]
            outputs["sentence_embedding"] = functional.normalize(pooled) if self.head.normalize else pooled
        return outputs


class Transformer(nn.Module):
    """Its state dict has exactly the names and shapes of `parameter_shapes`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.embeddings = Embeddings(spec)
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {"attention": SelfAttention(layer, spec.width), "ffn": FeedForward(layer, spec.width)}
            )
            for layer in spec.layers
        )
        self.final_norm = _norm(spec.final_norm, spec.width) if spec.final_norm else None
        self.outputs = Outputs(spec.head)

    def stages(self) -> list[tuple[str, nn.Module]]:
        """The steps from input to outputs. Each takes what the one before it returned."""
        sublayers = [(name, module) for name, module in self.named_modules() if isinstance(module, Sublayer)]
        last = [("final_norm", self.final_norm)] if self.final_norm else []
        return [("embeddings", self.embeddings), *sublayers, *last, ("outputs", self.outputs)]

    def forward(self, x: Tensor, token_type_ids: Tensor | None = None) -> dict[str, Tensor]:
        """`x` is `input_ids` if the spec has embeddings, else `hidden_states`."""
        x = self.embeddings(x, token_type_ids)
        for _, stage in self.stages()[1:-1]:
            x = stage(x)
        return self.outputs(x)
