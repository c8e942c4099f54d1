"""A Transformer written straight from the formulas."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockc.kinds import Pooling
from blockc.reference.attention import Attention
from blockc.reference.feed_forward import FeedForward
from blockc.reference.parts import NONLINEARITIES, Context, Sublayer, make_norm, real_tokens, softcap
from blockc.reference.positions import sinusoids
from blockc.spec.model import LearnedPositions, Placement, RopeFrequencies, Spec
from blockc.spec.parameters import ties


class Table(nn.Module):
    """`nn.Embedding` without its normal initialisation, which costs seconds of imports on the meta device."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width).uniform_(-(3**0.5), 3**0.5))

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weight)


class Embeddings(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        tokens, patches = spec.embeddings, spec.patches
        self.scale = tokens.scale if tokens else 1.0
        self.token = Table(tokens.vocab, spec.width) if tokens else None
        self.token_type = Table(tokens.token_types, spec.width) if tokens and tokens.token_types else None
        self.patch = nn.Conv2d(patches.channels, spec.width, patches.size, patches.size) if patches else None
        self.class_token = Table(1, spec.width) if patches and patches.class_token else None
        self.encoding = encoding = spec.positions
        self.position = Table(encoding.size, spec.width) if isinstance(encoding, LearnedPositions) else None
        self.norm = make_norm(tokens.norm if tokens else None, spec.width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.token:
            x = self.token(x) * self.scale
        if self.patch:
            x = self.patch(x).flatten(2).mT
        if self.class_token:
            x = torch.cat([self.class_token.weight.expand(len(x), 1, -1), x], dim=1)
        if self.token_type:
            types = context.token_type_ids
            x = x + (self.token_type.weight[0] if types is None else self.token_type(types))
        if self.position and isinstance(self.encoding, LearnedPositions):
            rows = slice(x.shape[1]) if context.position_ids is None else context.position_ids
            x = x + self.position.weight[self.encoding.offset :][rows]
        elif isinstance(self.encoding, RopeFrequencies):
            x = x + sinusoids(self.encoding, x, context.position_ids)
        return self.norm(x)


class Block(nn.Module):
    def __init__(self, spec: Spec, index: int) -> None:
        super().__init__()
        self.layer = layer = spec.layers[index]
        self.attention = Attention(spec, index, layer.attention, is_cross=False)
        cross = layer.cross_attention
        self.cross_attention = Attention(spec, index, cross, is_cross=True) if cross else None
        self.ffn = FeedForward(spec, index)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        attended = self.attention(x, context)
        placement = self.layer.placement
        if placement.is_parallel:
            ffn_norm = self.attention.norm if placement is Placement.PARALLEL_SHARED else self.ffn.norm
            return attended + self.ffn.update(ffn_norm(x), context)
        if self.cross_attention:
            attended = self.cross_attention(attended, context)
        return self.ffn(attended, context)


class Head(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec.head
        dense, output = (spec.head.dense, spec.head.output) if spec.head else (None, None)
        self.dense = nn.Linear(spec.width, spec.width, dense.bias) if dense else nn.Identity()
        self.activate = NONLINEARITIES[dense.activation] if dense else nn.Identity()
        self.norm = make_norm(dense.norm if dense else None, spec.width)
        self.output = nn.Linear(spec.width, output.size, output.bias) if output else nn.Identity()

    def forward(self, x: Tensor, context: Context) -> dict[str, Tensor]:
        outputs = {"last_hidden_state": x}
        if (spec := self.spec) is None:
            return outputs
        x = self.norm(self.activate(self.dense(_pooled(spec.pool, x, context.lengths) if spec.pool else x)))
        if spec.output:
            x = softcap(self.output(x), spec.output.softcap)
        return outputs | {spec.result: functional.normalize(x) if spec.normalize else x}


def _pooled(kind: Pooling, x: Tensor, lengths: Tensor | None) -> Tensor:
    if kind is Pooling.FIRST:
        return x[:, 0]
    if lengths is None:
        return x.mean(1) if kind is Pooling.MEAN else x[:, -1]
    if kind is Pooling.LAST:
        return x[torch.arange(len(x)), lengths - 1]
    return (x * real_tokens(x, lengths)[..., None]).sum(1) / lengths.clamp(min=1)[:, None]


class Stack(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.embeddings = Embeddings(spec)
        self.layers = nn.ModuleList(Block(spec, index) for index in range(len(spec.layers)))
        self.final_norm = make_norm(spec.final_norm, spec.width) if spec.final_norm else None

    def states(self, x: Tensor, context: Context) -> Tensor:
        x = self.embeddings(x, context)
        for block in self.layers:
            x = block(x, context)
        return self.final_norm(x) if self.final_norm else x


class Transformer(Stack):
    """The state dict has exactly the names and shapes of `parameter_shapes`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.spec = spec
        self.head = Head(spec)
        self.encoder = Stack(spec.encoder) if spec.encoder else None
        for name, original in ties(self.spec).items():
            self.get_submodule(name.removesuffix(".weight")).weight = self.get_parameter(original)

    def stages(self) -> list[tuple[str, nn.Module]]:
        """The steps from the inputs to the outputs, the encoder's first."""
        steps = [(name, module) for name, module in self.named_modules() if _is_stage(name, module)]
        return sorted(steps, key=lambda step: not step[0].startswith("encoder."))


def _is_stage(name: str, module: nn.Module) -> bool:
    """A parallel block is a single stage. In any other block, each sublayer is a stage."""
    if isinstance(module, Block | Sublayer):
        return isinstance(module, Block) == module.layer.placement.is_parallel
    return isinstance(module, Embeddings | Head) or name.endswith("final_norm")
