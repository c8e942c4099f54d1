"""What the generator needs to know of a CPU. Every tile's size follows from this."""

import ctypes
import mmap
import sys
from dataclasses import dataclass
from functools import cache

from blockc.backends.plans import SYSTEM
from blockc.errors import MachineError, listing, not_installed

_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
_REMEDY = "compile with --target cpu"


@dataclass(frozen=True)
class InstructionSet:
    lanes: int
    """The fp32 numbers in a vector register."""
    has_vnni: bool = False
    """Whether one instruction adds four products of bytes to each lane."""
    has_bf16: bool = False
    """Whether one instruction adds two products of bf16 numbers to each lane."""

    @property
    def is_avx512(self) -> bool:
        return self.lanes == 16

    @property
    def registers(self) -> int:
        return 32 if self.is_avx512 else 16

    @property
    def panel_vectors(self) -> int:
        """The vectors across a product's tile. Six rows of them fill three quarters of the registers."""
        return self.registers // 8

    @property
    def panel(self) -> int:
        """The outputs that a product computes at once."""
        return self.panel_vectors * self.lanes

    @property
    def features(self) -> tuple[str, ...]:
        """By LLVM's names."""
        names = [*_AVX2, *(_AVX512 if self.is_avx512 else ())]
        names += ["avx512vnni" if self.is_avx512 else "avxvnni"] if self.has_vnni else []
        return (*names, "avx512bf16") if self.has_bf16 else tuple(names)

    def __str__(self) -> str:
        names = ["AVX-512" if self.is_avx512 else "AVX2"]
        return " ".join(names + ["VNNI"] * self.has_vnni + ["BF16"] * self.has_bf16)


VARIANTS = (
    InstructionSet(16, has_vnni=True, has_bf16=True),
    InstructionSet(16, has_vnni=True),
    InstructionSet(16),
    InstructionSet(8, has_vnni=True),
    InstructionSet(8),
)
"""The fastest first."""


@cache
def host_features() -> frozenset[str]:
    try:
        from llvmlite import binding
    except ModuleNotFoundError as error:
        raise not_installed(error) from None
    return frozenset(name for name, is_there in binding.get_host_cpu_features().items() if is_there)


@cache
def may_generate_code() -> bool:
    """A service that is hardened with MemoryDenyWriteExecute may not, and LLVM would not notice."""
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        return not ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)


def runnable_variants() -> list[InstructionSet]:
    """Raises `MachineError` if there is none."""
    if sys.platform != "linux" or not SYSTEM.endswith("x86_64"):
        raise MachineError(f"`native` needs Linux on x86-64, and this machine is {SYSTEM}", _REMEDY)
    if lacking := [name for name in _AVX2 if name not in host_features()]:
        raise MachineError(f"`native` needs instructions that this CPU lacks: {listing(lacking)}", _REMEDY)
    if not may_generate_code():
        raise MachineError(
            "`native` generates code, and this process may not make memory executable", _REMEDY
        )
    return [each for each in VARIANTS if host_features().issuperset(each.features)]


def this_cpu() -> InstructionSet:
    return runnable_variants()[0]
