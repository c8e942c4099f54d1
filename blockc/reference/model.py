"""A Transformer written straight from the formulas."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

from torch import Tensor, nn

from blockc.reference.attention import Attention
from blockc.reference.embeddings import Embeddings
from blockc.reference.feed_forward import FeedForward
from blockc.reference.head import Head
from blockc.reference.parts import NONLINEARITIES, Context, Sublayer, make_norm, real_tokens
from blockc.spec.model import Placement, Spec
from blockc.spec.parameters import ties


class Block(nn.Module):
    def __init__(self, spec: Spec, index: int) -> None:
        super().__init__()
        self.layer = layer = spec.layers[index]
        self.attention = Attention(spec, index, layer.attention, is_cross=False)
        cross = layer.cross_attention
        self.cross_attention = Attention(spec, index, cross, is_cross=True) if cross else None
        self.ffn = FeedForward(spec, index)
        if layer.convolution:
            self.convolution = nn.Conv1d(spec.width, spec.width, layer.convolution.size, padding="same")
            self.convolution_norm = make_norm(layer.norm, spec.width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        result = self.branches(x, context)
        if not (convolution := self.layer.convolution) or not x.shape[1]:  # a memory may be empty
            return result
        if context.lengths is not None:
            x = x.masked_fill(~real_tokens(x, context.lengths)[..., None], 0)
        return self.convolution_norm(
            result + NONLINEARITIES[convolution.activation](self.convolution(x.mT).mT)
        )

    def branches(self, x: Tensor, context: Context) -> Tensor:
        attended = self.attention(x, context)
        placement = self.layer.placement
        if placement.is_parallel:
            ffn_norm = self.attention.norm if placement is Placement.PARALLEL_SHARED else self.ffn.norm
            return attended + self.ffn.update(ffn_norm(x), context)
        if self.cross_attention:
            attended = self.cross_attention(attended, context)
        return self.ffn(attended, context)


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
            module, _, role = name.rpartition(".")
            setattr(self.get_submodule(module), role, self.get_parameter(original))

    def stages(self) -> list[tuple[str, nn.Module]]:
        """The steps from the inputs to the outputs, the encoder's first."""
        steps = [(name, module) for name, module in self.named_modules() if _is_stage(name, module)]
        return sorted(steps, key=lambda step: not step[0].startswith("encoder."))


def _is_stage(name: str, module: nn.Module) -> bool:
    """Each sublayer is a stage, unless its block is a single one."""
    if isinstance(module, Block | Sublayer):
        return isinstance(module, Block) == module.layer.is_one_stage
    return isinstance(module, Embeddings | Head) or name.endswith("final_norm")
