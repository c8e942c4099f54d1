"""What `bench` found. `--json` writes exactly these fields."""

from typing import Literal

from blockc.bundle.signature import Record
from blockc.bundle.summary import labelled
from blockc.tools.timing.limits import Limits


class Part(Record):
    scope: str
    milliseconds: float
    share: float


class Workload(Record):
    name: str
    calls: int
    milliseconds: dict[str, float]
    """`p50`, `p90` and `p99` of one call."""
    rows_per_second: float
    tokens_per_second: float
    speedup: float | None = None
    """Over the PyTorch reference in fp32 on the CPU, which has no cache to decode on."""
    bound_by: Literal["compute", "memory"] | None = None
    share_of_limit: float | None = None
    profile: tuple[Part, ...] = ()


class Timing(Record):
    bundle: str
    device: str
    threads: int
    peak_memory_bytes: int
    """The process's resident memory while the engine ran."""
    limits: Limits | None
    workloads: tuple[Workload, ...]

    def summary(self) -> str:
        rows = {"memory": [f"{self.peak_memory_bytes / 1e6:,.0f} MB at the peak, for the whole process"]}
        if limits := self.limits:
            rows["limits"] = [
                f"{limits.fp32_flops / 1e9:,.0f} GFLOP/s in fp32, {limits.int8_flops / 1e9:,.0f} in int8, "
                f"{limits.bytes_per_second / 1e9:,.1f} GB/s"
            ]
        head = labelled(f"{self.bundle} on {self.device}, {self.threads} threads", rows)
        return "\n\n".join([head, *map(_describe, self.workloads)])

    def __repr__(self) -> str:
        return self.summary()

    __str__ = __repr__


def _describe(each: Workload) -> str:
    latencies = ", ".join(f"{name} {time:,.2f} ms" for name, time in each.milliseconds.items())
    share = f"{each.share_of_limit:.0%} of the {each.bound_by} limit" if each.share_of_limit else ""
    rows = {
        "latency": [f"{latencies}, over {each.calls:,} calls"],
        "throughput": [f"{each.rows_per_second:,.1f} rows/s, {each.tokens_per_second:,.0f} tokens/s"],
        "speed-up": [f"{each.speedup:.1f} times the PyTorch reference"] if each.speedup else [],
        "share": [share] if share else [],
        "profile": [f"{part.milliseconds:9.3f} ms {part.share:6.1%}  {part.scope}" for part in each.profile],
    }
    return labelled(each.name, rows)
