"""Ways to run a bundle's graphs on this machine's CPU, with any of their inner values as further outputs."""

import copy
from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir

from blockc.backends.onnxruntime import cpu_runner
from blockc.backends.runner import GPU_TARGETS, INDUCTOR, GraphRunner
from blockc.bundle.folder import ENCODER_GRAPH, GRAPH, Bundle
from blockc.onnx.conventions import MEMORY_SLOTS
from blockc.runtime.start import served_by
from blockc.verify.executor import Executor

Host = Callable[[Sequence[str]], GraphRunner]


def host_for(
    bundle: Bundle, served: bool, twins: Mapping[str, onnx_ir.Model] | None = None, exact: bool = False
) -> Host:
    """The bundle's own engine if that is ONNX Runtime's on a CPU, and otherwise the executor.

    `served` picks the graphs that an engine serves. With `exact`, no product rounds its input.
    """

    def host(wanted: Sequence[str]) -> GraphRunner:
        def start(graph: str) -> GraphRunner:
            own = [
                name for name in wanted if not served or _is_the_encoders(name) == (graph == ENCODER_GRAPH)
            ]
            if served and bundle.manifest.target == INDUCTOR:  # its results come back unpacked
                own = [name for name in own if name != MEMORY_SLOTS]
            if bundle.manifest.target in GPU_TARGETS:
                return Executor(twins[graph] if twins else onnx_ir.load(bundle.path / graph), own)
            return _own_engine(bundle, graph, own, exact and bundle.manifest.rounds_activations)

        return served_by(bundle, start) if served else start(GRAPH)

    return host


def _is_the_encoders(value: str) -> bool:
    return value.startswith("encoder.") or value == MEMORY_SLOTS


def _own_engine(bundle: Bundle, name: str, extra_outputs: Sequence[str], unrounded: bool) -> GraphRunner:
    graph, is_quantized = bundle.path / name, bundle.manifest.quantization is not None
    if not (extra_outputs or unrounded):
        return cpu_runner.Session(graph, is_quantized=is_quantized)
    model = onnx.load(graph, load_external_data=False)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra_outputs)
    if unrounded:
        _stop_rounding(model.graph)
    # Prepacked and unrounded, a 4-bit product adds its terms in order, so its error grows with their number.
    return cpu_runner.Session(
        graph, edited=model.SerializeToString(), is_quantized=is_quantized, prepack=not unrounded
    )


def _stop_rounding(graph: onnx.GraphProto) -> None:
    """The same wiring and the same stored integers, with every product in fp32."""
    nodes, make = [], onnx.helper.make_node
    for node in graph.node:
        if node.op_type == "QuantizeLinear":
            nodes.append(make("Identity", node.input[:1], node.output))
        elif node.op_type == "MatMulIntegerToFloat":
            wide, product = f"{node.name}:matrix", f"{node.name}:product"
            nodes.append(make("Cast", [node.input[1]], [wide], to=onnx.TensorProto.FLOAT))
            nodes.append(make("MatMul", [node.input[0], wide], [product]))
            nodes.append(make("Mul", [product, node.input[3]], node.output))
        else:
            nodes.append(copy.deepcopy(node))
            for attribute in nodes[-1].attribute:
                if attribute.name == "accuracy_level":
                    attribute.i = 0
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
