"""Ways to run a graph on this machine's CPU, with any of its inner values as further outputs."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx
import onnx_ir

from blockc.engines import GPU_TARGETS, Runner, ort_cpu
from blockc.executor import Executor
from blockc.runtime.bundle import GRAPH, Bundle
from blockc.runtime.start import start_runner

Host = Callable[[Sequence[str]], Runner]


def host_for(bundle: Bundle) -> Host:
    """The bundle's own engine if that runs on a CPU, and otherwise the executor."""
    if bundle.manifest.target in GPU_TARGETS:
        return partial(Executor, onnx_ir.load(bundle.path / GRAPH))
    return partial(_own_engine, bundle)


def _own_engine(bundle: Bundle, extra_outputs: Sequence[str]) -> Runner:
    if not extra_outputs:
        return start_runner(bundle)
    model = onnx.load(bundle.path / GRAPH, load_external_data=False)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra_outputs)
    return ort_cpu.Session(bundle.path / GRAPH, edited=model.SerializeToString())
