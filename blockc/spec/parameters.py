"""The parameters that a spec implies. Layouts, the IR and the reference all use these names."""

import math

from blockc.spec.model import Norm, Spec

Shapes = dict[str, tuple[int, ...]]


def parameter_shapes(spec: Spec) -> Shapes:
    """Every parameter, in the order of the computation. Matrices are [out, in], as in PyTorch."""
    shapes: Shapes = {}
    width = spec.width

    def linear(name: str, rows: int, columns: int, bias: bool) -> None:
        shapes[f"{name}.weight"] = (rows, columns)
        if bias:
            shapes[f"{name}.bias"] = (rows,)

    def norm(name: str, settings: Norm | None) -> None:
        if settings:
            shapes[f"{name}.weight"] = (width,)
            if settings.bias:
                shapes[f"{name}.bias"] = (width,)

    if spec.positions:
        shapes["embeddings.position.weight"] = (spec.positions.size, width)
    if embeddings := spec.embeddings:
        shapes["embeddings.token.weight"] = (embeddings.vocab, width)
        if embeddings.token_types:
            shapes["embeddings.token_type.weight"] = (embeddings.token_types, width)
        norm("embeddings.norm", embeddings.norm)
    for index, layer in enumerate(spec.layers):
        scope, attention = f"layers.{index}.attention", layer.attention
        query_width = attention.heads * attention.head_size
        key_width = attention.kv_heads * attention.head_size
        norm(f"{scope}.norm", layer.norm)
        linear(f"{scope}.query", query_width, width, attention.bias)
        linear(f"{scope}.key", key_width, width, attention.bias)
        linear(f"{scope}.value", key_width, width, attention.bias)
        linear(f"{scope}.output", width, query_width, attention.bias)
        scope, ffn = f"layers.{index}.ffn", layer.ffn
        norm(f"{scope}.norm", layer.norm)
        if ffn.activation.gated:
            linear(f"{scope}.gate", ffn.hidden, width, ffn.bias)
        linear(f"{scope}.up", ffn.hidden, width, ffn.bias)
        linear(f"{scope}.down", width, ffn.hidden, ffn.bias)
    norm("final_norm", spec.final_norm)
    return shapes


def parameter_count(spec: Spec, under: str = "") -> int:
    return sum(math.prod(shape) for name, shape in parameter_shapes(spec).items() if name.startswith(under))
