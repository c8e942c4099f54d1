"""Time for each sublayer, from the backend's times for its nodes."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from blockc.backends import backend_of
from blockc.backends.runner import NodeTime
from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import stage_of
from blockc.runtime.engine import Engine
from blockc.tools.timing.result import Part

_RUNS = 5
_OTHER = "padding and other"


def profile(
    bundle: Bundle, threads: int, calls: Callable[[Engine], Iterator[Callable[[], object]]]
) -> tuple[Part, ...]:
    """Each part's median over a few calls. Tracing slows a call, so the sum exceeds its latency."""
    backend = backend_of(bundle.manifest.target)
    with tempfile.TemporaryDirectory(prefix="blockc-") as folder:
        entries = bundle.manifest.entries
        profiled = {
            name: backend.profile(bundle, entry, threads, Path(folder)) for name, entry in entries.items()
        }
        engine = Engine(bundle, {name: runner for name, (runner, _) in profiled.items()})
        spans = []
        for call in islice(calls(engine), 1 + _RUNS):
            began = time.time_ns()
            call()
            spans.append(range(began, time.time_ns()))
        nodes = [node for _, end in profiled.values() for node in end()]
    runs = [_by_stage(nodes, span) for span in spans[1:]]
    times = {scope: statistics.median(run[scope] for run in runs) / 1e3 for scope in runs[0]}
    return tuple(
        Part(scope=scope, milliseconds=x, share=x / sum(times.values())) for scope, x in times.items()
    )


def _by_stage(nodes: Sequence[NodeTime], span: range) -> dict[str, float]:
    times: dict[str, float] = defaultdict(float)
    for node in nodes:
        if node.start_ns in span:
            times[stage_of(node.name) or _OTHER] += node.microseconds
    return times
