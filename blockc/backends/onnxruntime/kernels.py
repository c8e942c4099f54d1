"""ONNX Runtime builds no plan: it has a kernel for each operator, under that operator's name."""

import onnx_ir as ir

from blockc.bundle.folder import Bundle
from blockc.bundle.kernels import Kernel, KernelList


def graph_kernels(bundle: Bundle) -> list[KernelList]:
    return [
        KernelList(entry=name, kernels=tuple(map(_kernel, ir.load(bundle.path / entry.graph).graph)))
        for name, entry in bundle.manifest.entries.items()
    ]


def _kernel(node: ir.Node) -> Kernel:
    return Kernel(name=node.op_type, kind=str(node.name).rpartition("/")[0])
