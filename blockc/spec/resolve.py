"""From what the file says to the resolved Spec."""

from dataclasses import replace

from blockc.errors import Problem
from blockc.spec import model, schema
from blockc.spec.combinations import check_combinations
from blockc.spec.document import Key, Node
from blockc.spec.kinds import fits_its_kind
from blockc.spec.model import HeadKind
from blockc.spec.refusals import Refuse
from blockc.spec.stack import Stack

DEFAULT_SEQUENCE = 2048
DEFAULT_GLOBAL_TOKENS = 64


def resolve(written: schema.SpecSection, root: Node, stem: str, problems: list[Problem]) -> model.Spec:
    """The result means something only if `problems` stays empty."""
    refuse = Refuse(root, problems)
    name = written.name or stem
    stated = written.limits
    if patches := _patches(written, refuse):
        sequence = patches.tokens
    else:
        key = ("limits", "sequence")
        sequence = _longest(stated.sequence, written.positions, DEFAULT_SEQUENCE, key, refuse)
    stack = Stack(written, written, model.Limits(stated.batch, sequence), refuse)
    spec = stack.spec(name)
    encoder = memory = global_tokens = None
    if written.encoder:
        memory = _longest(stated.memory, written.encoder.positions, sequence, ("limits", "memory"), refuse)
        limits = model.Limits(stated.batch, memory)
        encoder = Stack(written.encoder, written, limits, refuse.within(("encoder",))).spec(name)
    elif any(layer.cross_attention for layer in spec.layers):
        memory = stated.memory or sequence
    if any(layer.attention.global_tokens for layer in spec.layers):
        global_tokens = min(stated.global_tokens or DEFAULT_GLOBAL_TOKENS, sequence)
    lora = written.lora
    spec = replace(
        spec,
        limits=replace(spec.limits, memory=memory, global_tokens=global_tokens),
        head=_head(written.head, stack) if written.head else None,
        patches=patches,
        encoder=encoder,
        encoder_is_tied=bool(written.encoder and written.encoder.tied),
        adapters=tuple(lora.adapters) if lora and lora.mode is model.LoraMode.SWITCHABLE else (),
    )
    check_combinations(written, spec, refuse)
    return spec


def _longest(
    stated: int | None, positions: schema.PositionsSection | None, default: int, key: Key, refuse: Refuse
) -> int:
    learned = max(1, positions.size - positions.offset) if positions and positions.size else None
    longest = stated or learned or default
    if learned and longest > learned:
        cause = f"{longest} tokens need more than the {learned} learned positions"
        refuse(key, cause, f"lower it to {learned} or less")
    return longest


def _patches(whole: schema.SpecSection, refuse: Refuse) -> model.Patches | None:
    if not (written := whole.patches):
        return None
    image = written.image[0], written.image[-1]
    patches = model.Patches(written.size, image, written.channels, written.class_token)
    if any(side % written.size for side in image):
        cause = f"patches of {written.size} do not tile an image of {image[0]} by {image[1]}"
        refuse(("patches", "size"), cause, "use a size that divides both sides")
    elif patches.tokens > schema.MAX_TOKENS:
        refuse(("patches", "size"), f"that makes {patches.tokens:,} tokens", "use larger patches")
    elif whole.limits.sequence not in (None, patches.tokens):
        refuse(("limits", "sequence"), f"an image always has {patches.tokens} tokens", "remove it")
    else:
        _longest(patches.tokens, whole.positions, patches.tokens, ("patches", "image"), refuse)
    return patches


def _head(written: schema.HeadSection, stack: Stack) -> model.Head:
    dense = output = None
    if written.dense:
        norm = stack.outer_norm(written.dense.norm, ("head", "dense", "norm"))
        dense = model.Dense(written.dense.activation, written.dense.bias, norm)
    fits_its_kind(written, ("head",), stack.refuse)
    if written.kind is HeadKind.LANGUAGE_MODEL:
        vocab = stack.written.embeddings.vocab if stack.written.embeddings else 1
        output = model.Projection(vocab, bool(written.bias), written.tied, written.softcap)
    elif written.kind is not HeadKind.POOLING:
        size = len(written.labels) if isinstance(written.labels, list) else written.labels or 1
        output = model.Projection(size, written.bias is not False, tied=False, softcap=None)
    pool = written.pool if written.kind in (HeadKind.POOLING, HeadKind.SEQUENCE_CLASSIFICATION) else None
    return model.Head(written.kind, pool, dense, written.normalize, output)
