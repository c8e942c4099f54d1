"""From what the file says to the resolved Spec, with the rules that span several keys."""

import math
from typing import TypeVar

from blockc.errors import Problem
from blockc.spec import model, schema
from blockc.spec.document import Key, Node, dotted

S = TypeVar("S", bound=schema.Section)

DEFAULT_RATIO = 4
DEFAULT_SEQUENCE = 2048
# Two ways to give one value: setting either replaces the other.
RIVALS = {"ratio": "hidden", "hidden": "ratio"}


def resolve(written: schema.SpecSection, root: Node, stem: str, problems: list[Problem]) -> model.Spec:
    """The result means something only if `problems` stays empty."""
    return _Resolver(written, root, problems).spec(stem)


def _merge(base: S, changes: schema.Section) -> S:
    update = {name: getattr(changes, name) for name in changes.model_fields_set}
    replaced = {RIVALS[name]: None for name in update if name in RIVALS}
    return base.model_copy(update=replaced | update)


class _Resolver:
    def __init__(self, written: schema.SpecSection, root: Node, problems: list[Problem]) -> None:
        self.written, self.root, self.problems = written, root, problems
        # The sections that shape the part being resolved, the most specific last.
        self.origins: list[Key] = [()]

    def refuse(self, key: Key, cause: str, remedy: str) -> None:
        candidates = [(*origin, *key) for origin in reversed(self.origins)]
        key = next((full for full in candidates if self.root.find(full)), candidates[-1])
        problem = Problem(f"`{dotted(key)}`: {cause}", remedy, self.root.locate(key))
        if problem not in self.problems:
            self.problems.append(problem)

    def spec(self, stem: str) -> model.Spec:
        written = self.written
        embeddings, positions, head = written.embeddings, written.positions, written.head
        self.check_name()
        self.check_weights()
        limits = self.limits()
        selections = [self.select(index) for index in range(len(written.overrides))]
        return model.Spec(
            name=written.name or stem,
            width=written.width,
            embeddings=self.embeddings(embeddings) if embeddings else None,
            positions=model.Positions(positions.kind, positions.size) if positions else None,
            layers=tuple(
                self.layer([entry for entry, chosen in enumerate(selections) if index in chosen])
                for index in range(written.layers)
            ),
            final_norm=self.outer_norm(written.final_norm, ("final_norm",)),
            head=model.Head(head.kind, head.pool, head.normalize) if head else None,
            limits=limits,
        )

    def check_name(self) -> None:
        name = self.written.name
        if name and (set(name) & set("/\\:") or not name.isprintable() or not name.strip(". ")):
            self.refuse(("name",), "it must be usable as a folder name", "use letters, digits, `-` and `_`")

    def check_weights(self) -> None:
        weights = self.written.weights
        if weights.source is None:
            for name in ("revision", "key", "layout"):
                if getattr(weights, name) is not None:
                    remedy = "give `weights.source` or `--weights`; for random weights, remove this key"
                    self.refuse(("weights", name), "there is no checkpoint for it to apply to", remedy)
        elif weights.seed is not None:
            self.refuse(("weights", "seed"), "only random weights have a seed", "remove it or the source")

    def limits(self) -> model.Limits:
        limits, positions = self.written.limits, self.written.positions
        sequence = limits.sequence or (positions.size if positions else DEFAULT_SEQUENCE)
        if positions and sequence > positions.size:
            cause = f"{sequence} tokens need more than the {positions.size} learned positions"
            self.refuse(("limits", "sequence"), cause, f"lower it to {positions.size} or less")
        return model.Limits(limits.batch, sequence)

    def select(self, entry: int) -> set[int]:
        layers, chosen = range(self.written.layers), set[int]()
        for selector in self.written.overrides[entry].layers:
            try:
                bounds = [int(part) if part.strip() else None for part in selector.split(":")]
                picked = layers[slice(*bounds)] if len(bounds) > 1 else [layers[int(selector)]]
            except (ValueError, TypeError, IndexError):
                picked = []
            if not picked:
                cause = f"`{selector}` selects none of the layers 0 to {layers[-1]}"
                remedy = 'write indices or slices as in Python, such as [0, -1] or "1::2"'
                self.refuse(("overrides", entry, "layers"), cause, remedy)
            chosen.update(picked)
        return chosen

    def layer(self, entries: list[int]) -> model.Layer:
        block = self.written.block
        norm, attention, ffn = block.norm, block.attention, block.ffn
        for changes in (self.written.overrides[entry] for entry in entries):
            norm = _merge(norm, changes.norm)
            attention = _merge(attention, changes.attention)
            ffn = _merge(ffn, changes.ffn)
        self.origins = [("block",), *(("overrides", entry) for entry in entries)]
        return model.Layer(
            norm.placement, self.norm(norm, ("norm",)), self.attention(attention), self.ffn(ffn)
        )

    def embeddings(self, written: schema.EmbeddingsSection) -> model.Embeddings:
        norm = self.outer_norm(written.norm, ("embeddings", "norm"))
        return model.Embeddings(written.vocab, written.token_types, written.scale, norm)

    def outer_norm(self, changes: schema.NormSection | None, key: Key) -> model.Norm | None:
        self.origins = [("block", "norm"), key]
        return self.norm(_merge(self.written.block.norm, changes), ()) if changes else None

    def norm(self, written: schema.NormSection, key: Key) -> model.Norm:
        centred = written.kind is model.NormKind.LAYER
        if written.bias and not centred:
            self.refuse((*key, "bias"), "an RMSNorm has no bias", "remove it, or use `kind: layer`")
        return model.Norm(written.kind, written.eps, centred and written.bias is not False)

    def attention(self, written: schema.AttentionChanges) -> model.Attention:
        width, heads = self.written.width, written.heads or self.written.block.attention.heads
        kv_heads = written.kv_heads or heads
        if written.head_size is None and width % heads:
            remedy = f"use {_nearest_divisors(width, heads)}, or set `head_size`"
            self.refuse(("attention", "heads"), f"{heads} heads do not divide the width {width}", remedy)
        if heads % kv_heads:
            cause = f"{kv_heads} key-value heads do not divide the {heads} query heads"
            self.refuse(("attention", "kv_heads"), cause, f"use {_nearest_divisors(heads, kv_heads)}")
        head_size = written.head_size or max(1, width // heads)
        scale = written.scale or head_size**-0.5
        return model.Attention(
            heads, kv_heads, head_size, scale, written.causal, written.window, written.bias
        )

    def ffn(self, written: schema.FeedForwardSection) -> model.FeedForward:
        if written.ratio and written.hidden:
            self.refuse(("ffn", "hidden"), "`ratio` gives the hidden size too", "keep one of the two")
        # The margin keeps 100 * 2.3 at 230.
        hidden = written.hidden or int(self.written.width * (written.ratio or DEFAULT_RATIO) + 1e-6)
        if hidden < 1:
            self.refuse(("ffn", "ratio"), "the hidden size comes out as 0", "raise the ratio")
        return model.FeedForward(written.activation, hidden, written.bias)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _nearest_divisors(number: int, near: int) -> str:
    nearest = sorted(divisors(number), key=lambda divisor: abs(divisor - near))[:2]
    return " or ".join(map(str, sorted(nearest)))
