"""Compiles the sampling kernels ahead of time, so that a service needs the driver and no Triton."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from blockc.backends.cuda.sampler_format import StoredKernel, StoredSampler
from blockc.bundle.manifest import SAMPLER

_OLDEST_ARCHITECTURE = 75
_PTX_VERSION = 80
"""CUDA 12.0's, so that a driver older than Triton's own tools can load it."""
_WARP = 32
_SIGNATURE = {
    "logits": "*fp32",
    "draws": "*fp64",
    "weights": "*i64",
    "chosen": "*i64",
    "vocab": "i32",
    "TILE": "constexpr",
}


class Tiling(NamedTuple):
    tile: int
    warps: int
    splits_rows: bool


KERNELS = {
    "find_likeliest": Tiling(8192, 16, splits_rows=False),
    "weigh": Tiling(1024, 4, splits_rows=True),
    "draw": Tiling(4096, 16, splits_rows=False),
}
"""In the order of their launch."""


def write_sampler(folder: Path) -> bool:
    """Returns False if Triton is not installed. The bundle's summary and `load` then say what that costs."""
    if not find_spec("triton"):
        return False
    (folder / SAMPLER).write_text(compile_sampler().model_dump_json(), encoding="utf-8")
    return True


@cache
def compile_sampler() -> StoredSampler:
    return StoredSampler(kernels=tuple(_compile(name, *tiling) for name, tiling in KERNELS.items()))


def _compile(name: str, tile: int, warps: int, splits_rows: bool) -> StoredKernel:
    import triton
    from triton.backends.compiler import GPUTarget

    from blockc.backends.cuda import sampling_kernels

    compiled = triton.compile(
        triton.compiler.ASTSource(getattr(sampling_kernels, name), _SIGNATURE, {"TILE": tile}),
        GPUTarget("cuda", _OLDEST_ARCHITECTURE, _WARP),
        {"num_warps": warps, "ptx_version": _PTX_VERSION},
    )
    # Line information would put this machine's paths into the bundle.
    code = compiled.asm["ptx"].partition("\t.file")[0]
    ptx = re.sub(r"(?m)^\s*\.loc\s.*\n|\s*//.*$", "", code)
    return StoredKernel(
        name=name,
        ptx=ptx,
        threads=warps * _WARP,
        shared_bytes=compiled.metadata.shared,
        parameters=len(set(re.findall(rf"\b{name}_param_\d+", ptx))),
        tokens_per_block=tile if splits_rows else None,
    )
