"""Refuses a model that cannot fit, from its spec alone and before anything large is allocated."""

import math
import shutil
from pathlib import Path

import psutil

from blockc.errors import InputError
from blockc.spec import SpecFile, parameter_count, parameter_shapes
from blockc.spec.model import RopeFrequencies

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_capacity(file: SpecFile, destination: Path) -> None:
    spec = file.spec
    sizes = [math.prod(shape) for shape in parameter_shapes(spec).values()]
    count = parameter_count(spec)
    attentions = {layer.attention for stack in spec.stacks.values() for layer in stack.layers}
    positions = [spec.positions, *(each.rotary for each in attentions)]
    frequencies = {each for each in positions if isinstance(each, RopeFrequencies)}
    tables = [each.size * spec.limits.sequence for each in frequencies]
    engine = 4 * (count + sum(tables))
    logits = spec.head.output.size if spec.head and spec.head.output else 0
    probe_bytes = [0]
    for each in attentions:
        # A probe must be longer than the window, so it needs a square mask and, unless tiled, square scores.
        if each.window and each.window < max(spec.limits.sequence, spec.limits.memory or 0):
            scores = 0 if each.causal and not (each.softcap or each.has_position_bias) else 8 * each.heads
            probe_bytes.append((16 + scores) * each.window**2 + 16 * logits * each.window)
        # A probe also covers all of an image's tokens, and more blocks than a sparse layer sees.
        length = min(spec.limits.sequence, each.sparse.telling_length) if each.sparse else 0
        probe_bytes.append((16 + 8 * each.heads) * (spec.patches.tokens if spec.patches else length) ** 2)
    # The reference holds one stage in fp32 and float64 at once, and is done before the engine starts.
    memory = max(engine + max(probe_bytes), 12 * max(sizes + tables))
    existing = next(folder for folder in destination.absolute().parents if folder.exists())
    for need, have, what in (
        (memory, _memory_limit(), "memory"),
        (engine, shutil.disk_usage(existing).free, f"free disk space in {existing}"),
    ):
        if need > have:
            raise InputError(
                f"this model is too large for this machine: with {count:,} parameters it needs "
                f"{need / 2**30:,.1f} GiB of {what}, and there is {have / 2**30:,.1f} GiB",
                "check `width`, `layers`, `window` and the other sizes, or use a larger machine",
                file.place("width"),
            )


def available_memory() -> int:
    return min(psutil.virtual_memory().available, _memory_limit())


def _memory_limit() -> int:
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
