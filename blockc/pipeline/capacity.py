"""Refuses a model that cannot fit, from its spec alone and before anything large is allocated."""

import math
import shutil
from pathlib import Path

import psutil

from blockc.errors import InputError
from blockc.spec import SpecFile, parameter_shapes

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_capacity(file: SpecFile, destination: Path) -> None:
    spec = file.spec
    sizes = [math.prod(shape) for shape in parameter_shapes(spec).values()]
    engine = 4 * sum(sizes)
    # The check must outgrow every window, so it needs a square mask and, unless causal, square scores.
    windows = [
        (16 + (0 if attention.causal else 8 * attention.heads)) * attention.window**2
        for attention in (layer.attention for layer in spec.layers)
        if attention.window and attention.window < spec.limits.sequence
    ]
    # The reference holds one stage in fp32 and float64 at once, and is done before the engine starts.
    memory = max(engine + max(windows, default=0), 12 * max(sizes))
    existing = next(folder for folder in destination.absolute().parents if folder.exists())
    for need, have, what in (
        (memory, _memory_limit(), "memory"),
        (engine, shutil.disk_usage(existing).free, f"free disk space in {existing}"),
    ):
        if need > have:
            raise InputError(
                f"this model is too large for this machine: with {sum(sizes):,} parameters it needs "
                f"{need / 2**30:,.1f} GiB of {what}, and there is {have / 2**30:,.1f} GiB",
                "check `width`, `layers`, `window` and the other sizes, or use a larger machine",
                file.place("width"),
            )


def _memory_limit() -> int:
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
