"""Runs a Triton kernel on the CPU, in a process that may also compile it."""

import threading
from functools import cache

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction, _patch_lang

_patching = threading.RLock()  # the interpreter rewires `triton.language` while it runs


@cache
def _interpreted(function):
    return InterpretedFunction(function)


def interpret(kernel, grid, *arguments, **constants):
    with _patching, pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(JITFunction, "__call__", lambda self, *x, **y: _interpreted(self.fn).rewrite()(*x, **y))
        for_the_standard_library = _patch_lang(tl.zeros.fn)
        try:
            with torch._C.DisableTorchFunction():
                _interpreted(kernel.fn)[grid](*arguments, **constants)
        finally:
            for_the_standard_library.restore()


class Interpreted:
    """In place of `wrap_triton`. The interpreter has no arithmetic in bf16, so that goes as fp32."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        def launch(*arguments, **constants):
            widened = (x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in arguments)
            interpret(self._kernel, grid, *widened, **constants)

        return launch
