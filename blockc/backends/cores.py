"""How many threads this process can keep busy. More than that spin against each other, and are far slower."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUPS, _MEMBERSHIP, _CPUS = (
    Path("/sys/fs/cgroup"),
    Path("/proc/self/cgroup"),
    Path("/sys/devices/system/cpu"),
)


def usable_cores() -> int | None:
    """The physical cores in the process's affinity, up to its CPU quota. None if the system has neither."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    physical = len(set(map(_core_of, os.sched_getaffinity(0))))
    return max(1, math.floor(min([physical, *_quotas()]) + 0.5))


def _core_of(cpu: int) -> str:
    with suppress(OSError):
        return (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    return str(cpu)


def _quotas() -> list[float]:
    """In cores, of the process's control group and of each above it, in either version of the interface."""
    folders = list[Path]()
    quotas = []
    with suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()):
            if not controllers or "cpu" in controllers.split(","):
                own = Path(group.lstrip("/"))
                folders += [_CGROUPS / controllers / each for each in (own, *own.parents)]
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # "max" is no number, and sets no quota
                time, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas += [time / period] if time > 0 else []
    return quotas
