"""Operations that are one instruction on some CPUs, and a few on the others."""

from collections.abc import Sequence

from llvmlite import binding, ir

from blockc.backends.native.codegen.language import (
    I8,
    I16,
    I32,
    I64,
    BFloat,
    Index,
    Pointer,
    Type,
    Value,
    builder,
    call,
    scalar,
    splat,
    target,
    where,
)

CACHE_LINE = 64
_READ, _INTO_L1, _DATA = 0, 3, 1


def _x86(on_avx2: str, on_avx512: str, result: Type, *operands: Value) -> Value:
    name = f"avx512.{on_avx512}.512" if target().is_avx512 else f"avx2.{on_avx2}"
    return call(f"llvm.x86.{name}", ir.VectorType(result.llvm, 4 * target().lanes // result.size), *operands)


def dot_bytes(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each int32 lane the products of its four bytes. Without VNNI, each pair must fit in int16."""
    if not target().has_vnni:
        return total + dot_shorts(dot_byte_pairs(unsigned, signed), splat(0x10001).to(I32))
    kind = I8 if binding.llvm_version_info[0] >= 22 else I32
    name = f"llvm.x86.avx512.vpdpbusd.{32 * target().lanes}"
    return call(name, total.llvm.type, total, unsigned.view(kind), signed.view(kind))


def dot_byte_pairs(unsigned: Value, signed: Value) -> Value:
    """In each int16 lane, the sum of the products of its two bytes. It saturates."""
    return _x86("pmadd.ub.sw", "pmaddubs.w", I16, unsigned.view(I8), signed.view(I8))


def dot_shorts(x: Value, y: Value) -> Value:
    """In each int32 lane, the sum of the products of its two halves."""
    return _x86("pmadd.wd", "pmaddw.d", I32, x.view(I16), y.view(I16))


def with_signs_of(x: Value, signs: Value) -> Value:
    """Negates the bytes of x where `signs` has negative ones. Where it has zeros, the result is undefined."""
    x, signs = x.view(I8), signs.view(I8)
    return where(signs < 0, -x, x) if target().is_avx512 else _x86("psign.b", "", I8, x, signs)


def dot_bf16(total: Value, x: Value, y: Value) -> Value:
    """Adds to each fp32 lane the products of the two bf16 numbers in the int32 lanes of x and y."""
    pairs = (builder().bitcast(each.llvm, ir.VectorType(BFloat(), 32)) for each in (x, y))
    return call("llvm.x86.avx512bf16.dpbf16ps.512", total.llvm.type, total, *pairs)


def nearest_integer(x: Value) -> Value:
    name = "avx512.mask.cvtps2dq.512" if target().is_avx512 else "avx.cvt.ps2dq.256"
    kind = ir.VectorType(I32.llvm, target().lanes)
    unmasked = (kind(None), I16.llvm(-1), I32.llvm(4)) if target().is_avx512 else ()
    return call(f"llvm.x86.{name}", kind, x, *unmasked)


def prefetch(place: Pointer) -> None:
    """Any address will do: a prefetch never faults."""
    call("llvm.prefetch.p0", ir.VoidType(), place.llvm, *map(I32.llvm, (_READ, _INTO_L1, _DATA)))


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Of a square: as many vectors as each has lanes. Each round interleaves the two halves."""
    lanes = len(rows)
    half = lanes // 2
    orders = [[first + at // 2 + lanes * (at % 2) for at in range(lanes)] for first in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [rows[at].shuffle(order, rows[at + half]) for at in range(half) for order in orders]
    return list(rows)


def cycles() -> Value:
    """A clock that ticks at the CPU's nominal frequency."""
    return call("llvm.readcyclecounter", I64.llvm)


def pause() -> None:
    call("llvm.x86.sse2.pause", ir.VoidType())


def atomic(operation: str, place: Pointer, x: Index) -> Value:
    """`add` or `xchg` on an int64. Returns what was there before."""
    return Value(builder().atomic_rmw(operation, place.llvm, scalar(x).llvm, "seq_cst"))


def load_acquire(place: Pointer) -> Value:
    return Value(builder().load_atomic(place.llvm, "acquire", 8, typ=I64.llvm))


def store_release(place: Pointer, x: Index) -> None:
    typed = builder().inttoptr(place.address.llvm, I64.llvm.as_pointer())
    builder().store_atomic(scalar(x).llvm, typed, "release", 8)
