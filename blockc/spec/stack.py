"""Resolves one stack of layers: the model's own, or its encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from blockc.spec import model, schema, sublayers
from blockc.spec.document import Key
from blockc.spec.positions import added_positions, rotary_positions
from blockc.spec.refusals import Refuse

S = TypeVar("S", bound=schema.Section)

# Two ways to give one value: setting either replaces the other.
EXCLUSIVE_KEYS = {"ratio": "hidden", "hidden": "ratio"}


def _merge(base: S, changes: schema.Section) -> S:
    update = {name: getattr(changes, name) for name in changes.model_fields_set}
    for name, value in update.items():
        # `scaling` is replaced whole, because its keys depend on its kind.
        if isinstance(value, schema.Section) and getattr(base, name) and name != "scaling":
            update[name] = _merge(getattr(base, name), value)
    replaced = {EXCLUSIVE_KEYS[name]: None for name in update if name in EXCLUSIVE_KEYS}
    return base.model_copy(update=replaced | update)


def _switched(base: S | None, changes: S | None) -> S | None:
    return _merge(base, changes) if base and changes else changes


def selected_layers(selector: str, count: int) -> Sequence[int]:
    try:
        bounds = [int(part) if part.strip() else None for part in selector.split(":")]
        return range(count)[slice(*bounds)] if len(bounds) > 1 else [range(count)[int(selector)]]
    except (ValueError, TypeError, IndexError):
        return []


@dataclass(frozen=True)
class Stack:
    written: schema.SpecSection | schema.EncoderSection
    whole: schema.SpecSection
    limits: model.Limits
    refuse: Refuse

    def spec(self, name: str) -> model.Spec:
        written = self.written
        embeddings = self._embeddings(written.embeddings) if written.embeddings else None
        positions = added_positions(
            written, embeddings.width if embeddings else self.whole.width, self.refuse
        )
        selections = [self._select(index) for index in range(len(written.overrides))]
        return model.Spec(
            name=name,
            width=self.whole.width,
            embeddings=embeddings,
            positions=positions,
            layers=tuple(
                self._layer([entry for entry, chosen in enumerate(selections) if index in chosen])
                for index in range(written.layers)
            ),
            final_norm=self.outer_norm(written.final_norm, ("final_norm",)),
            limits=self.limits,
            training=model.Training(**dict(self.whole.training)),
        )

    def outer_norm(self, changes: schema.NormSection | None, key: Key) -> model.Norm | None:
        refuse = self.refuse.within(("block", "norm"), key)
        return _norm(_merge(self.written.block.norm, changes), (), refuse) if changes else None

    def _embeddings(self, tokens: schema.EmbeddingsSection) -> model.Embeddings:
        norm = self.outer_norm(tokens.norm, ("embeddings", "norm"))
        width = tokens.width or self.whole.width
        return model.Embeddings(
            tokens.vocab, tokens.token_types, tokens.scale, norm, tuple(tokens.start), width
        )

    def _select(self, entry: int) -> set[int]:
        count = self.written.layers
        chosen: set[int] = set()
        for selector in self.written.overrides[entry].layers:
            if not (picked := selected_layers(selector, count)):
                cause = f"`{selector}` selects none of the layers 0 to {count - 1}"
                remedy = 'write indices or slices as in Python, such as [0, -1] or "1::2"'
                self.refuse(("overrides", entry, "layers"), cause, remedy)
            chosen.update(picked)
        return chosen

    def _layer(self, entries: list[int]) -> model.Layer:
        block, positions = self.written.block, self.written.positions
        width = self.whole.width
        norm, attention, cross, ffn = block.norm, block.attention, block.cross_attention, block.ffn
        layer_scale, convolution = block.layer_scale, block.convolution
        for changes in (self.written.overrides[entry] for entry in entries):
            layer_scale = layer_scale if changes.layer_scale is None else changes.layer_scale
            norm = _merge(norm, changes.norm)
            attention = _merge(attention, changes.attention)
            ffn = _merge(ffn, changes.ffn)
            positions = positions and _merge(positions, changes.positions)
            if "cross_attention" in changes.model_fields_set:
                cross = _switched(cross, changes.cross_attention)
            if "convolution" in changes.model_fields_set:
                convolution = _switched(convolution, changes.convolution)
        overrides = [("overrides", entry) for entry in entries]
        heads = attention.heads or block.attention.heads
        size = sublayers.head_size(attention, heads, width)
        rotary = rotary_positions(positions, size, self.limits, self.refuse.within((), *overrides))
        alibi = positions is not None and positions.kind is model.PositionKind.ALIBI
        refuse = self.refuse.within(("block",), *overrides)
        if not attention.input_norm and norm.placement is not model.Placement.PRE:
            cause = f"only `pre` placement can do without it, and this is `{norm.placement}`"
            refuse(("attention", "input_norm"), cause, "remove it")
        if cross and norm.placement.is_parallel:
            cause = f"`{norm.placement}` placement is defined for two branches, and this would be a third"
            refuse(("cross_attention",), cause, "use another `norm.placement`")
        own = sublayers.attention(attention, heads, width, rotary, alibi, refuse)
        is_deepnorm = norm.placement is model.Placement.DEEPNORM
        alpha, beta = self._deepnorm(cross is not None) if is_deepnorm else (1.0, 1.0)
        return model.Layer(
            norm.placement,
            _norm(norm, ("norm",), refuse),
            own,
            sublayers.cross_attention(cross, own, width, refuse) if cross else None,
            sublayers.feed_forward(ffn, width, refuse),
            skip_scale=alpha,
            initial_gain=beta,
            layer_scale=layer_scale,
            convolution=sublayers.convolution(convolution, own, refuse) if convolution else None,
        )

    def _deepnorm(self, has_cross_attention: bool) -> tuple[float, float]:
        """Alpha and beta, from figure 2 of arXiv 2203.00555."""
        layers = self.written.layers
        if self.written is not self.whole:
            depth = (layers**4 * self.whole.layers) ** (1 / 16)
            return 0.81 * depth, 0.87 / depth
        branches = layers * (3 if has_cross_attention else 2)
        return branches**0.25, (4 * branches) ** -0.25


def _norm(written: schema.NormSection, key: Key, refuse: Refuse) -> model.Norm:
    centred = written.kind is model.NormKind.LAYER
    if written.bias and not centred:
        refuse((*key, "bias"), "an RMSNorm has no bias", "remove it, or use `kind: layer`")
    return model.Norm(written.kind, written.eps, centred and written.bias is not False)
