"""From what the file says to the resolved Spec."""

from dataclasses import replace

from blockc.errors import Problem
from blockc.spec import model, schema
from blockc.spec.combinations import check_combinations
from blockc.spec.document import Key, Node
from blockc.spec.head import resolve_head
from blockc.spec.patches import resolve_patches
from blockc.spec.refusals import Refuse
from blockc.spec.stack import Stack

DEFAULT_SEQUENCE = 2048
DEFAULT_GLOBAL_TOKENS = 64


def resolve(written: schema.SpecSection, root: Node, stem: str, problems: list[Problem]) -> model.Spec:
    """The result means something only if `problems` stays empty."""
    refuse = Refuse(root, problems)
    name = written.name or stem
    stated = written.limits
    if patches := resolve_patches(written, refuse):
        sequence = patches.tokens
    else:
        key = ("limits", "sequence")
        sequence = _longest(stated.sequence, written.positions, DEFAULT_SEQUENCE, key, refuse)
    stack = Stack(written, written, model.Limits(stated.batch, sequence), refuse)
    spec = stack.spec(name)
    if patches and written.patches:
        patches = replace(patches, norm=stack.outer_norm(written.patches.norm, ("patches", "norm")))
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
        head=resolve_head(written.head, stack) if written.head else None,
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
