"""The IR's operators. Each states what is computed and types its results; none says how.

Between `Pack` and `Unpack`, activations are matrices with one row per token slot. Only the
operators that take an arrangement know which row of the batch a slot belongs to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from blockc.errors import CompilerBug
from blockc.frontend.weights import Weight
from blockc.spec.model import Nonlinearity, NormKind, Pairs, Pooling, Sparse

BATCH, SEQUENCE, MEMORY, READS = "batch", "sequence", "memory", "reads"


class Element(StrEnum):
    FLOAT = "float"
    INDEX = "index"
    LAYOUT = "arrangement"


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


def _layout(slots: str, axis: int | str) -> Type:
    """Its shape is the axis of its slots, that of the caller's tokens, and that of the keys' slots."""
    return Type(Element.LAYOUT, (slots, axis, slots))


def _slots(layout: Type) -> int | str:
    _expect(layout.element, Element.LAYOUT)
    return layout.shape[0]


class Op:
    """Subclasses are frozen dataclasses."""

    infer: Callable[..., list[Type]]
    """The types of the results, given those of the inputs. Raises if they do not fit."""


@dataclass(frozen=True)
class LayoutFromMask(Op):
    """From the attention mask, where each real token goes.

    Unpacked, every row keeps its length and its real tokens move left. Packed, only real tokens get a slot.
    """

    packed: bool = False

    def infer(self, mask: Type) -> list[Type]:
        axis, slots = mask.shape[-1], "tokens" if self.packed else "slots"
        _expect(mask, Type(Element.INDEX, (BATCH, axis)))
        return [_layout(slots if axis == SEQUENCE else f"{axis}_{slots}", axis)]


@dataclass(frozen=True)
class Attach(Op):
    """An arrangement with what some attention needs beside it: a mask, global marks, or a memory."""

    def infer(self, layout: Type, extra: Type) -> list[Type]:
        keys = extra if extra.element is Element.LAYOUT else layout
        return [Type(Element.LAYOUT, (*layout.shape[:2], _slots(keys)))]


@dataclass(frozen=True)
class DecodeLayout(Op):
    """The arrangement of unpadded tokens that follow, in each row, some number of cached ones."""

    def infer(self, tokens: Type, past_lengths: Type) -> list[Type]:
        _expect(
            [tokens, past_lengths], [Type(Element.INDEX, (BATCH, SEQUENCE)), Type(Element.INDEX, (BATCH,))]
        )
        return [_layout(f"{BATCH}*{SEQUENCE}", SEQUENCE)]


@dataclass(frozen=True)
class PackedLayout(Op):
    """The arrangement of packed tokens as the caller states it, so that no shape depends on a value."""

    def infer(self, *parts: Type) -> list[Type]:
        slots, axis = str(parts[2].shape[0]), parts[-1].shape[0]
        _expect(parts, tuple(Type(Element.INDEX, (size,)) for size in (*[BATCH] * 2, *[slots] * 3, axis)))
        return [_layout(slots, axis)]


@dataclass(frozen=True)
class Select(Op):
    """The slots that the caller reads."""

    def infer(self, x: Type, slots: Type) -> list[Type]:
        _expect(slots, Type(Element.INDEX, (READS,)))
        return [Type(x.element, (READS, *x.shape[1:]))]


@dataclass(frozen=True)
class Narrow(Op):
    """The arrangement of each row's first or last token, and their slots in the old one.

    If the switch holds 1, it keeps every token.
    """

    last: bool

    def infer(self, layout: Type, switch: Type) -> list[Type]:
        _expect(switch, Type(Element.INDEX, (1,)))
        return [_layout(READS, layout.shape[1]), Type(Element.INDEX, (READS,))]


@dataclass(frozen=True)
class Pack(Op):
    """An input's real tokens, in their slots. What the padding held goes no further."""

    def infer(self, x: Type, layout: Type) -> list[Type]:
        _expect(x.shape[:2], (BATCH, layout.shape[1]))
        return [Type(x.element, (_slots(layout), *x.shape[2:]))]


@dataclass(frozen=True)
class Unpack(Op):
    """Tokens back where the caller had them, with zeros at the padding."""

    def infer(self, x: Type, layout: Type) -> list[Type]:
        _expect(x, _floats(_slots(layout), x.shape[-1]))
        return [_floats(BATCH, layout.shape[1], x.shape[-1])]


@dataclass(frozen=True)
class Positions(Op):
    """For each slot, the number of real tokens before it in its row."""

    def infer(self, layout: Type) -> list[Type]:
        return [Type(Element.INDEX, (_slots(layout),))]


@dataclass(frozen=True)
class RowsToTokens(Op):
    """For each slot, the number that its row has."""

    def infer(self, numbers: Type, layout: Type) -> list[Type]:
        _expect(numbers, Type(Element.INDEX, (BATCH,)))
        return [Type(Element.INDEX, (_slots(layout),))]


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
    """An image's patches, row by row and projected, after any class token; and a mask with no padding."""

    size: int
    projection: Linear
    class_token: Weight | None

    def infer(self, pixels: Type) -> list[Type]:
        width, inputs = self.projection.weight.shape
        _expect(pixels.shape[:2], (BATCH, inputs // self.size**2))
        return [_floats(BATCH, SEQUENCE, width), Type(Element.INDEX, (BATCH, SEQUENCE))]


@dataclass(frozen=True)
class Split(Op):
    def infer(self, x: Type) -> list[Type]:
        return 2 * [_floats(x.shape[0], int(x.shape[1]) // 2)]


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
class SoftCap(_Elementwise):
    """cap * tanh(x / cap)."""

    cap: float


@dataclass(frozen=True)
class Output(_Elementwise):
    """The value as it is, in the type that callers get."""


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
    """The norm of each head by itself."""

    norm: Norm

    def infer(self, x: Type) -> list[Type]:
        _expect(int(x.shape[-1]) % self.norm.gain.shape[0], 0)
        return [x]


@dataclass(frozen=True)
class RoPE(Op):
    """Turns the first channels of each head, in pairs, by the slot's position. A part of `Attention`."""

    cos: Weight
    sin: Weight
    pairs: Pairs

    @property
    def size(self) -> int:
        return 2 * self.cos.shape[1]


@dataclass(frozen=True)
class Cache:
    """What a layer keeps of a row's earlier tokens, or of its memory, from one call to the next."""

    layer: int
    capacity: int | None
    """None if each caller chooses."""


class Keys(StrEnum):
    """Where an attention's keys come from, and what besides the operator hides some of them."""

    OWN = "own"
    MASKED = "masked"
    """The row's own, under the call's mask, which is attached to the arrangement."""
    MEMORY = "memory"
    """The attached memory's. If it is empty, the result is zeros."""
    CHOSEN = "chosen"
    """Those that a rule has laid out for a kernel."""


@dataclass(frozen=True, kw_only=True)
class TokenMixer(Op):
    """Mixes the real tokens of each row. Consecutive query heads share a key head.

    After the arrangement it takes the query, key and value: as three matrices, or side by side in one.
    """

    heads: int
    kv_heads: int
    head_size: int
    causal: bool
    rotate: RoPE | None = None
    """Applies to the query and the key."""
    cache: Cache | None = None
    """The new tokens join it, and all of it is mixed."""

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the query, the key and the value."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    @property
    def key_heads(self) -> list[int]:
        """For each query head, the key head that it reads."""
        return [head * self.kv_heads // self.heads for head in range(self.heads)]

    def infer(self, layout: Type, *projections: Type) -> list[Type]:
        slots, keys = _slots(layout), layout.shape[2]
        parts = list(map(_floats, (slots, keys, keys), self.widths))
        _expect(list(projections), [_floats(slots, sum(self.widths))] if len(projections) == 1 else parts)
        return parts[:1]


@dataclass(frozen=True, kw_only=True)
class LinearAttention(TokenMixer):
    """Values weighted by (elu(query) + 1) . (elu(key) + 1). Its cache is a state of a fixed size."""


@dataclass(frozen=True, kw_only=True)
class Attention(TokenMixer):
    """Values weighted by a softmax."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    slopes: Weight | None = None
    """ALiBi: times the distance, it is added to each head's scores, after any cap."""
    keys: Keys = Keys.OWN
    global_tokens: int | None = None
    """The most in a row. Their marks are attached, and three more matrices may follow for their queries."""
    sparse: Sparse | None = None
    longest: int = 0
    """The most tokens in a row."""
    padded_from: int | None = None
    """The model's own head size, if the projections pad each head with zeros."""

    @property
    def sees_its_row(self) -> bool:
        """Whether causality and the window alone say which keys a query sees."""
        return self.keys is Keys.OWN and not (self.global_tokens or self.sparse)

    def infer(self, layout: Type, *projections: Type) -> list[Type]:
        if self.keys is Keys.MEMORY and self.cache:
            _expect(projections, (_floats(_slots(layout), self.widths[0]),))
            return list(projections)
        if self.global_tokens and len(projections) == 6:
            _expect(projections[3:], projections[:3])
        return super().infer(layout, *(projections[:3] if self.global_tokens else projections))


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
    """The weighted sum of the networks with the highest scores, and which ones those are."""

    router: Linear
    networks: tuple[MLP, ...]
    top_k: int
    renormalize: bool

    def infer(self, x: Type) -> list[Type]:
        _expect(self.router.infer(x), [_floats(x.shape[0], len(self.networks))])
        _expect({network.infer(x)[0] for network in self.networks}, {x})
        return [x, Type(Element.INDEX, (x.shape[0], self.top_k))]


@dataclass(frozen=True)
class ConcatIds(Op):
    """Matrices of ids side by side, in the type that callers get."""

    def infer(self, *ids: Type) -> list[Type]:
        _expect({(each.element, each.shape[0]) for each in ids}, {(Element.INDEX, ids[0].shape[0])})
        return [_floats(ids[0].shape[0], sum(int(each.shape[1]) for each in ids))]


@dataclass(frozen=True)
class Pool(Op):
    """One vector for each row of the batch. That of a row with no real token means nothing."""

    kind: Pooling

    def infer(self, x: Type, layout: Type) -> list[Type]:
        _expect(x, _floats(_slots(layout), x.shape[-1]))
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
