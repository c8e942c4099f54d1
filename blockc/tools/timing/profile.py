"""Time for each sublayer, from ONNX Runtime's trace of its nodes."""

import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from blockc.backends.onnxruntime.cpu_runner import Session
from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import stage_of
from blockc.runtime.engine import Engine
from blockc.runtime.start import served_by
from blockc.tools.timing.result import Part

_RUNS = 5
_OTHER = "padding and other"


def profile(
    bundle: Bundle, threads: int, calls: Callable[[Engine], Iterator[Callable[[], object]]]
) -> tuple[Part, ...]:
    """Each part's median over a few calls. Tracing slows a call, so the sum exceeds its latency."""
    with tempfile.TemporaryDirectory(prefix="blockc-") as folder:
        sessions: list[Session] = []

        def start(graph: str) -> Session:
            is_quantized = bundle.manifest.quantization is not None
            sessions.append(Session(bundle.path / graph, threads, None, Path(folder, graph), is_quantized))
            return sessions[-1]

        spans = []
        for call in islice(calls(Engine(bundle, served_by(bundle, start))), 1 + _RUNS):
            began = time.time_ns()
            call()
            spans.append(range(began, time.time_ns()))
        nodes = [node for session in sessions for node in _nodes(session)]
    runs = [_by_stage(nodes, span) for span in spans[1:]]
    times = {scope: statistics.median(run[scope] for run in runs) / 1e3 for scope in runs[0]}
    return tuple(
        Part(scope=scope, milliseconds=each, share=each / sum(times.values()))
        for scope, each in times.items()
    )


def _nodes(session: Session) -> list[tuple[int, str, int]]:
    """When each began in nanoseconds, its name, and its microseconds."""
    origin, path = session.end_trace()
    return [
        (origin + 1000 * each["ts"], each["name"], each["dur"])
        for each in json.loads(path.read_bytes())
        if each["cat"] == "Node"
    ]


def _by_stage(nodes: Sequence[tuple[int, str, int]], span: range) -> Counter[str]:
    times: Counter[str] = Counter()
    for began, name, duration in nodes:
        if began in span:
            times[stage_of(name) or _OTHER] += duration
    return times
