"""A saved graph on the CPU provider, edited for the check."""

import copy
from collections.abc import Sequence

import onnx

from blockc.backends.onnxruntime.cpu_runner import CpuRunner, cpu_options
from blockc.bundle.folder import Bundle
from blockc.bundle.signature import Entry


def traced(bundle: Bundle, entry: Entry, values: Sequence[str], exact: bool) -> CpuRunner:
    options = cpu_options(bundle.manifest)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(bundle.path))
    model = onnx.load(bundle.path / entry.graph, load_external_data=False)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values)
    if exact and bundle.manifest.rounds_activations:
        _stop_rounding(model.graph)
        # Prepacked and unrounded, the 4-bit kernel adds its terms in order. At 14,336 terms it has 7 times
        # the reference's noise, and would fail a right graph. No bundle runs that kernel.
        options.add_session_config_entry("session.disable_prepacking", "1")
    return CpuRunner(model.SerializeToString(), options)


def _stop_rounding(graph: onnx.GraphProto) -> None:
    """The same wiring and the same stored integers, with every product in fp32."""
    make = onnx.helper.make_node
    nodes = []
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
