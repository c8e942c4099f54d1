"""Resolves a layer's attention and feed-forward, and refuses the variants that do not combine."""

import math

from blockc.spec import model, schema
from blockc.spec.refusals import Refuse

DEFAULT_RATIO = 4

_NO_SCORES = "linear attention forms no scores"
_NO_PAIRS = "linear attention sums over the keys before it meets a query, so it cannot treat pairs apart"
_SQUARE = "a mask for every pair of tokens has the quadratic cost that this variant exists to avoid"
_ONE_BIAS = "both add to a score by the distance between two tokens"
_ROW_LENGTH = "random blocks depend on the row's length, so later tokens would change earlier ones"
_CLASHES = {
    ("linear", "scale"): _NO_SCORES,
    ("linear", "softcap"): _NO_SCORES,
    ("linear", "alibi"): _NO_SCORES,
    ("linear", "relative_bias"): _NO_SCORES,
    ("linear", "disentangled"): _NO_SCORES,
    ("relative_bias", "alibi"): _ONE_BIAS,
    ("disentangled", "alibi"): _ONE_BIAS,
    ("disentangled", "relative_bias"): _ONE_BIAS,
    ("disentangled", "causal"): "it is defined for attention that sees both sides",
    ("linear", "window"): _NO_PAIRS,
    ("linear", "mask"): _NO_PAIRS,
    ("linear", "sparse"): _NO_PAIRS,
    ("linear", "global_tokens"): _NO_PAIRS,
    ("sparse", "causal"): _ROW_LENGTH,
    ("sparse", "window"): "its own `window_blocks` gives the window",
    ("sparse", "global_tokens"): "its own `global_blocks` gives the global tokens",
    ("sparse", "mask"): _SQUARE,
    ("global_tokens", "causal"): "a global token sees the whole row",
    ("global_tokens", "mask"): _SQUARE,
}
_SPELLINGS = {"linear": "kind: linear", "alibi": "positions.kind: alibi"}


def head_size(written: schema.AttentionChanges | schema.CrossAttentionSection, heads: int, width: int) -> int:
    return written.head_size or max(1, width // heads)


def attention(
    written: schema.AttentionChanges,
    heads: int,
    width: int,
    rotary: model.RopeFrequencies | None,
    alibi: bool,
    refuse: Refuse,
) -> model.Attention:
    stated = {key for key, value in written if value}
    stated |= {key for key, holds in (("linear", written.kind == "linear"), ("alibi", alibi)) if holds}
    for (first, second), reason in _CLASHES.items():
        if {first, second} <= stated:
            cause = f"it cannot be combined with `{_SPELLINGS.get(second, second)}`: {reason}"
            refuse(("attention", "kind" if first == "linear" else first), cause, "remove one of the two")
    if written.global_tokens and not written.window:
        refuse(("attention", "global_tokens"), "every token is global already", "add a `window`")
    return model.Attention(
        *_sizes(written, heads, width, "attention", refuse),
        bias=bool(written.bias),
        output_bias=written.bias is True,
        kind=written.kind,
        causal=written.causal,
        window=written.window,
        input_norm=written.input_norm,
        qk_norm=written.qk_norm,
        softcap=written.softcap,
        rotary=rotary,
        alibi=alibi,
        mask=written.mask,
        global_tokens=model.GlobalTokens(**dict(written.global_tokens)) if written.global_tokens else None,
        sparse=model.Sparse(**dict(written.sparse)) if written.sparse else None,
        relative_bias=_relative_bias(written, refuse),
        disentangled=_disentangled(written, refuse),
    )


def _relative_bias(written: schema.AttentionChanges, refuse: Refuse) -> model.RelativeBias | None:
    if not (bias := written.relative_bias):
        return None
    exact = bias.buckets // (2 if written.causal else 4)
    if bias.distance <= exact:
        cause = f"the first {exact} distances have a bucket each, which leaves none for the other buckets"
        refuse(("attention", "relative_bias", "distance"), cause, f"raise it above {exact}")
    return model.RelativeBias(**dict(bias))


def _disentangled(written: schema.AttentionChanges, refuse: Refuse) -> model.Disentangled | None:
    if not (table := written.disentangled):
        return None
    exact = (table.buckets or 0) // 2
    if table.distance <= exact + 1:
        cause = f"the first {exact} distances have a row each, which leaves none for the other rows"
        refuse(("attention", "disentangled", "distance"), cause, f"raise it above {exact + 1}")
    return model.Disentangled(**dict(table))


def convolution(
    written: schema.ConvolutionSection, attention: model.Attention, refuse: Refuse
) -> model.Convolution:
    if written.size % 2 == 0:
        refuse(("convolution", "size"), "it is centred on a token", "use an odd number")
    if attention.causal:
        refuse(("convolution",), "it reads later tokens, and attention is causal", "remove one of the two")
    return model.Convolution(written.size, written.activation)


def cross_attention(
    written: schema.CrossAttentionSection, own: model.Attention, width: int, refuse: Refuse
) -> model.Attention:
    biases = (own.bias, own.output_bias) if written.bias is None else (written.bias, written.bias)
    sizes = _sizes(written, written.heads or own.heads, width, "cross_attention", refuse)
    return model.Attention(*sizes, *biases)


def _sizes(
    written: schema.AttentionChanges | schema.CrossAttentionSection,
    heads: int,
    width: int,
    section: str,
    refuse: Refuse,
) -> tuple[int, int, int, float]:
    kv_heads = written.kv_heads or heads
    size = head_size(written, heads, width)
    if written.head_size is None and width % heads:
        remedy = f"use {_nearest_divisors(width, heads)}, or set `head_size`"
        refuse((section, "heads"), f"{heads} heads do not divide the width {width}", remedy)
    if heads % kv_heads:
        cause = f"{kv_heads} key-value heads do not divide the {heads} query heads"
        refuse((section, "kv_heads"), cause, f"use {_nearest_divisors(heads, kv_heads)}")
    return heads, kv_heads, size, written.scale or size**-0.5


def feed_forward(written: schema.FeedForwardSection, width: int, refuse: Refuse) -> model.FeedForward:
    if written.ratio and written.hidden:
        refuse(("ffn", "hidden"), "`ratio` gives the hidden size too", "keep one of the two")
    # The margin keeps 100 * 2.3 at 230.
    hidden = written.hidden or int(width * (written.ratio or DEFAULT_RATIO) + 1e-6)
    if hidden < 1:
        refuse(("ffn", "ratio"), "the hidden size comes out as 0", "raise the ratio")
    experts = model.Experts(**dict(written.experts)) if written.experts else None
    if experts and experts.top_k > experts.count:
        refuse(("ffn", "experts", "top_k"), f"there are only {experts.count} experts", "lower it")
    adapter = model.Adapter(**dict(written.adapter)) if written.adapter else None
    biases = written.bias is True, bool(written.bias)
    return model.FeedForward(written.activation, hidden, *biases, experts, adapter)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _nearest_divisors(number: int, near: int) -> str:
    nearest = sorted(divisors(number), key=lambda divisor: abs(divisor - near))[:2]
    return " or ".join(map(str, sorted(nearest)))
