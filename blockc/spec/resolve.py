"""From what the file says to the resolved Spec, with the rules that span several keys."""

import math
from typing import TypeVar

from blockc.errors import Problem, suggest
from blockc.spec import model, schema
from blockc.spec.document import Key, Node, dotted
from blockc.spec.kinds import fits_its_kind
from blockc.spec.positions import added_positions, rotary_waves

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
        embeddings, head = written.embeddings, written.head
        self.check_name()
        self.check_weights()
        self.check_text()
        limits, positions = self.limits(), added_positions(written, self.refuse)
        selections = [self.select(index) for index in range(len(written.overrides))]
        spec = model.Spec(
            name=written.name or stem,
            width=written.width,
            embeddings=self.embeddings(embeddings) if embeddings else None,
            positions=positions,
            layers=tuple(
                self.layer([entry for entry, chosen in enumerate(selections) if index in chosen], limits)
                for index in range(written.layers)
            ),
            final_norm=self.outer_norm(written.final_norm, ("final_norm",)),
            head=self.head(head) if head else None,
            limits=limits,
        )
        if spec.generates:
            self.check_decoder(spec)
        return spec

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

    def check_text(self) -> None:
        text, head = self.written.text, self.written.head
        if not text:
            return
        if not self.written.embeddings:
            self.refuse(("text",), "this model takes no tokens", "add `embeddings.vocab`, or remove it")
        if text.source is None and self.written.weights.source is None:
            remedy = "give `text.source` or `weights.source`, or remove `text`"
            self.refuse(("text",), "there is no checkpoint to take a tokenizer from", remedy)
        if text.source is None and text.revision is not None:
            self.refuse(("text", "revision"), "there is no `text.source` for it to apply to", "remove it")
        if text.default_prompt is not None and text.default_prompt not in text.prompts:
            remedy = suggest(text.default_prompt, text.prompts) if text.prompts else "add `text.prompts`"
            self.refuse(("text", "default_prompt"), "it names no prompt", remedy)
        if head and head.kind is model.HeadKind.LANGUAGE_MODEL:
            for name in ("truncate", "prompts"):
                if getattr(text, name):
                    self.refuse(("text", name), "generation takes each prompt as it is", "remove it")

    def limits(self) -> model.Limits:
        limits, positions = self.written.limits, self.written.positions
        learned = max(1, positions.size - positions.offset) if positions and positions.size else None
        sequence = limits.sequence or learned or DEFAULT_SEQUENCE
        if learned and sequence > learned:
            cause = f"{sequence} tokens need more than the {learned} learned positions"
            self.refuse(("limits", "sequence"), cause, f"lower it to {learned} or less")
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

    def layer(self, entries: list[int], limits: model.Limits) -> model.Layer:
        block = self.written.block
        norm, attention, ffn, positions = block.norm, block.attention, block.ffn, self.written.positions
        for changes in (self.written.overrides[entry] for entry in entries):
            norm = _merge(norm, changes.norm)
            attention = _merge(attention, changes.attention)
            ffn = _merge(ffn, changes.ffn)
            positions = positions and _merge(positions, changes.positions)
        self.origins = [(), *(("overrides", entry) for entry in entries)]
        rotary = rotary_waves(positions, self.head_size(attention), limits, self.refuse)
        self.origins[0] = ("block",)
        if not attention.input_norm and norm.placement is not model.Placement.PRE:
            cause = f"only `pre` placement can do without it, and this is `{norm.placement}`"
            self.refuse(("attention", "input_norm"), cause, "remove it")
        return model.Layer(
            norm.placement, self.norm(norm, ("norm",)), self.attention(attention, rotary), self.ffn(ffn)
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

    def attention(self, written: schema.AttentionChanges, rotary: model.Waves | None) -> model.Attention:
        width, heads = self.written.width, written.heads or self.written.block.attention.heads
        kv_heads = written.kv_heads or heads
        if written.head_size is None and width % heads:
            remedy = f"use {_nearest_divisors(width, heads)}, or set `head_size`"
            self.refuse(("attention", "heads"), f"{heads} heads do not divide the width {width}", remedy)
        if heads % kv_heads:
            cause = f"{kv_heads} key-value heads do not divide the {heads} query heads"
            self.refuse(("attention", "kv_heads"), cause, f"use {_nearest_divisors(heads, kv_heads)}")
        head_size, positions = self.head_size(written), self.written.positions
        return model.Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=written.scale or head_size**-0.5,
            causal=written.causal,
            window=written.window,
            bias=bool(written.bias),
            output_bias=written.bias is True,
            input_norm=written.input_norm,
            qk_norm=written.qk_norm,
            softcap=written.softcap,
            rotary=rotary,
            alibi=positions is not None and positions.kind is model.PositionKind.ALIBI,
        )

    def head_size(self, written: schema.AttentionChanges) -> int:
        heads = written.heads or self.written.block.attention.heads
        return written.head_size or max(1, self.written.width // heads)

    def ffn(self, written: schema.FeedForwardSection) -> model.FeedForward:
        if written.ratio and written.hidden:
            self.refuse(("ffn", "hidden"), "`ratio` gives the hidden size too", "keep one of the two")
        # The margin keeps 100 * 2.3 at 230.
        hidden = written.hidden or int(self.written.width * (written.ratio or DEFAULT_RATIO) + 1e-6)
        if hidden < 1:
            self.refuse(("ffn", "ratio"), "the hidden size comes out as 0", "raise the ratio")
        return model.FeedForward(written.activation, hidden, written.bias)

    def head(self, written: schema.HeadSection) -> model.Head:
        kinds, dense, output = model.HeadKind, None, None
        if written.dense:
            norm = self.outer_norm(written.dense.norm, ("head", "dense", "norm"))
            dense = model.Dense(written.dense.activation, written.dense.bias, norm)
        self.origins = [()]
        fits_its_kind(written, ("head",), self.refuse)
        if written.kind is kinds.LANGUAGE_MODEL:
            vocab = self.written.embeddings.vocab if self.written.embeddings else 1
            output = model.Projection(vocab, bool(written.bias), written.tied, written.softcap)
        elif written.kind is not kinds.POOLING:
            size = len(written.labels) if isinstance(written.labels, list) else written.labels or 1
            output = model.Projection(size, written.bias is not False, tied=False, softcap=None)
        pool = written.pool if written.kind in (kinds.POOLING, kinds.SEQUENCE_CLASSIFICATION) else None
        return model.Head(written.kind, pool, dense, written.normalize, output)

    def check_decoder(self, spec: model.Spec) -> None:
        stop = self.written.head.stop if self.written.head else []
        if not spec.embeddings:
            self.refuse(("head", "kind"), "a language model needs tokens", "add `embeddings.vocab`")
        elif spec.embeddings.token_types:
            self.refuse(("embeddings", "token_types"), "a generated token has no type", "remove it")
        elif max(stop, default=0) >= spec.embeddings.vocab:
            self.refuse(
                ("head", "stop"), f"{max(stop)} is no token", f"use ids below {spec.embeddings.vocab}"
            )
        if not all(layer.attention.causal for layer in spec.layers):
            cause = "a language model must not see later tokens"
            self.refuse(("head", "kind"), cause, "set `attention.causal: true` in every layer")


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _nearest_divisors(number: int, near: int) -> str:
    nearest = sorted(divisors(number), key=lambda divisor: abs(divisor - near))[:2]
    return " or ".join(map(str, sorted(nearest)))
