"""ONNX Runtime builds no plan: it has a kernel for each operator, under that operator's name."""

import onnx_ir as ir

from blockc.bundle.folder import Bundle
from blockc.bundle.kernels import Kernel, KernelList

_NO_KERNEL = {"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}


def graph_kernels(bundle: Bundle) -> list[KernelList]:
    return [
        KernelList(entry=name, kernels=_kernels(ir.load(bundle.path / entry.graph).graph))
        for name, entry in bundle.manifest.entries.items()
    ]


def _kernels(graph: ir.Graph) -> tuple[Kernel, ...]:
    nodes = (node for node in graph if node.op_type not in _NO_KERNEL)
    return tuple(Kernel(name=node.op_type, kind=str(node.name).rpartition("/")[0]) for node in nodes)
