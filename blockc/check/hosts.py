"""Ways to run a graph on this machine's CPU, with any of its inner values as further outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import onnx
import onnx_ir

from blockc.engines import GPU_TARGETS, GraphRunner, ort_cpu
from blockc.executor import Executor
from blockc.runtime.bundle import Bundle

Host = Callable[[Sequence[str]], GraphRunner]


def host_for(bundle: Bundle, graph: str) -> Host:
    """The bundle's own engine if that runs on a CPU, and otherwise the executor."""
    if bundle.manifest.target in GPU_TARGETS:
        return partial(Executor, onnx_ir.load(bundle.path / graph))
    return partial(_own_engine, bundle.path / graph)


def _own_engine(graph: Path, extra_outputs: Sequence[str]) -> GraphRunner:
    if not extra_outputs:
        return ort_cpu.Session(graph)
    model = onnx.load(graph, load_external_data=False)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra_outputs)
    return ort_cpu.Session(graph, edited=model.SerializeToString())
