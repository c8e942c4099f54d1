"""Parameters, operations and cache, from the spec alone."""

import math
import re
from dataclasses import dataclass

from blockc.dtypes import DType
from blockc.spec.model import Attention, AttentionKind, HeadKind, Layer, Spec
from blockc.spec.parameters import Shapes, parameter_shapes, ties

_NOT_BY_TOKEN = r"\.attention\.(relative|position)_"


@dataclass(frozen=True)
class Cost:
    scope: str
    parameters: int
    flops: int
    """For one row. A multiply-add in a matrix product counts 2, and nothing else counts."""
    cache_bytes: int
    """For one row, after prefill."""


def costs(spec: Spec, dtype: DType, length: int) -> list[Cost]:
    """The cross-attention memory is taken to be as long as the row, up to `limits.memory`."""
    shapes = parameter_shapes(spec)
    tied = ties(spec)
    memory = min(length, spec.limits.memory or length)
    found = []

    def under(scope: str) -> Shapes:
        return {name: shape for name, shape in shapes.items() if name.startswith(f"{scope}.")}

    def flops_per_token(scope: str) -> int:
        matrices = (shape for name, shape in under(scope).items() if not re.search(_NOT_BY_TOKEN, name))
        return sum(2 * math.prod(shape) for shape in matrices if len(shape) > 1)

    def add(scope: str, flops: int = 0, cache_bytes: int = 0) -> None:
        parameters = sum(math.prod(shape) for name, shape in under(scope).items() if name not in tied)
        if parameters or flops:
            found.append(Cost(scope, parameters, flops, cache_bytes))

    for prefix, stack in spec.stacks.items():
        tokens = memory if prefix else length
        patches = tokens - stack.patches.leading if stack.patches else 0
        flops = patches * flops_per_token(f"{prefix}embeddings.patch")
        add(f"{prefix}embeddings", flops + tokens * flops_per_token(f"{prefix}embeddings.projection"))
        for index, layer in enumerate(stack.layers):
            scope = f"{prefix}layers.{index}"
            flops = tokens * flops_per_token(scope)
            flops += _attention_flops(layer.attention, tokens, stack.limits.global_tokens or 0)
            if experts := layer.ffn.experts:
                flops -= tokens * flops_per_token(f"{scope}.ffn.experts.0") * (experts.count - experts.top_k)
            if cross := layer.cross_attention:
                flops += (memory - tokens) * 2 * flops_per_token(f"{scope}.cross_attention.key")
                flops += 4 * cross.heads * cross.head_size * tokens * memory
            has_cache = spec.generates and not prefix
            add(scope, flops, _cache_bytes(layer, dtype.itemsize, tokens, memory) if has_cache else 0)
        if stack.final_norm:
            add(f"{prefix}final_norm")
    if spec.head:
        flops = flops_per_token("head")
        if spec.head.kind is HeadKind.YES_NO and spec.head.output:  # only two rows of its matrix are read
            flops -= flops_per_token("head.output") // spec.head.output.size * (spec.head.output.size - 2)
        add("head", flops * (1 if spec.head.pools_first else length))
    return found


def _attention_flops(attention: Attention, length: int, global_tokens: int) -> int:
    """Only the pairs that a query sees count, though a kernel may compute more."""
    width = attention.heads * attention.head_size
    if attention.kind is AttentionKind.LINEAR:
        return 2 * length * (attention.heads + attention.kv_heads) * attention.head_size**2
    reach = min(attention.window or length, length)
    pairs = reach * length - reach * (reach - 1) // 2
    pairs = pairs if attention.causal else 2 * pairs - length
    if sparse := attention.sparse:
        pairs = length * sparse.size * (sparse.seen + sparse.global_blocks)
    if attention.global_tokens:
        pairs += 2 * length * global_tokens
    table = attention.disentangled
    relative = 2 * width * length * table.rows * len(table.terms.projections) if table else 0
    return 4 * width * min(pairs, length**2) + relative


def _cache_bytes(layer: Layer, itemsize: int, length: int, memory: int) -> int:
    own, cross = layer.attention, layer.cross_attention
    cross_bytes = 2 * cross.kv_heads * cross.head_size * memory * itemsize if cross else 0
    if own.kind is AttentionKind.LINEAR:
        return own.kv_heads * own.head_size * (own.head_size + 1) * DType.FP32.itemsize + cross_bytes
    return 2 * own.kv_heads * own.head_size * length * itemsize + cross_bytes
