"""The parameters that a spec implies. Layouts, the IR and the reference all use these names."""

import math
import re

from blockc.spec.model import Attention, FeedForward, Head, Layer, LearnedPositions, Norm, Placement, Spec

Shapes = dict[str, tuple[int, ...]]


def parameter_shapes(spec: Spec) -> Shapes:
    """Every parameter, in the order of the computation. Matrices are [out, in], as in PyTorch."""
    found = _Parameters(spec.width)
    for prefix, stack in spec.stacks.items():
        found.embeddings(f"{prefix}embeddings", stack)
        for index, layer in enumerate(stack.layers):
            found.layer(f"{prefix}layers.{index}", layer)
        found.norm(f"{prefix}final_norm", stack.final_norm)
    if spec.head:
        found.head(spec.head)
    return found.shapes


def dense_names(index: int) -> tuple[str, str, str]:
    """The names, within the head, of a dense layer's product, its residual's product and its norm."""
    number = f"_{index + 1}" if index else ""
    return f"dense{number}", f"residual{number}", f"norm{number}"


def is_table(name: str) -> bool:
    """Whether the parameter or module is one whose rows are looked up, or that belongs to the embeddings."""
    return bool(re.search(r"(^|\.)(embeddings|relative_bias|relative_positions)(\.|$)", name))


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
        width = spec.embedding_width
        if isinstance(spec.positions, LearnedPositions):
            self.linear(f"{scope}.position", spec.positions.size, width)
        if patches := spec.patches:
            self.shapes[f"{scope}.patch.weight"] = (width, patches.channels, patches.size, patches.size)
            if patches.bias:
                self.shapes[f"{scope}.patch.bias"] = (width,)
            if patches.class_token:
                self.linear(f"{scope}.class_token", 1, width)
            if patches.registers:
                self.linear(f"{scope}.registers", patches.registers, width)
        if tokens := spec.embeddings:
            self.linear(f"{scope}.token", tokens.vocab, width)
            if tokens.token_types:
                self.linear(f"{scope}.token_type", tokens.token_types, width)
        self.norm(f"{scope}.norm", spec.embedding_norm, width)
        if width != self.width:
            self.linear(f"{scope}.projection", self.width, width, bias=True)

    def head(self, head: Head) -> None:
        width = self.width
        self.norm("head.input_norm", head.input_norm)
        for index, dense in enumerate(head.dense):
            product, residual, norm = (f"head.{name}" for name in dense_names(index))
            self.linear(product, dense.size, width, dense.bias)
            if dense.residual and dense.size != width:
                self.linear(residual, dense.size, width)
            self.norm(norm, dense.norm, dense.size)
            width = dense.size
        if head.output:
            self.linear("head.output", head.output.size, width, head.output.bias)

    def layer(self, scope: str, layer: Layer) -> None:
        for name, attention in (("attention", layer.attention), ("cross_attention", layer.cross_attention)):
            if attention:
                self.attention(f"{scope}.{name}", attention, layer.norm)
                self.branch_end(f"{scope}.{name}", layer)
        self.norm(f"{scope}.ffn.norm", None if layer.placement is Placement.PARALLEL_SHARED else layer.norm)
        self.feed_forward(f"{scope}.ffn", layer.ffn)
        self.branch_end(f"{scope}.ffn", layer)
        if convolution := layer.convolution:
            self.shapes[f"{scope}.convolution.weight"] = (self.width, self.width, convolution.size)
            self.shapes[f"{scope}.convolution.bias"] = (self.width,)
            self.norm(f"{scope}.convolution_norm", layer.norm)

    def branch_end(self, scope: str, layer: Layer) -> None:
        self.norm(f"{scope}.output_norm", layer.norm if layer.placement is Placement.SANDWICH else None)
        if layer.layer_scale:
            self.shapes[f"{scope}.layer_scale.weight"] = (self.width,)

    def attention(self, scope: str, spec: Attention, norm: Norm) -> None:
        query_width, key_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self.norm(f"{scope}.norm", norm if spec.input_norm else None)
        for kind in ("", "global_") if spec.global_tokens and spec.global_tokens.separate else ("",):
            for name, rows in (("query", query_width), ("key", key_width), ("value", key_width)):
                self.linear(f"{scope}.{kind}{name}", rows, self.width, spec.bias)
        if spec.qk_norm:
            self.norm(f"{scope}.query_norm", norm, spec.head_size)
            self.norm(f"{scope}.key_norm", norm, spec.head_size)
        if spec.relative_bias:
            self.linear(f"{scope}.relative_bias", spec.relative_bias.buckets, spec.heads)
        if table := spec.disentangled:
            self.linear(f"{scope}.relative_positions", table.rows, self.width)
            self.norm(f"{scope}.relative_norm", norm if table.norm else None)
            for name in table.terms.projections if table.separate else ():
                rows = query_width if name == "query" else key_width
                self.linear(f"{scope}.position_{name}", rows, self.width, spec.bias)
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
            self.linear(f"{network}.down", self.width, spec.hidden, spec.down_bias)
        if adapter := spec.adapter:
            self.linear(f"{scope}.adapter.down", adapter.size, self.width, adapter.bias)
            self.linear(f"{scope}.adapter.up", self.width, adapter.size, adapter.bias)


def ties(spec: Spec) -> dict[str, str]:
    """Each parameter that is only another name for an earlier one, or for the decoder's token table."""
    tied = {
        "encoder.embeddings.token.weight": spec.encoder_is_tied,
        "head.output.weight": spec.head and spec.head.output and spec.head.output.tied,
    }
    found = {name: "embeddings.token.weight" for name in tied if tied[name]}
    for prefix, stack in spec.stacks.items():
        originals: dict[str, str] = {}
        for index, layer in enumerate(stack.layers):
            for shared in _shared_between_layers(layer):
                name = f"{prefix}layers.{index}.attention.{shared}"
                if originals.setdefault(shared, name) != name:
                    found[name] = originals[shared]
    return found


def _shared_between_layers(layer: Layer) -> list[str]:
    bias, table = layer.attention.relative_bias, layer.attention.disentangled
    names = {
        "relative_bias.weight": bias and bias.shared,
        "relative_positions.weight": table,
        "relative_norm.weight": table and table.norm,
        "relative_norm.bias": table and table.norm and layer.norm.bias,
    }
    return [name for name in names if names[name]]


def parameter_count(spec: Spec, under: str = "") -> int:
    """Tied parameters count once."""
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if name.startswith(under)}
    repeated = {name for name, original in ties(spec).items() if original in shapes}
    return sum(math.prod(shape) for name, shape in shapes.items() if name not in repeated)
