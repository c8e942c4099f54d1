"""Resolves `head`."""

from blockc.spec import model, schema
from blockc.spec.document import Key
from blockc.spec.kinds import fits_its_kind
from blockc.spec.model import HeadKind, Pool
from blockc.spec.schema.head import DenseSection
from blockc.spec.stack import Stack

_FIXED_POOLS = {HeadKind.SPLADE: Pool.MAX, HeadKind.YES_NO: Pool.LAST}


def resolve_head(written: schema.HeadSection, stack: Stack) -> model.Head:
    kind = written.kind
    chooses_pool = kind in (HeadKind.POOLING, HeadKind.SEQUENCE_CLASSIFICATION)
    dense = _dense_layers(written, stack)
    width = dense[-1].size if dense else stack.whole.width
    if fits_its_kind(written, ("head",), stack.refuse):
        _check_sizes(written, width, stack)
        if chooses_pool:
            _check_pool(written, stack)
    return model.Head(
        kind=kind,
        pool=written.pool if chooses_pool else _FIXED_POOLS.get(kind),
        input_norm=stack.outer_norm(written.input_norm, ("head", "input_norm")),
        scale=written.scale,
        dense=dense,
        normalize=written.normalize,
        dimensions=written.dimensions if written.dimensions != width else None,
        output=_output(written, stack),
        skips_prompt=not written.include_prompt,
        end_token=written.end_token,
        yes_token=written.yes_token,
        no_token=written.no_token,
    )


def _dense_layers(written: schema.HeadSection, stack: Stack) -> tuple[model.Dense, ...]:
    layers = []
    size = stack.whole.width
    sections: dict[Key, DenseSection] = {}
    if isinstance(written.dense, list):
        sections = {("head", "dense", at): each for at, each in enumerate(written.dense)}
    elif written.dense:
        sections = {("head", "dense"): written.dense}
    for key, each in sections.items():
        size = each.size or size
        norm = stack.outer_norm(each.norm, (*key, "norm"))
        layers.append(model.Dense(size, each.activation, each.bias, each.residual, norm))
    return tuple(layers)


def _output(written: schema.HeadSection, stack: Stack) -> model.Projection | None:
    kind = written.kind
    if kind is HeadKind.POOLING:
        return None
    has_bias = kind.base is not HeadKind.LANGUAGE_MODEL if written.bias is None else written.bias
    if kind.spans_the_vocabulary:
        size = stack.whole.embeddings.vocab if stack.whole.embeddings else 1
    elif kind is HeadKind.QUESTION_ANSWERING:
        size = 2
    else:
        size = len(written.labels) if isinstance(written.labels, list) else written.labels or 1
    return model.Projection(size, has_bias, written.tied, written.softcap)


def _check_sizes(written: schema.HeadSection, width: int, stack: Stack) -> None:
    """`width` is that of the last dense layer's result."""
    refuse, tokens = stack.refuse, stack.whole.embeddings
    if written.dimensions and written.dimensions > width:
        refuse(("head", "dimensions"), f"the embedding has only {width} channels", "lower it")
    if not tokens:
        if written.kind.spans_the_vocabulary:
            refuse(("head", "kind"), "a language model needs tokens", "add `embeddings.vocab`")
        return
    if written.tied and width != (table := tokens.width or stack.whole.width):
        cause = f"the token table is {table} wide, and the head's output reads {width} channels"
        refuse(("head", "tied"), cause, f"end `head.dense` with `size: {table}`, or remove it")
    for name in ("end_token", "yes_token", "no_token"):
        if (token := getattr(written, name) or 0) >= tokens.vocab:
            refuse(("head", name), f"{token} is no token", f"use an id below {tokens.vocab}")
    if written.kind is HeadKind.YES_NO and written.yes_token == written.no_token:
        refuse(("head", "no_token"), "it equals `yes_token`, so every score would be 0", "correct it")


def _check_pool(written: schema.HeadSection, stack: Stack) -> None:
    refuse, whole, pool = stack.refuse, stack.whole, written.pool
    if pool.finds_a_token and not whole.embeddings:
        refuse(("head", "pool"), f"`{pool}` needs token ids", "add `embeddings.vocab`")
    if pool is Pool.PATCH_MEAN and not whole.patches:
        refuse(("head", "pool"), "the input is no image", "use `mean`")
    if pool is Pool.END_TOKEN and written.end_token is None:
        refuse(("head", "end_token"), "it is required with `pool: end_token`", "give the token's id")
    if pool is not Pool.END_TOKEN and written.end_token is not None:
        refuse(("head", "end_token"), f"it has no effect with `pool: {pool}`", "remove it")
    if not written.include_prompt and (pool not in (Pool.MEAN, Pool.MAX, Pool.FIRST) or whole.patches):
        cause = "an image has no prompt" if whole.patches else f"it has no effect with `pool: {pool}`"
        refuse(("head", "include_prompt"), cause, "remove it")
