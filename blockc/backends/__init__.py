"""One folder for each runtime, with all that is particular to it. No code outside tests a target's name."""

from typing import TYPE_CHECKING, NamedTuple

from blockc.backends.base import Backend
from blockc.backends.inductor import Inductor
from blockc.backends.native import Native
from blockc.backends.onnxruntime import OnnxRuntimeCpu, OnnxRuntimeCuda, StandardOnnx
from blockc.backends.tensorrt import TensorRT, TensorRTRtx
from blockc.devices import CPU, CUDA
from blockc.dtypes import FP8
from blockc.errors import BlockcError, InputError, MachineError, Problem, listing, suggest

if TYPE_CHECKING:
    from blockc.spec import Spec

BACKENDS: dict[str, Backend] = {
    each.name: each
    for each in (
        Native(),
        OnnxRuntimeCpu(),
        StandardOnnx(),
        TensorRT(),
        TensorRTRtx(),
        OnnxRuntimeCuda(),
        Inductor(),
    )
}
"""By their names as targets, and in order of preference."""


def get_backend(name: str, dtype: str | None = None, quantize: str | None = None) -> Backend:
    """The backend that a user names. It is never swapped for another that has what this one lacks."""
    if name not in BACKENDS:
        raise InputError(f"there is no target `{name}`", suggest(name, BACKENDS))
    backend = BACKENDS[name]
    if dtype in backend.formats or dtype == FP8:
        raise InputError(f"`{dtype}` is a kind of quantisation, not a dtype", f"use --quantize {dtype}")
    if dtype is not None and dtype not in backend.dtypes:
        others = listing(each.name for each in BACKENDS.values() if dtype in each.dtypes)
        remedy = f"use {listing(backend.dtypes)}" + (f", or one of the targets {others}" if others else "")
        raise InputError(f"the target `{name}` cannot compute in `{dtype}`", remedy)
    # A kind that no backend has is a mistake of another sort, which the quantiser's options name.
    others = listing(each.name for each in BACKENDS.values() if quantize in each.formats)
    if others and quantize not in backend.formats:
        cause = f"the target `{name}` has no kernels for quantised weights in {quantize}"
        raise InputError(cause, f"use one of {others}")
    return backend


def backend_of(target: str) -> Backend:
    """The backend that a bundle names."""
    if target not in BACKENDS:
        raise MachineError(f"this version of blockc has no engine for `{target}`", "upgrade blockc")
    return BACKENDS[target]


class Default(NamedTuple):
    backend: Backend
    passed_over: str | None = None
    """Why a faster backend for the CPU was not taken."""


def best_backend(
    spec: "Spec", device: str | None = None, quantize: str | None = None, fuse: bool = True
) -> Default:
    """The first that can build here. Unless `device` says which, one for a GPU comes before one for a CPU."""
    candidates = [each for each in BACKENDS.values() if quantize in each.formats] or list(BACKENDS.values())
    on_cpu = [each for each in candidates if CPU in each.devices]
    if not on_cpu and device == CPU:
        raise InputError(f"no target for the CPU has kernels for {quantize}", "use --quantize int8")
    try:
        if device != CPU:
            return Default(_first_for_the_gpu([each for each in candidates if CUDA in each.devices]))
    except MachineError as error:
        if not on_cpu:
            names = listing(each.name for each in candidates)
            needs = Problem(
                f"only the targets {names} have {quantize}", "to compile for one here, give --target"
            )
            raise MachineError([needs, *error.problems]) from None
        if device == CUDA:
            raise
    fastest, second, *_ = on_cpu
    if fastest.runs_the_ir and not fuse:
        return Default(second, f"--no-fuse is about the graph, which `{fastest.name}` does not run")
    try:
        require_support(fastest, spec)
        fastest.require_builder(CPU)
    except BlockcError as error:
        return Default(second, error.problems[0].cause)
    return Default(fastest)


def require_support(backend: Backend, spec: "Spec") -> None:
    if lacking := backend.lacks(spec):
        others = listing(each.name for each in BACKENDS.values() if not each.lacks(spec))
        raise InputError(f"the target `{backend.name}` has no kernel for {lacking}", f"use one of {others}")


def _first_for_the_gpu(candidates: list[Backend]) -> Backend:
    from blockc.backends.cuda.driver import find_gpu

    find_gpu()  # first, so that a machine without one imports no GPU runtime
    problems: list[Problem] = []
    for backend in candidates:
        try:
            backend.require_builder(CUDA)
            return backend
        except MachineError as error:
            problems += error.problems
    raise MachineError(problems)
