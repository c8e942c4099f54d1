"""Parameters, operations and cache, from the spec alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from blockc.dtypes import DType
from blockc.spec.model import Attention, AttentionKind, Layer, Spec
from blockc.spec.parameters import parameter_shapes, ties


@dataclass(frozen=True)
class Cost:
    scope: str
    parameters: int
    flops: int
    """For one row. A multiply-add in a matrix product counts 2, and nothing else counts."""
    cache_bytes: int
    """For one row, once it has been read."""


def costs(spec: Spec, dtype: DType, length: int) -> list[Cost]:
    """A memory is taken to be as long as the row, or as its own limit allows."""
    shapes, tied = parameter_shapes(spec), ties(spec)
    memory, found = min(length, spec.limits.memory or length), []

    def held(scope: str) -> int:
        return sum(
            math.prod(shape)
            for name, shape in shapes.items()
            if name.startswith(f"{scope}.") and name not in tied
        )

    def products(scope: str) -> int:
        """For each token."""
        return sum(
            2 * math.prod(shape)
            for name, shape in shapes.items()
            if name.startswith(f"{scope}.") and len(shape) > 1
        )

    for prefix, stack in spec.stacks.items():
        tokens = memory if prefix else length
        patches = tokens - stack.patches.class_token if stack.patches else 0
        found.append(
            Cost(
                f"{prefix}embeddings",
                held(f"{prefix}embeddings"),
                patches * products(f"{prefix}embeddings.patch"),
                0,
            )
        )
        for index, layer in enumerate(stack.layers):
            scope = f"{prefix}layers.{index}"
            flops = tokens * products(scope) + _mixing(
                layer.attention, tokens, stack.limits.global_tokens or 0
            )
            if experts := layer.ffn.experts:
                flops -= tokens * products(f"{scope}.ffn.experts.0") * (experts.count - experts.top_k)
            if cross := layer.cross_attention:
                flops += (memory - tokens) * 2 * products(f"{scope}.cross_attention.key")
                flops += 4 * cross.heads * cross.head_size * tokens * memory
            cached = (
                sum(_cached(layer, dtype.itemsize, tokens, memory)) if spec.generates and not prefix else 0
            )
            found.append(Cost(scope, held(scope), flops, cached))
        if stack.final_norm:
            found.append(Cost(f"{prefix}final_norm", held(f"{prefix}final_norm"), 0, 0))
    if spec.head:
        found.append(Cost("head", held("head"), products("head") * (1 if spec.head.pool else length), 0))
    return [each for each in found if each.parameters or each.flops]


def _mixing(attention: Attention, length: int, global_tokens: int) -> int:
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
    return 4 * width * min(pairs, length**2)


def _cached(layer: Layer, size: int, length: int, memory: int) -> Iterator[int]:
    own, cross = layer.attention, layer.cross_attention
    if own.kind is AttentionKind.LINEAR:
        yield own.kv_heads * own.head_size * (own.head_size + 1) * DType.FP32.itemsize
    else:
        yield 2 * own.kv_heads * own.head_size * length * size
    if cross:
        yield 2 * cross.kv_heads * cross.head_size * memory * size
