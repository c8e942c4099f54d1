"""The spec's values that leave no trace in a checkpoint, and what else each could be."""

import re
from collections.abc import Iterator

import numpy as np

from blockc.bundle.manifest import Comparison
from blockc.errors import InputError
from blockc.kinds import Nonlinearity, NormKind, Pairs
from blockc.spec import Spec, SpecFile, parameter_shapes
from blockc.spec.model import (
    Activation,
    AdapterPlacement,
    AttentionKind,
    HeadKind,
    Placement,
    Pool,
    PositionKind,
    Resize,
    RopeFrequencies,
    Terms,
)
from blockc.spec.schema import BlockSection
from blockc.spec.schema.whole import ProofSection
from blockc.spec.sublayers import divisors

Change = dict[str, object]
"""One key first, then any keys that must follow it for the parameters to keep their shapes."""

# The last is what torch.nn.RMSNorm takes by default.
EPSILONS = (1e-12, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, float(np.finfo(np.float32).eps))
ROTARY_BASES = (1e3, 1e4, 2e4, 5e4, 1e5, 1.6e5, 5e5, 1e6, 5e6, 1e7)
_SHOWN_BY_SHAPES = ("bias", "buckets", "shared", "norm", "separate")


def unconfirmed_values(
    file: SpecFile, against: Comparison | None, proof: ProofSection | None
) -> dict[str, str]:
    """The head count and the defaults that load just as cleanly when wrong, less those that were compared."""
    values: dict[str, object] = {}
    for prefix, spec in ({} if against or proof else file.spec.stacks).items():
        block = (file.written.encoder if prefix and file.written.encoder else file.written).block
        values[f"{prefix}block.attention.heads"] = block.attention.heads
        if cross := next(filter(None, (layer.cross_attention for layer in spec.layers)), None):
            values["cross_attention.heads"] = cross.heads
        defaults = {prefix + key: value for key, value in _defaults(block, spec).items()}
        values |= {key: value for key, value in defaults.items() if not file.states(key)}
    if proof and not against:
        # transformers' config states any window. A module or a recording shows one only on long rows.
        if proof.subject != "transformers" and proof.tokens < file.spec.limits.sequence:
            values["window"] = None
        for spec in file.spec.stacks.values():
            for index, window in enumerate(layer.attention.window or 0 for layer in spec.layers):
                if 0 < window < spec.limits.sequence and (window >= proof.tokens or index >= proof.layers):
                    values["window"] = window
    head = file.spec.head
    chooses_pool = head and head.kind in (HeadKind.POOLING, HeadKind.SEQUENCE_CLASSIFICATION)
    if (
        head
        and chooses_pool
        and not (against and head.result in against.outputs)
        and not (proof and proof.head)
    ):
        values |= {"head.pool": head.pool} | ({} if head.output else {"head.normalize": head.normalize})
    return {re.sub(r"\bblock\.\w+\.", "", key): str(value).lower() for key, value in values.items()}


def _defaults(block: BlockSection, spec: Spec) -> dict[str, object]:
    defaults: dict[str, object] = {
        "block.attention.causal": block.attention.causal,
        "block.attention.window": None,
        "block.attention.scale": "1/sqrt(head_size)",
        "block.norm.placement": block.norm.placement,
        "block.norm.eps": block.norm.eps,
        "block.ffn.activation": block.ffn.activation,
    }
    defaults |= {"block.norm.kind": block.norm.kind} if block.norm.bias is False else {}
    sections = {
        "ffn.experts": block.ffn.experts,
        "ffn.adapter": block.ffn.adapter,
        "attention.sparse": block.attention.sparse,
        "attention.relative_bias": block.attention.relative_bias,
        "attention.disentangled": block.attention.disentangled,
        "convolution": block.convolution,
    }
    for name, section in sections.items():
        defaults |= {
            f"block.{name}.{key}": value for key, value in section or () if key not in _SHOWN_BY_SHAPES
        }
    defaults |= {"embeddings.scale": 1} if spec.embeddings else {}
    if any(layer.attention.rotary for layer in spec.layers):
        defaults |= {"positions.base": 10000, "positions.pairs": Pairs.HALVES}
    elif isinstance(spec.positions, RopeFrequencies):
        defaults |= {"positions.base": 10000, "positions.pairs": Pairs.INTERLEAVED}
    return defaults


def alternatives(file: SpecFile, longest: int) -> Iterator[tuple[Change, SpecFile]]:
    """Each other spec that is one change away and fits the same checkpoint."""
    shapes = parameter_shapes(file.spec)
    seen = {file.spec}
    for change in _changes(file, longest):
        try:
            changed = file.changed(change)
        except InputError:
            continue
        if changed.spec not in seen and parameter_shapes(changed.spec) == shapes:
            seen.add(changed.spec)
            yield change, changed


def format_change(change: Change) -> str:
    return " and ".join(
        f"`{key}: {'null' if value is None else str(value).lower()}`" for key, value in change.items()
    )


def _changes(file: SpecFile, longest: int) -> Iterator[Change]:
    spec, written = file.spec, file.written
    windows = {layer.attention.window for layer in spec.layers} - {None}
    nearby = [near for w in windows if w for near in (w - 1, w + 1, w // 2, w // 2 + 1)]
    usual = [2**power + extra for power in range(1, (longest - 1).bit_length()) for extra in (0, 1)]
    sizes = {layer.attention.head_size for layer in spec.layers}
    in_block: dict[str, list[object]] = {
        "ffn.activation": [*Activation],
        "norm.placement": [*Placement],
        "attention.causal": [False, True],
        "norm.kind": [*NormKind],
        "norm.eps": [*EPSILONS],
        "attention.window": [None, *usual, *nearby],
        "ffn.experts.top_k": [*range(1, 9)],
        "ffn.experts.renormalize": [False, True],
        "ffn.adapter.placement": [*AdapterPlacement],
        "ffn.adapter.activation": [*Nonlinearity],
        "attention.relative_bias.distance": [2**power for power in range(3, 13)],
        "attention.disentangled.distance": [2**power for power in range(3, 13)],
        "attention.disentangled.terms": [*Terms],
        "attention.kind": [*AttentionKind],
        "attention.scale": [None, 1.0, spec.width**-0.5, *(1 / size for size in sizes)],
    }
    blocks = ["block", "encoder.block"] if spec.encoder else ["block"]
    for section in [*blocks, *(f"overrides.{entry}" for entry in range(len(written.overrides)))]:
        for key, values in in_block.items():
            if section in blocks or file.states(f"{section}.{key}"):
                yield from ({f"{section}.{key}": value} for value in values)
        yield from _head_counts(file, f"{section}.attention")
    elsewhere: dict[str, list[object]] = {
        "block.cross_attention.heads": [*divisors(spec.width)] if written.block.cross_attention else [],
        "final_norm.eps": [*EPSILONS] if spec.final_norm else [],
        "embeddings.norm.eps": [*EPSILONS] if spec.embeddings and spec.embeddings.norm else [],
        "embeddings.scale": [1.0, spec.width**0.5] if spec.embeddings else [],
        "head.pool": [*Pool] if spec.head else [],
        "head.scale": [1.0, spec.width**-0.5] if spec.head else [],
        "head.normalize": [False, True] if spec.head else [],
        **{f"{layer}.activation": [None, *Nonlinearity] for layer in _dense_keys(file)},
        "positions.kind": [*PositionKind],
        "positions.pairs": [*Pairs],
        "positions.base": [*ROTARY_BASES],
        "positions.fraction": [1.0, 0.5, 0.25],
        "positions.resize": [*Resize] if spec.patches else [],
        "positions.offset": [0, 1, 2],
    }
    for key, values in elsewhere.items():
        yield from ({key: value} for value in values)


def _dense_keys(file: SpecFile) -> list[str]:
    dense = file.written.head.dense if file.written.head else None
    if isinstance(dense, list):
        return [f"head.dense.{at}" for at in range(len(dense))]
    return ["head.dense"] if dense else []


def _head_counts(file: SpecFile, section: str) -> Iterator[Change]:
    if not file.states(f"{section}.heads"):
        return
    for attention in dict.fromkeys(layer.attention for layer in file.spec.layers):
        key_width = attention.kv_heads * attention.head_size
        group = attention.heads // attention.kv_heads
        for kv_heads in divisors(key_width):
            values = {"heads": kv_heads * group, "kv_heads": kv_heads, "head_size": key_width // kv_heads}
            yield {f"{section}.{key}": values[key] for key in values if file.states(f"{section}.{key}")}
