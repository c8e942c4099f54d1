"""Values, pointers and control flow. Running a Python function that uses them emits LLVM IR.

    for column, mask in vectors(width):
        y.store(column, x.load(column, mask) * 2.0, mask)

Python's own `for` and `if` run while the code is generated, so they unroll and specialise it. `loop` and
`when` run in the generated code. No operation is fused or reordered, so results are the same to the bit
wherever a piece of code is used.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir

from blockc.backends.native.isa import InstructionSet


@dataclass(frozen=True)
class Type:
    name: str
    size: int = field(repr=False)
    llvm: Any = field(repr=False, compare=False)
    numpy: str = field(repr=False)


F64 = Type("f64", 8, ir.DoubleType(), "float64")
F32 = Type("f32", 4, ir.FloatType(), "float32")
I64 = Type("i64", 8, ir.IntType(64), "int64")
I32 = Type("i32", 4, ir.IntType(32), "int32")
I16 = Type("i16", 2, ir.IntType(16), "int16")
I8 = Type("i8", 1, ir.IntType(8), "int8")
# These exist only in memory. A load widens them, and a store rounds to them.
F16 = Type("f16", 2, ir.HalfType(), "float16")
BF16 = Type("bf16", 2, ir.IntType(16), "uint16")
U8 = Type("u8", 1, ir.IntType(8), "uint8")

POINTER = ir.PointerType()
_FLOATS = (ir.FloatType, ir.DoubleType, ir.HalfType)


class BFloat(ir.Type):  # type: ignore[misc]
    """LLVM has this type, and llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


@dataclass(frozen=True)
class _Function:
    builder: Any
    isa: InstructionSet


_current: ContextVar[_Function] = ContextVar("function")


def builder() -> Any:
    return _current.get().builder


def target() -> InstructionSet:
    return _current.get().isa


@contextmanager
def function(module: Any, name: str, parameters: int, isa: InstructionSet) -> Iterator[list["Value"]]:
    """Its parameters and its result are 64-bit integers. At its end it returns 0."""
    defined = ir.Function(module, ir.FunctionType(I64.llvm, [I64.llvm] * parameters), name)
    defined.attributes.add("nounwind")
    variables, body = defined.append_basic_block(), defined.append_basic_block()
    ir.IRBuilder(variables).branch(body)
    token = _current.set(_Function(ir.IRBuilder(body), isa))
    try:
        yield [Value(x) for x in defined.args]
        if not builder().block.is_terminated:
            return_with(scalar(0))
    finally:
        _current.reset(token)


def _element(kind: Any) -> Any:
    return getattr(kind, "element", kind)


def _arithmetic(
    on_floats: str, on_integers: str, reflected: bool = False
) -> "Callable[[Value, Operand], Value]":
    def operate(self: "Value", other: "Operand") -> "Value":
        x, y = alike(other, self) if reflected else alike(self, other)
        return Value(getattr(builder(), on_floats if x.is_float else on_integers)(x.llvm, y.llvm))

    return operate


def _comparison(relation: str) -> "Callable[[Value, Operand], Value]":
    def compare(self: "Value", other: "Operand") -> "Value":
        x, y = alike(self, other)
        emit = builder().fcmp_ordered if x.is_float else builder().icmp_signed
        return Value(emit(relation, x.llvm, y.llvm))

    return compare


class Value:
    """A scalar or a vector. A scalar or a Python number that meets a vector is repeated in every lane."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm

    @property
    def lanes(self) -> int | None:
        return getattr(self.llvm.type, "count", None)

    @property
    def is_float(self) -> bool:
        return isinstance(_element(self.llvm.type), _FLOATS)

    @property
    def _bits(self) -> int:
        element = _element(self.llvm.type)
        return dict(zip(_FLOATS, (32, 64, 16), strict=True)).get(type(element)) or int(element.width)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", reflected=True)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__ = _arithmetic("fdiv", "")
    __rtruediv__ = _arithmetic("fdiv", "", reflected=True)
    # These three take integers as unsigned.
    __floordiv__ = _arithmetic("", "udiv")
    __mod__ = _arithmetic("", "urem")
    __rshift__ = _arithmetic("", "lshr")
    __lshift__ = _arithmetic("", "shl")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.llvm)) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return intrinsic("llvm.fabs", self) if self.is_float else maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use `when` or `where`")

    def to(self, kind: Type, signed: bool = True) -> "Value":
        """The same number in another type. A float becomes an integer by truncation."""
        grows = 8 * kind.size > self._bits
        if isinstance(kind.llvm, _FLOATS):
            how = ("fpext" if grows else "fptrunc") if self.is_float else "sitofp"
        else:
            how = "fptosi" if self.is_float else ("sext" if signed else "zext") if grows else "trunc"
        return Value(getattr(builder(), how)(self.llvm, _shaped(kind, self.lanes)))

    def view(self, kind: Type) -> "Value":
        """The same bits as another type."""
        lanes = self.lanes and self.lanes * self._bits // (8 * kind.size)
        return Value(builder().bitcast(self.llvm, _shaped(kind, lanes)))

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes of `other` are numbered after this vector's."""
        second = self if other is None else other
        return Value(builder().shuffle_vector(self.llvm, second.llvm, _shaped(I32, len(lanes))(list(lanes))))

    def first_lane(self) -> "Value":
        return Value(builder().extract_element(self.llvm, I32.llvm(0)))


Operand = Value | int | float
Index = Value | int
Mask = Value | None
"""The lanes to touch. None stands for all."""


def _shaped(kind: Type, lanes: int | None) -> Any:
    return ir.VectorType(kind.llvm, lanes) if lanes else kind.llvm


def scalar(x: Operand) -> Value:
    """A Python number becomes an int64 or an fp32."""
    return x if isinstance(x, Value) else Value(F32.llvm(x) if isinstance(x, float) else I64.llvm(x))


def splat(x: Operand, lanes: int | None = None) -> Value:
    x = scalar(x)
    if x.lanes:
        return x
    lanes = lanes or target().lanes
    one = builder().insert_element(ir.VectorType(x.llvm.type, 1)(ir.Undefined), x.llvm, I32.llvm(0))
    return Value(one).shuffle([0] * lanes)


def alike(*operands: Operand) -> list[Value]:
    """Python numbers take the type of the values, and scalars the lanes of any vector."""
    given = [x for x in operands if isinstance(x, Value)] or [scalar(operands[0])]
    element = _element(given[0].llvm.type)
    if any(_element(x.llvm.type) != element for x in given):
        raise TypeError(f"operands of different types: {', '.join(str(x.llvm.type) for x in given)}")
    number = float if given[0].is_float else int
    values = [x if isinstance(x, Value) else Value(element(number(x))) for x in operands]
    lanes = max(x.lanes or 0 for x in given)
    return [splat(x, lanes) for x in values] if lanes else values


def call(name: str, result: Any, *arguments: Any) -> Value:
    """A function of LLVM or of the C library. The arguments are `Value`s or llvmlite's own."""
    given = [x.llvm if isinstance(x, Value) else x for x in arguments]
    module = builder().module
    signature = ir.FunctionType(result, [x.type for x in given])
    return Value(builder().call(module.globals.get(name) or ir.Function(module, signature, name), given))


def call_at(address: Value, *arguments: "Index | Pointer") -> Value:
    """Another generated function."""
    given = [x.address if isinstance(x, Pointer) else scalar(x) for x in arguments]
    kind = ir.FunctionType(I64.llvm, [I64.llvm] * len(given)).as_pointer()
    return Value(builder().call(builder().inttoptr(address.llvm, kind), [x.llvm for x in given]))


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if hasattr(kind, "count") else kind.intrinsic_name


def intrinsic(name: str, *operands: Operand) -> Value:
    """One whose operands and result all have one type."""
    values = alike(*operands)
    kind = values[0].llvm.type
    return call(f"{name}.{_suffix(kind)}", kind, *values)


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """x * y + z, rounded once."""
    return intrinsic("llvm.fma", x, y, z)


def sqrt(x: Value) -> Value:
    return intrinsic("llvm.sqrt", x)


def where(condition: Mask, x: Operand, y: Operand) -> Value:
    first, second = alike(x, y)
    if condition is None:
        return first
    if condition.lanes:
        first, second = splat(first, condition.lanes), splat(second, condition.lanes)
    return Value(builder().select(condition.llvm, first.llvm, second.llvm))


def maximum(x: Operand, y: Operand) -> Value:
    """If either is NaN, the result is x."""
    x, y = alike(x, y)
    return where(y > x, y, x)


def minimum(x: Operand, y: Operand) -> Value:
    """If either is NaN, the result is x."""
    x, y = alike(x, y)
    return where(y < x, y, x)


def unsigned_maximum(x: Value, y: Value) -> Value:
    return intrinsic("llvm.umax", x, y)


def ceil_div(x: Value, y: Index) -> Value:
    return (x + y - 1) // y


def lane_numbers(first: Index = 0) -> Value:
    """first, first + 1 and so on, in int32."""
    lanes = target().lanes
    return Value(_shaped(I32, lanes)(list(range(lanes)))) + scalar(first).to(I32)


def lanes_below(count: Index) -> Value:
    return lane_numbers() < scalar(count).to(I32)


def across_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """The reduction of a vector, in every lane."""
    lanes = distance = x.lanes or 1
    while distance := distance // 2:
        x = combine(x, x.shuffle([lane ^ distance for lane in range(lanes)]))
    return x


class Pointer:
    """Offsets count elements of its type. Indexing reads or writes a scalar."""

    def __init__(self, llvm: Any, kind: Type) -> None:
        self.llvm = llvm
        self.type = kind

    @staticmethod
    def at(address: Value, kind: Type) -> "Pointer":
        return Pointer(builder().inttoptr(address.llvm, POINTER), kind)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.llvm, I64.llvm))

    def view(self, kind: Type) -> "Pointer":
        return Pointer(self.llvm, kind)

    def __add__(self, offset: Index) -> "Pointer":
        return Pointer(
            builder().gep(self.llvm, [scalar(offset).llvm], source_etype=self.type.llvm), self.type
        )

    def __getitem__(self, offset: Index) -> Value:
        return self._widened(Value(builder().load((self + offset).llvm, typ=self.type.llvm, align=1)))

    def __setitem__(self, offset: Index, x: Operand) -> None:
        self.store(offset, x if isinstance(x, Value) else Value(self.type.llvm(x)))

    def load(self, offset: Index = 0, mask: Mask = None, lanes: int | None = None) -> Value:
        """A vector. Lanes outside the mask are not read, and come as zeros."""
        kind = _shaped(self.type, lanes or target().lanes)
        place = (self + offset).llvm
        if mask is None:
            return self._widened(Value(builder().load(place, typ=kind, align=1)))
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        return self._widened(call(name, kind, place, I32.llvm(1), mask, kind(None)))

    def gather(self, offsets: Value, mask: Value) -> Value:
        kind = _shaped(self.type, offsets.lanes)
        addresses = offsets * self.type.size + self.address
        places = builder().inttoptr(addresses.llvm, ir.VectorType(POINTER, kind.count))
        name = f"llvm.masked.gather.{_suffix(kind)}.v{kind.count}p0"
        return call(name, kind, places, I32.llvm(1), mask, kind(None))

    def store(self, offset: Index, x: Value, mask: Mask = None) -> None:
        x = to_bf16(x) if self.type is BF16 else x
        if _element(x.llvm.type) != self.type.llvm:
            raise TypeError(f"{x.llvm.type} cannot be stored as {self.type.name}")
        place = (self + offset).llvm
        if mask is None:
            builder().store(x.llvm, place, align=1)
        else:
            call(f"llvm.masked.store.{_suffix(x.llvm.type)}.p0", ir.VoidType(), x, place, I32.llvm(1), mask)

    def _widened(self, x: Value) -> Value:
        if self.type is BF16:
            return (x.to(I32, signed=False) << 16).view(F32)
        if self.type is U8:
            return x.to(I32, signed=False)
        return x.to(F32) if self.type is F16 else x


def to_bf16(x: Value) -> Value:
    """The bits of the nearest bf16 number, as int16."""
    if target().has_bf16 and x.lanes == 16:
        rounded = call("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), 16), x)
        return Value(builder().bitcast(rounded.llvm, _shaped(I16, 16)))
    bits = x.view(I32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)


class Variable:
    """A value that a `loop` or a `when` changes. LLVM keeps it in a register."""

    def __init__(self, initial: Operand) -> None:
        initial = scalar(initial)
        with builder().goto_entry_block():
            self._place = builder().alloca(initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._place))

    @value.setter
    def value(self, x: Value) -> None:
        builder().store(x.llvm, self._place)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.llvm):
        yield


def either(condition: Value) -> Iterator[bool]:
    """Generates the caller's loop body twice: for a true condition, and for a false one."""
    with builder().if_else(condition.llvm) as branches:
        for holds, branch in zip((True, False), branches, strict=True):
            with branch:
                yield holds


@contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    emit = builder()
    test, body, end = (emit.append_basic_block() for _ in range(3))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().llvm, body, end)
    emit.position_at_end(body)
    yield
    emit.branch(test)
    emit.position_at_end(end)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    counter = Variable(start)
    with as_long_as(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def unrolled(count: Value, factor: int) -> Iterator[Value]:
    """Like `loop(0, count)`, with fewer instructions spent on counting."""
    whole = count - count % factor if factor > 1 else 0
    for first in loop(0, whole, factor) if factor > 1 else ():
        yield from (first + offset for offset in range(factor))
    yield from loop(whole, count)


def return_with(result: Value) -> None:
    builder().ret(result.llvm)


def return_if(condition: Value, result: Index = 0) -> None:
    with when(condition):
        return_with(scalar(result))


def vectors(width: int) -> Iterator[tuple[Index, Mask]]:
    """The offset of each vector of a row, with a mask for a last one that is not full."""
    lanes = target().lanes
    whole = width - width % lanes
    if whole:
        yield from ((offset, None) for offset in loop(0, whole, lanes))
    if whole < width:
        yield whole, lanes_below(width - whole)


def reduce_row(
    width: int, initial: Value, combine: Callable[[Value, Value], Value], term: Callable[[Index, Mask], Value]
) -> Value:
    """Combines the terms of all a row's vectors, into every lane. Four chains run side by side."""
    lanes = target().lanes
    whole = width - width % (4 * lanes)
    chains = [Variable(splat(initial)) for _ in range(4 if whole else 1)]
    for offset in loop(0, whole, 4 * lanes) if whole else ():
        for at, chain in enumerate(chains):
            chain.value = combine(chain.value, term(offset + at * lanes, None))
    partial = [chain.value for chain in chains]
    total = combine(combine(*partial[:2]), combine(*partial[2:])) if whole else partial[0]
    for start in range(whole, width, lanes):
        mask = lanes_below(width - start) if start + lanes > width else None
        total = where(mask, combine(total, term(start, mask)), total)
    return across_lanes(combine, total)


def sum_row(width: int, term: Callable[[Index, Mask], Value]) -> Value:
    return reduce_row(width, scalar(0.0), Value.__add__, term)
