"""What is computed from the last hidden state."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockc.kinds import Pooling
from blockc.reference.parts import NONLINEARITIES, Context, make_norm, softcap
from blockc.spec import model
from blockc.spec.model import HeadKind, Pool
from blockc.spec.parameters import dense_names


class Head(nn.Module):
    def __init__(self, spec: model.Spec) -> None:
        super().__init__()
        self.spec = head = spec.head
        self.leading = spec.patches.leading if spec.patches else 0
        width = spec.width
        self.input_norm = make_norm(head.input_norm if head else None, width)
        for index, dense in enumerate(head.dense if head else ()):
            product, residual, norm = dense_names(index)
            self.add_module(product, nn.Linear(width, dense.size, dense.bias))
            is_projected = dense.residual and dense.size != width
            self.add_module(residual, nn.Linear(width, dense.size, False) if is_projected else nn.Identity())
            self.add_module(norm, make_norm(dense.norm, dense.size))
            width = dense.size
        if head and head.output:
            self.output = nn.Linear(width, head.output.size, head.output.bias)

    def forward(self, states: Tensor, context: Context) -> dict[str, Tensor]:
        outputs = {"last_hidden_state": states}
        if (spec := self.spec) is None:
            return outputs
        x = self.input_norm(self.pooled(spec, states, context) if spec.pools_first else states) * spec.scale
        for index, dense in enumerate(spec.dense):
            product, residual, norm = map(self.get_submodule, dense_names(index))
            update = NONLINEARITIES[dense.activation](product(x)) if dense.activation else product(x)
            x = norm(update + residual(x) if dense.residual else update)
        if spec.output:
            x = softcap(self.output(x), spec.output.softcap)
        if spec.kind is HeadKind.SPLADE:
            x = self.pooled(spec, x.relu().log1p(), context)
        if spec.kind is HeadKind.YES_NO:
            x = (x[:, spec.yes_token] - (0 if spec.no_token is None else x[:, spec.no_token]))[:, None]
        x = functional.normalize(x) if spec.normalize else x
        return outputs | {spec.result: x[..., : spec.dimensions]}

    def pooled(self, spec: model.Head, x: Tensor, context: Context) -> Tensor:
        assert spec.pool
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape[:2])
        ends = torch.full_like(rows, x.shape[1]) if context.lengths is None else context.lengths.clamp(min=1)
        is_real = columns < ends[:, None]
        starts = torch.zeros_like(rows) + self.skipped(spec, is_real, context)
        starts = torch.minimum(starts, ends - 1)
        is_pooled = (is_real & (columns >= starts[:, None]))[..., None]
        match spec.pool.reduction:
            case Pooling.FIRST:
                return x[rows, starts]
            case Pooling.LAST:
                return x[rows, ends - 1]
            case Pooling.MAX:
                return x.masked_fill(~is_pooled, -torch.inf).amax(1)
            case Pooling.MEAN:
                return x.masked_fill(~is_pooled, 0).sum(1) / is_pooled.sum(1)

    def skipped(self, spec: model.Head, is_real: Tensor, context: Context) -> Tensor | int:
        """The tokens of each row that lie before the first pooled one."""
        if spec.pool and spec.pool.finds_a_token:
            assert context.ids is not None
            ranks = context.ids if spec.end_token is None else context.ids.eq(spec.end_token).long()
            return ranks.masked_fill(~is_real, -1).argmax(1)
        if spec.skips_prompt and context.prompt_lengths is not None:
            return context.prompt_lengths
        return self.leading if spec.pool is Pool.PATCH_MEAN else 0
