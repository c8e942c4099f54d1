"""What the sublayers of the reference have in common."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockc.kinds import QUICK_GELU_SLOPE, Nonlinearity, NormKind
from blockc.spec import model
from blockc.spec.model import Norm

NONLINEARITIES: dict[Nonlinearity, Callable[[Tensor], Tensor]] = {
    Nonlinearity.RELU: functional.relu,
    Nonlinearity.GELU: functional.gelu,
    Nonlinearity.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Nonlinearity.QUICK_GELU: lambda x: x * torch.sigmoid(QUICK_GELU_SLOPE * x),
    Nonlinearity.SILU: functional.silu,
    Nonlinearity.SIGMOID: torch.sigmoid,
    Nonlinearity.TANH: torch.tanh,
}


def make_norm(norm: Norm | None, width: int) -> nn.Module:
    if norm is None:
        return nn.Identity()
    if norm.kind is NormKind.RMS:
        return nn.RMSNorm(width, norm.eps)
    return nn.LayerNorm(width, norm.eps, bias=norm.bias)


class Table(nn.Module):
    """`nn.Embedding` without its normal initialisation, which costs seconds of imports on the meta device."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width).uniform_(-(3**0.5), 3**0.5))

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weight)


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def softcap(x: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


@dataclass
class Context:
    """The inputs beside the hidden states. Padding is on the right; without `lengths`, no row is padded."""

    lengths: Tensor | None = None
    token_type_ids: Tensor | None = None
    position_ids: Tensor | None = None
    """For a batch of one row. Default: 0, 1, 2 and so on."""
    attn_mask: Tensor | None = None
    global_attention_mask: Tensor | None = None
    memory: Tensor | None = None
    memory_lengths: Tensor | None = None
    ids: Tensor | None = None
    """The main input, for a head that pools at a token of some id."""
    prompt_lengths: Tensor | None = None
    router_logits: dict[nn.Module, Tensor] = field(default_factory=dict)
    expert_ids: dict[nn.Module, Tensor] = field(default_factory=dict)
    """Each MoE layer records its chosen experts here, or uses the entry that is already present."""


def real_tokens(x: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device) < lengths[:, None]


class Sublayer(nn.Module):
    """A residual branch with its norms."""

    def __init__(self, spec: model.Spec, index: int, has_norm: bool) -> None:
        super().__init__()
        self.layer = layer = spec.layers[index]
        self.norm = make_norm(layer.norm if has_norm else None, spec.width)
        is_sandwich = layer.placement is model.Placement.SANDWICH
        self.output_norm = make_norm(layer.norm if is_sandwich else None, spec.width)
        self.layer_scale = LayerScale(spec.width) if layer.layer_scale else nn.Identity()
        self.dropout = nn.Dropout(spec.training.dropout)
        self.skip_rate = spec.training.stochastic_depth * (index + 1) / len(spec.layers)

    def branch(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def update(self, x: Tensor, context: Context) -> Tensor:
        update = self.dropout(self.layer_scale(self.output_norm(self.branch(x, context))))
        if self.training and self.skip_rate:
            return update * functional.dropout(update.new_ones(len(x), 1, 1), self.skip_rate)
        return update

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.layer.placement.norms_the_sum:
            return self.norm(self.layer.skip_scale * x + self.update(x, context))
        return x + self.update(self.norm(x), context)
