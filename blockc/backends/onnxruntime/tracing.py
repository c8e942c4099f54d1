"""A saved graph on the CPU provider, edited for the check."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
from onnx.helper import make_node

from blockc.backends.onnxruntime.cpu_runner import CpuRunner, cpu_options
from blockc.bundle.folder import Bundle
from blockc.bundle.signature import Entry

_TERMS_IN_A_SUM = 256


def traced(bundle: Bundle, entry: Entry, values: Sequence[str], exact: bool) -> CpuRunner:
    options = cpu_options(bundle.manifest)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(bundle.path))
    model = onnx.load(bundle.path / entry.graph, load_external_data=False)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values)
    if exact and bundle.manifest.rounds_activations:
        _stop_rounding(model.graph)
    return CpuRunner(model.SerializeToString(), options)


def _stop_rounding(graph: onnx.GraphProto) -> None:
    """The same wiring and the same stored integers, with every product in fp32."""
    nodes = []
    for node in graph.node:
        if node.op_type == "QuantizeLinear":
            nodes.append(make_node("Identity", node.input[:1], node.output))
        elif node.op_type == "MatMulIntegerToFloat":
            wide, product = f"{node.name}:matrix", f"{node.name}:product"
            nodes.append(make_node("Cast", [node.input[1]], [wide], to=onnx.TensorProto.FLOAT))
            nodes.append(make_node("MatMul", [node.input[0], wide], [product]))
            nodes.append(make_node("Mul", [product, node.input[3]], node.output))
        elif node.op_type == "MatMulNBits":
            nodes += _in_short_sums(node)
        else:
            nodes.append(copy.deepcopy(node))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)


def _in_short_sums(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """An unrounded `MatMulNBits`, as a sum of products over a few of its inputs each.

    That kernel adds its terms in order. At 14,336 terms it has 7 times the reference's noise, and would
    fail a right graph. No bundle runs it.
    """
    settings: dict[str, Any] = {each.name: each.i for each in node.attribute} | {"accuracy_level": 0}
    width, block = settings["K"], settings["block_size"]
    starts = range(0, width, _TERMS_IN_A_SUM)
    terms = {f"{node.name}:from{start}": min(_TERMS_IN_A_SUM, width - start) for start in starts}
    # How many inputs one column stands for: in x, the weights, the scales and the packed zero points.
    spans = 1, block, block, block * 8 // settings["bits"]
    for at, (whole, span) in enumerate(zip(node.input, spans, strict=False)):
        if whole:
            sizes = f"{node.name}:sizes:{at}"
            yield make_node("Constant", [], [sizes], value_ints=[-(-x // span) for x in terms.values()])
            yield make_node("Split", [whole, sizes], [f"{part}:{at}" for part in terms], axis=1)
    bias = node.input[4:]
    for part, count in terms.items():
        operands = [whole and f"{part}:{at}" for at, whole in enumerate(node.input[:4])]
        settings["K"] = count
        yield make_node(node.op_type, operands + bias, [part], domain=node.domain, **settings)
        bias = []
    yield make_node("Sum", list(terms), node.output)
