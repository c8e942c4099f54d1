import ctypes
import math
import mmap

import numpy as np
import pytest

from blockc import MachineError
from blockc.backends import BACKENDS, best_backend
from blockc.backends.native import isa as instruction_sets
from blockc.backends.native import ports, workspace
from blockc.backends.native.memory import Arena
from blockc.driver import compile as stages

_NO_ACCESS = 0


@pytest.fixture(autouse=True)
def _with_the_real_default(_isolated, monkeypatch):
    try:
        BACKENDS["native"].require_device("cpu")
    except MachineError as error:
        pytest.skip(error.problems[0].cause)
    monkeypatch.setattr(stages, "best_backend", lambda spec, _, *others: best_backend(spec, "cpu", *others))


@pytest.fixture(params=instruction_sets.VARIANTS, ids=str)
def isa(request, monkeypatch):
    """Generates code for each instruction set that this CPU can execute."""
    if request.param not in instruction_sets.runnable_variants():
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setattr(instruction_sets, "this_cpu", lambda: request.param)
    return request.param


def guarded(shape, dtype, at_the_end):
    """An array that touches a page whose use ends the process."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inner):
        assert not ctypes.CDLL(None).mprotect(
            ctypes.c_void_p(pages.ctypes.data + offset), mmap.PAGESIZE, _NO_ACCESS
        )
    start = mmap.PAGESIZE + (inner - size if at_the_end else 0)
    return pages[start : start + size].view(dtype).reshape(shape)


@pytest.fixture
def guard_pages(monkeypatch):
    """Call it, and every weight, buffer, cache, input and output gets a guard page at one end."""
    checked = ports.checked_inputs

    def install(at_the_end):
        def copy(x):
            own = guarded(x.shape, x.dtype, at_the_end)
            own[...] = x
            return own

        def guarded_inputs(*arguments):
            arrays, sizes = checked(*arguments)
            return {name: copy(x) for name, x in arrays.items()}, sizes

        monkeypatch.setattr(Arena, "take", lambda _, shape, dtype: guarded(shape, dtype, at_the_end))
        monkeypatch.setattr(workspace, "_HEADROOM", 1)
        monkeypatch.setattr(ports, "checked_inputs", guarded_inputs)
        monkeypatch.setattr(ports, "empty", lambda shape, dtype: guarded(shape, dtype, at_the_end))

    return install
