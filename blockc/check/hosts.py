"""Ways to run a bundle's graphs on this machine's CPU, with any of their inner values as further outputs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir

from blockc.engines import GPU_TARGETS, GraphRunner, ort_cpu
from blockc.executor import Executor
from blockc.runtime.bundle import ENCODER_GRAPH, GRAPH, Bundle
from blockc.runtime.manifest import MEMORY_SLOTS
from blockc.runtime.start import served_by

Host = Callable[[Sequence[str]], GraphRunner]


def host_for(bundle: Bundle, stepped: bool, twins: Mapping[str, onnx_ir.Model] | None = None) -> Host:
    """The bundle's own engine if that runs on a CPU, and otherwise the executor."""

    def host(wanted: Sequence[str]) -> GraphRunner:
        def start(graph: str) -> GraphRunner:
            own = [
                name for name in wanted if not stepped or _is_the_encoders(name) == (graph == ENCODER_GRAPH)
            ]
            if bundle.manifest.target in GPU_TARGETS:
                return Executor(twins[graph] if twins else onnx_ir.load(bundle.path / graph), own)
            return _own_engine(bundle.path / graph, own)

        return served_by(bundle, start) if stepped else start(GRAPH)

    return host


def _is_the_encoders(value: str) -> bool:
    return value.startswith("encoder.") or value == MEMORY_SLOTS


def _own_engine(graph: Path, extra_outputs: Sequence[str]) -> GraphRunner:
    if not extra_outputs:
        return ort_cpu.Session(graph)
    model = onnx.load(graph, load_external_data=False)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra_outputs)
    return ort_cpu.Session(graph, edited=model.SerializeToString())
