"""The parameters that a spec implies. Layouts, the IR and the reference all use these names."""

import math

from blockc.spec.model import LearnedPositions, Norm, Placement, Spec

Shapes = dict[str, tuple[int, ...]]


def parameter_shapes(spec: Spec) -> Shapes:
    """Every parameter, in the order of the computation. Matrices are [out, in], as in PyTorch."""
    shapes: Shapes = {}
    width = spec.width

    def linear(name: str, rows: int, columns: int, bias: bool) -> None:
        shapes[f"{name}.weight"] = (rows, columns)
        if bias:
            shapes[f"{name}.bias"] = (rows,)

    def norm(name: str, settings: Norm | None, size: int = width) -> None:
        if settings:
            shapes[f"{name}.weight"] = (size,)
            if settings.bias:
                shapes[f"{name}.bias"] = (size,)

    if isinstance(spec.positions, LearnedPositions):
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
        output_norm = layer.norm if layer.placement is Placement.SANDWICH else None
        norm(f"{scope}.norm", layer.norm if attention.input_norm else None)
        linear(f"{scope}.query", query_width, width, attention.bias)
        linear(f"{scope}.key", key_width, width, attention.bias)
        linear(f"{scope}.value", key_width, width, attention.bias)
        if attention.qk_norm:
            norm(f"{scope}.query_norm", layer.norm, attention.head_size)
            norm(f"{scope}.key_norm", layer.norm, attention.head_size)
        linear(f"{scope}.output", width, query_width, attention.output_bias)
        norm(f"{scope}.output_norm", output_norm)
        scope, ffn = f"layers.{index}.ffn", layer.ffn
        norm(f"{scope}.norm", None if layer.placement is Placement.PARALLEL_SHARED else layer.norm)
        if ffn.activation.gated:
            linear(f"{scope}.gate", ffn.hidden, width, ffn.bias)
        linear(f"{scope}.up", ffn.hidden, width, ffn.bias)
        linear(f"{scope}.down", width, ffn.hidden, ffn.bias)
        norm(f"{scope}.output_norm", output_norm)
    norm("final_norm", spec.final_norm)
    if spec.head and (dense := spec.head.dense):
        linear("head.dense", width, width, dense.bias)
        norm("head.norm", dense.norm)
    if spec.head and (output := spec.head.output):
        linear("head.output", output.size, width, output.bias)
    return shapes


def ties(spec: Spec) -> dict[str, str]:
    """Each parameter that is only another name for an earlier one."""
    is_tied = spec.head and spec.head.output and spec.head.output.tied
    return {"head.output.weight": "embeddings.token.weight"} if is_tied else {}


def parameter_count(spec: Spec, under: str = "") -> int:
    """Tied parameters count once."""
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if name.startswith(under)}
    repeated = {name for name, original in ties(spec).items() if original in shapes}
    return sum(math.prod(shape) for name, shape in shapes.items() if name not in repeated)
