"""Times a bundle's engine, and then what it is compared with."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np
import psutil

from blockc.backends import BACKENDS, backend_of
from blockc.backends.runner import Tensors
from blockc.bundle.folder import require_spec
from blockc.devices import CPU
from blockc.dtypes import DType
from blockc.errors import InputError
from blockc.runtime import Engine, load
from blockc.runtime.arguments import whole_number
from blockc.runtime.samples import sample_inputs
from blockc.tools.timing.limits import measure_limits
from blockc.tools.timing.profile import profile as profile_call
from blockc.tools.timing.result import Timing, Workload

Call = Callable[[], object]

_STEPS, _FEWEST_CALLS = 64, 3


@dataclass(frozen=True)
class _Case:
    name: str
    calls: Callable[[Engine], Iterator[Call]]
    """An endless series of calls. Only the calls are timed."""
    tokens: int
    """The tokens in each row of one call."""
    is_step: bool = False


def bench(
    bundle: str | os.PathLike[str],
    *,
    batch: int = 1,
    length: int | None = None,
    threads: int | None = None,
    seconds: float = 3.0,
    profile: bool = False,
) -> Timing:
    """Time a bundle's engine on random, unpadded inputs.

    Args:
        batch: The rows in a call.
        length: The tokens in a row, or in a decoder's prompt. Default: 128, or as many as fit.
        threads: The CPU threads. Default: one for each physical core.
        seconds: How long to time each workload.
        profile: Also give the time of each sublayer. For the targets `cpu` and `onnx`.
    """
    threads = whole_number("threads", (psutil.cpu_count(logical=False) or 1) if threads is None else threads)
    if not (isinstance(seconds, int | float) and 0 < seconds <= 3600):
        raise InputError(f"`seconds` is {seconds!r}", "give a number above 0, and at most 3600")
    engine = load(bundle, threads=threads)
    opened = engine.bundle
    manifest = opened.manifest
    device = engine.device
    require_spec(opened)
    if profile and not backend_of(manifest.target).can_trace:
        names = " and ".join(f"`{name}`" for name, backend in BACKENDS.items() if backend.can_trace)
        raise InputError(
            f"--profile is for the targets {names}", "use NVIDIA's Nsight Systems or PyTorch's profiler"
        )
    generates = manifest.decoding is not None
    inputs = sample_inputs(manifest.signature, whole_number("batch", batch), length, generates)
    length = manifest.signature.mask(inputs).shape[1]
    peak = _resident()
    cases = _cases(engine, inputs)
    samples = []
    for case in cases:
        samples.append(_times(case.calls(engine), seconds))
        peak = max(peak, _resident())
    del engine

    # Only now, so that PyTorch is no part of the memory above.
    from blockc.driver.pinned import pinned_spec
    from blockc.tools.timing.baseline import reference_call
    from blockc.tools.timing.work import least_seconds

    spec = pinned_spec(opened).spec
    with reference_call(spec, inputs, threads) as call:
        baseline = statistics.median(_times(repeat(call), seconds / 3))
    has_roofline = manifest.dtype is DType.FP32 or backend_of(manifest.target).runs_the_ir
    limits = measure_limits(threads) if manifest.device == CPU and has_roofline else None
    workloads = []
    for case, times in zip(cases, samples, strict=True):
        median, mean = statistics.median(times), statistics.fmean(times)
        bound_by, least = (
            least_seconds(spec, opened, limits, batch, length, case.is_step) if limits else (None, 0)
        )
        workloads.append(
            Workload(
                name=case.name,
                calls=len(times),
                milliseconds={f"p{rank}": float(np.percentile(times, rank)) * 1e3 for rank in (50, 90, 99)},
                rows_per_second=batch / mean,
                tokens_per_second=batch * case.tokens / mean,
                speedup=None if case.is_step else baseline / median,
                bound_by=bound_by,
                share_of_limit=least / median if limits else None,
                profile=profile_call(opened, threads, case.calls) if profile else (),
            )
        )
    return Timing(
        bundle=str(opened.path),
        device=device,
        threads=threads,
        peak_memory_bytes=peak,
        limits=limits,
        workloads=tuple(workloads),
    )


def _cases(engine: Engine, inputs: Tensors) -> list[_Case]:
    signature = engine.signature
    batch, length = signature.mask(inputs).shape
    if not engine.bundle.manifest.decoding:
        name = f"{batch} x {length} tokens"
        return [_Case(name, lambda engine: repeat(partial(engine.run, outputs=None, **inputs)), length)]
    prompts = inputs[signature.mains["sequence"]].tolist()
    sources = inputs["input_ids"].tolist() if signature.decoder_start else None
    capacity = min(length + _STEPS, signature.max_sequence)

    def reading(engine: Engine) -> Iterator[Call]:
        return repeat(lambda: engine.new_cache(batch, capacity, sources=sources).extend(prompts))

    def stepping(engine: Engine) -> Iterator[Call]:
        while True:
            cache = engine.new_cache(batch, capacity, sources=sources)
            cache.extend(prompts)
            yield from repeat(partial(cache.extend, [[0]] * batch), capacity - length)

    return [
        _Case(f"first token, after {batch} x {length}", reading, length),
        _Case(f"each further token, in {batch} rows", stepping, 1, is_step=True),
    ]


def _times(calls: Iterator[Call], seconds: float) -> list[float]:
    next(calls)()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST_CALLS or time.perf_counter() < end:
        call = next(calls)
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return times


def _resident() -> int:
    """The runtime's arena keeps what its largest call needed, so after a run this is the peak."""
    return int(psutil.Process().memory_info().rss)
