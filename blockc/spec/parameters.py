"""The parameters that a spec implies. Layouts, the IR and the reference all use these names."""

import math

from blockc.spec.model import Attention, FeedForward, Layer, LearnedPositions, Norm, Placement, Spec

Shapes = dict[str, tuple[int, ...]]


def parameter_shapes(spec: Spec) -> Shapes:
    """Every parameter, in the order of the computation. Matrices are [out, in], as in PyTorch."""
    found = _Parameters(spec.width)
    for prefix, stack in spec.stacks.items():
        found.embeddings(f"{prefix}embeddings", stack)
        for index, layer in enumerate(stack.layers):
            found.layer(f"{prefix}layers.{index}", layer)
        found.norm(f"{prefix}final_norm", stack.final_norm)
    if spec.head and (dense := spec.head.dense):
        found.linear("head.dense", spec.width, spec.width, dense.bias)
        found.norm("head.norm", dense.norm)
    if spec.head and (output := spec.head.output):
        found.linear("head.output", output.size, spec.width, output.bias)
    return found.shapes


def lora_names(module: str, adapter: int) -> tuple[str, str]:
    """The names of a switchable adapter's two parameters. The adapter adds up @ down to the matrix."""
    return f"{module}.lora.{adapter}.down", f"{module}.lora.{adapter}.up"


class _Parameters:
    def __init__(self, width: int) -> None:
        self.width = width
        self.shapes: Shapes = {}

    def linear(self, name: str, rows: int, columns: int, bias: bool = False) -> None:
        self.shapes[f"{name}.weight"] = (rows, columns)
        if bias:
            self.shapes[f"{name}.bias"] = (rows,)

    def norm(self, name: str, settings: Norm | None, size: int | None = None) -> None:
        if settings:
            self.shapes[f"{name}.weight"] = (size or self.width,)
            if settings.bias:
                self.shapes[f"{name}.bias"] = (size or self.width,)

    def embeddings(self, scope: str, spec: Spec) -> None:
        if isinstance(spec.positions, LearnedPositions):
            self.linear(f"{scope}.position", spec.positions.size, self.width)
        if patches := spec.patches:
            self.shapes[f"{scope}.patch.weight"] = (self.width, patches.channels, patches.size, patches.size)
            self.shapes[f"{scope}.patch.bias"] = (self.width,)
            if patches.class_token:
                self.linear(f"{scope}.class_token", 1, self.width)
        if tokens := spec.embeddings:
            self.linear(f"{scope}.token", tokens.vocab, self.width)
            if tokens.token_types:
                self.linear(f"{scope}.token_type", tokens.token_types, self.width)
            self.norm(f"{scope}.norm", tokens.norm)

    def layer(self, scope: str, layer: Layer) -> None:
        output_norm = layer.norm if layer.placement is Placement.SANDWICH else None
        for name, attention in (("attention", layer.attention), ("cross_attention", layer.cross_attention)):
            if attention:
                self.attention(f"{scope}.{name}", attention, layer.norm)
                self.norm(f"{scope}.{name}.output_norm", output_norm)
        self.norm(f"{scope}.ffn.norm", None if layer.placement is Placement.PARALLEL_SHARED else layer.norm)
        self.feed_forward(f"{scope}.ffn", layer.ffn)
        self.norm(f"{scope}.ffn.output_norm", output_norm)

    def attention(self, scope: str, spec: Attention, norm: Norm) -> None:
        query_width, key_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self.norm(f"{scope}.norm", norm if spec.input_norm else None)
        for kind in ("", "global_") if spec.global_tokens and spec.global_tokens.separate else ("",):
            for name, rows in (("query", query_width), ("key", key_width), ("value", key_width)):
                self.linear(f"{scope}.{kind}{name}", rows, self.width, spec.bias)
        if spec.qk_norm:
            self.norm(f"{scope}.query_norm", norm, spec.head_size)
            self.norm(f"{scope}.key_norm", norm, spec.head_size)
        self.linear(f"{scope}.output", self.width, query_width, spec.output_bias)

    def feed_forward(self, scope: str, spec: FeedForward) -> None:
        networks = [scope]
        if spec.experts:
            self.linear(f"{scope}.router", spec.experts.count, self.width)
            networks = [f"{scope}.experts.{expert}" for expert in range(spec.experts.count)]
        for network in networks:
            if spec.activation.gated:
                self.linear(f"{network}.gate", spec.hidden, self.width, spec.bias)
            self.linear(f"{network}.up", spec.hidden, self.width, spec.bias)
            self.linear(f"{network}.down", self.width, spec.hidden, spec.bias)
        if adapter := spec.adapter:
            self.linear(f"{scope}.adapter.down", adapter.size, self.width, adapter.bias)
            self.linear(f"{scope}.adapter.up", self.width, adapter.size, adapter.bias)


def ties(spec: Spec) -> dict[str, str]:
    """Each parameter that is only another name for the decoder's token table."""
    tied = {
        "encoder.embeddings.token.weight": spec.encoder_is_tied,
        "head.output.weight": spec.head and spec.head.output and spec.head.output.tied,
    }
    return {name: "embeddings.token.weight" for name in tied if tied[name]}


def parameter_count(spec: Spec, under: str = "") -> int:
    """Tied parameters count once."""
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if name.startswith(under)}
    repeated = {name for name, original in ties(spec).items() if original in shapes}
    return sum(math.prod(shape) for name, shape in shapes.items() if name not in repeated)
