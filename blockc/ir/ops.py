"""The IR's operators. Each states what is computed and types its results; none says how.

Between `Pack` and `Unpack`, activations are matrices with one row per token slot. Only the
operators that take an arrangement know which row of the batch a slot belongs to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from blockc.errors import CompilerBug
from blockc.spec.model import Nonlinearity, NormKind, Pairs, Pooling
from blockc.weights import Weight

BATCH, SEQUENCE, READS = "batch", "sequence", "reads"


class Element(StrEnum):
    FLOAT = "float"
    INDEX = "index"
    ARRANGEMENT = "arrangement"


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


def _slots(arrangement: Type) -> int | str:
    _expect(arrangement.element, Element.ARRANGEMENT)
    return arrangement.shape[0]


class Op:
    """Subclasses are frozen dataclasses."""

    infer: Callable[..., list[Type]]
    """The types of the results, given those of the inputs. Raises if they do not fit."""


@dataclass(frozen=True)
class Arrange(Op):
    """From the attention mask, where each real token goes.

    Unpacked, every row keeps its length and its real tokens move left. Packed, only real tokens get a slot.
    """

    packed: bool = False

    def infer(self, mask: Type) -> list[Type]:
        _expect(mask, Type(Element.INDEX, (BATCH, SEQUENCE)))
        return [Type(Element.ARRANGEMENT, ("tokens" if self.packed else "slots",))]


@dataclass(frozen=True)
class Resume(Op):
    """The arrangement of unpadded tokens that follow, in each row, some number of cached ones."""

    def infer(self, tokens: Type, past_lengths: Type) -> list[Type]:
        _expect(
            [tokens, past_lengths], [Type(Element.INDEX, (BATCH, SEQUENCE)), Type(Element.INDEX, (BATCH,))]
        )
        return [Type(Element.ARRANGEMENT, ("tokens",))]


@dataclass(frozen=True)
class Select(Op):
    """The slots that the caller reads."""

    def infer(self, x: Type, slots: Type) -> list[Type]:
        _expect([x, slots], [_floats(x.shape[0], x.shape[-1]), Type(Element.INDEX, (READS,))])
        return [_floats(READS, x.shape[-1])]


@dataclass(frozen=True)
class Pack(Op):
    """An input's real tokens, in their slots. What the padding held goes no further."""

    def infer(self, x: Type, arrangement: Type) -> list[Type]:
        _expect(x.shape[:2], (BATCH, SEQUENCE))
        return [Type(x.element, (_slots(arrangement), *x.shape[2:]))]


@dataclass(frozen=True)
class Unpack(Op):
    """Tokens back where the caller had them, with zeros at the padding."""

    def infer(self, x: Type, arrangement: Type) -> list[Type]:
        _expect(x, _floats(_slots(arrangement), x.shape[-1]))
        return [_floats(BATCH, SEQUENCE, x.shape[-1])]


@dataclass(frozen=True)
class Positions(Op):
    """For each slot, the number of real tokens before it in its row."""

    def infer(self, arrangement: Type) -> list[Type]:
        return [Type(Element.INDEX, (_slots(arrangement),))]


@dataclass(frozen=True)
class Lookup(Op):
    table: Weight

    def infer(self, ids: Type) -> list[Type]:
        _expect(ids.element, Element.INDEX)
        return [_floats(*ids.shape, self.table.shape[1])]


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
class UnitLength(_Elementwise):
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
class Rotate(Op):
    """Turns the first channels of each head, in pairs, by the slot's position. A part of `Attention`."""

    cos: Weight
    sin: Weight
    pairs: Pairs

    @property
    def size(self) -> int:
        return 2 * self.cos.shape[1]


@dataclass(frozen=True)
class Cache:
    """The keys and values of a row's earlier tokens, which last from one call to the next."""

    layer: int
    capacity: int | None
    """None if each caller chooses."""


@dataclass(frozen=True)
class Attention(Op):
    """Softmax attention among the real tokens of each row. Consecutive query heads share a key head.

    After the arrangement it takes the query, key and value: as three matrices, or side by side in one.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool
    window: int | None
    softcap: float | None = None
    slopes: Weight | None = None
    """ALiBi: times the distance, it is added to each head's scores, after any cap."""
    rotate: Rotate | None = None
    """Applies to the query and the key."""
    cache: Cache | None = None
    """The new keys and values are appended to it, and attention is over all of it."""
    padded_from: int | None = None
    """The model's own head size, if the projections pad each head with zeros."""

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the query, the key and the value."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    def infer(self, arrangement: Type, *projections: Type) -> list[Type]:
        slots = _slots(arrangement)
        widths = (sum(self.widths),) if len(projections) == 1 else self.widths
        _expect(list(projections), [_floats(slots, width) for width in widths])
        return [_floats(slots, self.widths[0])]


@dataclass(frozen=True)
class Pool(Op):
    """One vector for each row of the batch. That of a row with no real token means nothing."""

    kind: Pooling

    def infer(self, x: Type, arrangement: Type) -> list[Type]:
        _expect(x, _floats(_slots(arrangement), x.shape[-1]))
        return [_floats(BATCH, x.shape[-1])]


@dataclass(frozen=True)
class ClearEmpty(Op):
    """Zeros for each row of the batch that has no real token."""

    def infer(self, x: Type, arrangement: Type) -> list[Type]:
        _expect([x, arrangement.element], [_floats(BATCH, x.shape[-1]), Element.ARRANGEMENT])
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
