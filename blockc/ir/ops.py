"""The IR's operators. Each states what is computed and types its results; none says how.

Activations are matrices with one row for each token of the batch. Only the operators that take a
token layout know which row of the batch a token belongs to.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import TYPE_CHECKING

from blockc.bundle.signature import BATCH, SEQUENCE, layout_inputs, token_axis
from blockc.errors import CompilerBug
from blockc.kinds import Nonlinearity, NormKind, Pairs, Pooling

if TYPE_CHECKING:  # a service reads the IR, and has no torch
    from blockc.frontend.weights import Weight
    from blockc.spec.model import Sparse


class Element(StrEnum):
    FLOAT = "float"
    INDEX = "index"
    LAYOUT = "layout"
    CACHE = "cache"
    """Keys or values, which cross an entry's boundary in the engine's own dtype."""


@dataclass(frozen=True)
class Type:
    element: Element
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.element}[{', '.join(map(str, self.shape))}]"


def _floats(*shape: int | str) -> Type:
    return Type(Element.FLOAT, shape)


def _expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise CompilerBug(f"expected {wanted}, found {found}")


def indices(*shape: int | str) -> Type:
    return Type(Element.INDEX, shape)


def _layout(tokens: int | str, axis: int | str) -> Type:
    """A layout's shape names three axes: its query tokens, the padded batch's, and its key tokens."""
    return Type(Element.LAYOUT, (tokens, axis, tokens))


def _tokens(layout: Type) -> int | str:
    _expect(layout.element, Element.LAYOUT)
    return layout.shape[0]


class Op:
    """Subclasses are frozen dataclasses."""

    infer: Callable[..., list[Type]]
    """The types of the results, given those of the inputs. Raises if they do not fit."""

    @property
    def features(self) -> set[str]:
        """What a rule must declare in order to take this operator."""
        return set()

    @property
    def cache_count(self) -> int:
        """How many of the last inputs are caches. Those that are updated follow the result."""
        return 0


@dataclass(frozen=True)
class LayoutFromMask(Op):
    """The token layout that an attention mask implies. Each row's real tokens come first in it."""

    drops_padding: bool = False

    def infer(self, mask: Type) -> list[Type]:
        axis = mask.shape[-1]
        _expect(mask, indices(BATCH, axis))
        return [_layout(token_axis(axis), axis)]


@dataclass(frozen=True)
class PackedLayout(Op):
    """The token layout that the caller states, so that no shape depends on a value."""

    def infer(self, *parts: Type) -> list[Type]:
        axis = parts[-1].shape[0]
        _expect(parts, tuple(map(indices, layout_inputs(axis).values())))
        return [_layout(token_axis(axis), axis)]


@dataclass(frozen=True)
class DecodeLayout(Op):
    """The layout of unpadded tokens that follow, in each row, some number of cached ones."""

    def infer(self, tokens: Type, past_lengths: Type, key_blocks: Type | None = None) -> list[Type]:
        _expect([tokens, past_lengths], [indices(BATCH, SEQUENCE), indices(BATCH)])
        return [_layout(f"{BATCH}*{SEQUENCE}", SEQUENCE)]


@dataclass(frozen=True)
class Attach(Op):
    """A layout together with what an attention pattern needs: a mask, global marks, or a memory."""

    def infer(self, layout: Type, extra: Type) -> list[Type]:
        keys = extra if extra.element is Element.LAYOUT else layout
        return [Type(Element.LAYOUT, (*layout.shape[:2], _tokens(keys)))]


@dataclass(frozen=True)
class Select(Op):
    """The tokens at the given indices."""

    def infer(self, x: Type, chosen: Type) -> list[Type]:
        _expect(chosen, indices(chosen.shape[0]))
        return [Type(x.element, (chosen.shape[0], *x.shape[1:]))]


@dataclass(frozen=True)
class Pack(Op):
    """The real tokens of a padded batch. What the padding held goes no further."""

    def infer(self, x: Type, layout: Type) -> list[Type]:
        _expect(x.shape[:2], (BATCH, layout.shape[1]))
        return [Type(x.element, (_tokens(layout), *x.shape[2:]))]


@dataclass(frozen=True)
class Unpack(Op):
    """Tokens back where the caller had them, with zeros at the padding."""

    def infer(self, x: Type, layout: Type) -> list[Type]:
        _expect(x, _floats(_tokens(layout), x.shape[-1]))
        return [_floats(BATCH, layout.shape[1], x.shape[-1])]


@dataclass(frozen=True)
class Positions(Op):
    """Each token's position: the number of real tokens before it in its row."""

    def infer(self, layout: Type) -> list[Type]:
        return [indices(_tokens(layout))]


@dataclass(frozen=True)
class RowsToTokens(Op):
    """Repeats each row's id, such as its adapter's, for all the tokens of that row."""

    def infer(self, ids: Type, layout: Type) -> list[Type]:
        _expect(ids, indices(BATCH))
        return [indices(_tokens(layout))]


@dataclass(frozen=True)
class Embedding(Op):
    table: Weight

    def infer(self, ids: Type) -> list[Type]:
        _expect(ids.element, Element.INDEX)
        return [_floats(*ids.shape, self.table.shape[1])]


@dataclass(frozen=True)
class CheckIds(Op):
    """The vectors that were looked up, made non-finite wherever the id is outside its table.

    `Gather` counts a negative id from the end, and on a GPU gives zeros for one that is too large.
    """

    size: int

    def infer(self, x: Type, ids: Type) -> list[Type]:
        _expect(x, _floats(*ids.shape, x.shape[-1]))
        return [x]


@dataclass(frozen=True)
class Linear(Op):
    """x times the transposed weight, plus the bias."""

    weight: Weight
    bias: Weight | None

    def infer(self, x: Type) -> list[Type]:
        rows, columns = self.weight.shape
        _expect(x, _floats(x.shape[0], columns))
        _expect(self.bias.shape if self.bias else (rows,), (rows,))
        return [_floats(x.shape[0], rows)]


@dataclass(frozen=True)
class Patches(Op):
    """An image's patches, row by row and projected, after any leading tokens; and a mask with no padding."""

    size: int
    projection: Linear
    leading: Weight | None

    def infer(self, pixels: Type) -> list[Type]:
        width, inputs = self.projection.weight.shape
        _expect(pixels.shape[:2], (BATCH, inputs // self.size**2))
        return [_floats(BATCH, SEQUENCE, width), indices(BATCH, SEQUENCE)]


@dataclass(frozen=True)
class Split(Op):
    """The left and the right half of a matrix."""

    def infer(self, x: Type) -> list[Type]:
        return 2 * [_floats(x.shape[0], int(x.shape[1]) // 2)]


@dataclass(frozen=True)
class Truncate(Op):
    """The first columns of a matrix."""

    size: int

    def infer(self, x: Type) -> list[Type]:
        _expect(0 < self.size < int(x.shape[1]), True)
        return [_floats(x.shape[0], self.size)]


@dataclass(frozen=True)
class Unfold(Op):
    """For each token, the `size` tokens around it side by side, with zeros beyond its row's ends."""

    size: int

    def infer(self, x: Type, layout: Type) -> list[Type]:
        _expect(x, _floats(_tokens(layout), x.shape[-1]))
        return [_floats(x.shape[0], self.size * int(x.shape[1]))]


class _Elementwise(Op):
    def infer(self, x: Type, *others: Type) -> list[Type]:
        for operand in (x, *others):
            _expect(operand, _floats(*x.shape))
        return [x]


@dataclass(frozen=True)
class Activate(_Elementwise):
    kind: Nonlinearity


@dataclass(frozen=True)
class Add(_Elementwise):
    pass


@dataclass(frozen=True)
class Multiply(_Elementwise):
    pass


@dataclass(frozen=True)
class Scale(_Elementwise):
    factor: float


@dataclass(frozen=True)
class ScaleChannels(Op):
    gain: Weight

    def infer(self, x: Type) -> list[Type]:
        _expect(x, _floats(x.shape[0], *self.gain.shape))
        return [x]


@dataclass(frozen=True)
class Log1pRelu(_Elementwise):
    """log(1 + max(x, 0))."""


@dataclass(frozen=True)
class SoftCap(_Elementwise):
    """cap * tanh(x / cap)."""

    cap: float


@dataclass(frozen=True)
class Input(_Elementwise):
    """A caller's float32 value, in the engine's dtype."""


@dataclass(frozen=True)
class Output(_Elementwise):
    """A value in float32, as callers get it."""


@dataclass(frozen=True)
class L2Normalize(_Elementwise):
    """Each row divided by its L2 norm. A zero row stays zero."""


@dataclass(frozen=True)
class Norm(Op):
    kind: NormKind
    eps: float
    gain: Weight
    bias: Weight | None

    def infer(self, x: Type) -> list[Type]:
        _expect(x, _floats(x.shape[0], *self.gain.shape))
        return [x]


@dataclass(frozen=True)
class HeadNorm(Op):
    """A norm over each head, as in QK-norm."""

    norm: Norm

    def infer(self, x: Type) -> list[Type]:
        _expect(int(x.shape[-1]) % self.norm.gain.shape[0], 0)
        return [x]


@dataclass(frozen=True)
class RoPE(Op):
    """Rotates the first channels of each head, in pairs, by the token's position. A part of `Attention`."""

    cos: Weight
    sin: Weight
    pairs: Pairs

    @property
    def size(self) -> int:
        return 2 * self.cos.shape[1]


class Pattern:
    """Which keys a query may see, when those are not simply the tokens of its own row."""


@dataclass(frozen=True)
class Cross(Pattern):
    """The attached memory's tokens. If it is empty, the result is zeros."""


@dataclass(frozen=True)
class Masked(Pattern):
    """The row's tokens under the call's own mask, which is attached to the layout."""


@dataclass(frozen=True)
class Longformer(Pattern):
    """The window, and the attached global tokens. Three more matrices may follow for the global queries."""

    max_global_tokens: int


@dataclass(frozen=True)
class BigBird(Pattern):
    blocks: Sparse


@dataclass(frozen=True)
class Prepared(Pattern):
    """A rule has already laid the keys out, and gives the kernel an explicit mask."""


class Bias:
    """What is added to the scores, after any soft cap."""


@dataclass(frozen=True)
class Alibi(Bias):
    """Each head's slope times the distance between query and key."""

    slopes: Weight


@dataclass(frozen=True)
class ByDistance(Bias):
    """A bias that reads a table at a row that depends on the distance between query and key."""

    rows: tuple[int, ...]
    """For each key from `reach` tokens before the query to as many after it. Farther keys take the ends."""

    @property
    def reach(self) -> int:
        return len(self.rows) // 2


@dataclass(frozen=True)
class Relative(ByDistance):
    table: Weight
    """[rows, heads]"""


@dataclass(frozen=True)
class Disentangled(ByDistance):
    """The query times the row of `keys`, plus the key times the row of `queries`, scaled like a score."""

    keys: Weight | None
    queries: Weight | None
    """Both are [heads, rows, head size]."""


class Feature(StrEnum):
    """Named after the field, pattern or bias that brings it. The value is its name in the fusion report."""

    GROUPED_HEADS = "grouped heads"
    CAUSAL = "causal mask"
    ROPE = "RoPE"
    CACHED = "KV cache"
    WINDOW = "window"
    SOFTCAP = "soft cap"
    ALIBI = "ALiBi"
    RELATIVE = "relative position bias"
    DISENTANGLED = "disentangled attention"
    PREPARED = "explicit mask"
    CROSS = "cross-attention"


# Every rule handles these fields. Any other that is set counts as a feature, so no rule can overlook it.
_BASIC_FIELDS = {"heads", "kv_heads", "head_size", "scale", "max_length", "padded_from"}


@dataclass(frozen=True, kw_only=True)
class TokenMixer(Op):
    """Mixes the real tokens of each row. Consecutive query heads share a key head.

    Its inputs are the layout; query, key and value, as three matrices or side by side in one; any caches.
    """

    heads: int
    kv_heads: int
    head_size: int
    causal: bool
    rope: RoPE | None = None
    cached: bool = False

    @property
    def features(self) -> set[str]:
        names = ["grouped_heads"] if self.heads != self.kv_heads else []
        for field in fields(self):
            if field.name not in _BASIC_FIELDS and (value := getattr(self, field.name)):
                names.append(type(value).__name__ if isinstance(value, Pattern | Bias) else field.name)
        return {Feature.__members__.get(name.upper(), name) for name in names}

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of the query, the key and the value."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    @property
    def key_heads(self) -> list[int]:
        """For each query head, the key head that it reads."""
        return [head * self.kv_heads // self.heads for head in range(self.heads)]

    def infer(self, layout: Type, *inputs: Type) -> list[Type]:
        first_cache = len(inputs) - self.cache_count
        projections, caches = list(inputs[:first_cache]), inputs[first_cache:]
        queries, keys = _tokens(layout), layout.shape[2]
        parts = list(map(_floats, (queries, keys, keys), self.widths))
        _expect(projections, [_floats(queries, sum(self.widths))] if len(projections) == 1 else parts)
        for cache in caches:
            _expect(cache.shape[:2], (BATCH, self.kv_heads))
        return [parts[0], *caches]


@dataclass(frozen=True, kw_only=True)
class LinearAttention(TokenMixer):
    """Values weighted by (elu(query) + 1) . (elu(key) + 1). Its cache is one state of a fixed size."""

    @property
    def cache_count(self) -> int:
        return 1 if self.cached else 0


@dataclass(frozen=True, kw_only=True)
class Attention(TokenMixer):
    """Values weighted by a softmax. Its caches are the keys and the values."""

    scale: float
    max_length: int
    window: int | None = None
    softcap: float | None = None
    pattern: Pattern | None = None
    bias: Bias | None = None
    padded_from: int | None = None
    """The model's own head size, if the projections pad each head with zeros."""

    @property
    def cache_count(self) -> int:
        return 2 if self.cached else 0

    def infer(self, layout: Type, *inputs: Type) -> list[Type]:
        if isinstance(self.pattern, Cross) and self.cached:  # the memory's keys and values are only read
            query, _, _ = inputs
            _expect(query, _floats(_tokens(layout), self.widths[0]))
            return [query]
        if isinstance(self.pattern, Longformer) and len(inputs) == 6:
            _expect(inputs[3:], inputs[:3])
            inputs = inputs[:3]
        return super().infer(layout, *inputs)


@dataclass(frozen=True)
class MLP(Op):
    """down(activate(up(x))), or down(activate(gate(x)) * up(x)). A part of `Experts`."""

    activate: Activate
    gate: Linear | None
    up: Linear
    down: Linear

    def infer(self, x: Type) -> list[Type]:
        hidden = self.up.infer(x)
        _expect((self.gate or self.up).infer(x), hidden)
        return self.down.infer(*hidden)


@dataclass(frozen=True)
class MoE(Op):
    """The weighted sum of the experts with the highest scores, and those experts' ids."""

    router: Linear
    experts: tuple[MLP, ...]
    top_k: int
    renormalize: bool

    def infer(self, x: Type) -> list[Type]:
        _expect(self.router.infer(x), [_floats(x.shape[0], len(self.experts))])
        _expect({expert.infer(x)[0] for expert in self.experts}, {x})
        return [x, indices(x.shape[0], self.top_k)]


@dataclass(frozen=True)
class ConcatIds(Op):
    """Matrices of ids side by side, as float32."""

    def infer(self, *ids: Type) -> list[Type]:
        _expect({(each.element, each.shape[0]) for each in ids}, {(Element.INDEX, ids[0].shape[0])})
        return [_floats(ids[0].shape[0], sum(int(each.shape[1]) for each in ids))]


@dataclass(frozen=True)
class FindToken(Op):
    """For each row, the position of its first token with this id, or 0. Without an id, with its highest."""

    id: int | None

    def infer(self, ids: Type, layout: Type) -> list[Type]:
        _expect(ids, indices(_tokens(layout)))
        return [indices(BATCH)]


@dataclass(frozen=True)
class Pool(Op):
    """One vector for each row of the batch. An empty row's vector is undefined.

    It leaves out the first `skip` tokens, or as many as a third input says, but never a row's last token.
    """

    kind: Pooling
    skip: int = 0

    def infer(self, x: Type, layout: Type, skips: Type | None = None) -> list[Type]:
        _expect([x, skips or indices(BATCH)], [_floats(_tokens(layout), x.shape[-1]), indices(BATCH)])
        return [_floats(BATCH, x.shape[-1])]


@dataclass(frozen=True)
class ClearEmpty(Op):
    """Zeros for each row of the batch that has no real token."""

    def infer(self, x: Type, layout: Type) -> list[Type]:
        _expect([x, layout.element], [_floats(BATCH, x.shape[-1]), Element.LAYOUT])
        return [x]


@dataclass(frozen=True)
class LinearActivate(Op):
    linear: Linear
    activate: Activate

    def infer(self, x: Type) -> list[Type]:
        return self.activate.infer(*self.linear.infer(x))


@dataclass(frozen=True)
class AddNorm(Op):
    """The sum of two values, and the norm of that sum."""

    norm: Norm

    def infer(self, x: Type, y: Type) -> list[Type]:
        _expect(y, x)
        return [x, *self.norm.infer(x)]
