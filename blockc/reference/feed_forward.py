"""The feed-forward sublayer: an MLP or a mixture of experts, and an adapter."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

import torch
from torch import Tensor, nn

from blockc.reference.parts import NONLINEARITIES, Context, Sublayer
from blockc.spec import model


class MLP(nn.Module):
    def add_projections(self, spec: model.Spec, ffn: model.FeedForward) -> "MLP":
        self.activate = NONLINEARITIES[ffn.activation.nonlinearity]
        self.gate = nn.Linear(spec.width, ffn.hidden, ffn.bias) if ffn.activation.gated else None
        self.up = nn.Linear(spec.width, ffn.hidden, ffn.bias)
        self.hidden_dropout = nn.Dropout(spec.training.ffn_dropout)
        self.down = nn.Linear(ffn.hidden, spec.width, ffn.down_bias)
        return self

    def transform(self, x: Tensor) -> Tensor:
        hidden = self.activate(self.gate(x)) * self.up(x) if self.gate else self.activate(self.up(x))
        return self.down(self.hidden_dropout(hidden))


class Adapter(nn.Module):
    def __init__(self, spec: model.Adapter, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.down = nn.Linear(width, spec.size, spec.bias)
        self.up = nn.Linear(spec.size, width, spec.bias)

    def forward(self, x: Tensor, result: Tensor) -> Tensor:
        read = result if self.spec.placement is model.AdapterPlacement.SERIAL else x
        return result + self.spec.scale * self.up(NONLINEARITIES[self.spec.activation](self.down(read)))


class FeedForward(Sublayer, MLP):
    def __init__(self, spec: model.Spec, index: int) -> None:
        super().__init__(spec, index, spec.layers[index].placement is not model.Placement.PARALLEL_SHARED)
        ffn = self.layer.ffn
        if ffn.experts:
            self.router = nn.Linear(spec.width, ffn.experts.count, bias=False)
            self.experts = nn.ModuleList(MLP().add_projections(spec, ffn) for _ in range(ffn.experts.count))
        else:
            self.add_projections(spec, ffn)
        self.adapter = Adapter(ffn.adapter, spec.width) if ffn.adapter else None

    def branch(self, x: Tensor, context: Context) -> Tensor:
        experts = self.layer.ffn.experts
        result = self.mixture(experts, x, context) if experts else self.transform(x)
        return self.adapter(x, result) if self.adapter else result

    def mixture(self, spec: model.Experts, x: Tensor, context: Context) -> Tensor:
        logits = context.router_logits[self] = self.router(x)
        chosen = context.expert_ids.setdefault(self, logits.topk(spec.top_k).indices)
        if spec.renormalize:
            weights = logits.gather(-1, chosen).softmax(-1)
        else:
            weights = logits.softmax(-1).gather(-1, chosen)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            assert isinstance(expert, MLP)
            rows, tokens, ranks = torch.where(chosen == number)
            share = expert.transform(x[rows, tokens]) * weights[rows, tokens, ranks, None]
            result = result.index_put((rows, tokens), share.to(x.dtype), accumulate=True)
        return result
