"""Reads an ONNX file. Whatever paths the file holds, nothing outside its folder is opened."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from blockc.errors import InputError, real_path
from blockc.frontend.hub.repository import require_content

_MAX_BYTES = 2**31
_EXPORT_AGAIN = "export or copy it again"


def read_graph(path: Path) -> ir.Model:
    """The model with its functions inlined, its nodes in order and its constants as initializers."""
    try:
        require_content(path)
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is larger than the 2 GiB that an ONNX file can be", "give the graph")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "give an ONNX file or a bundle") from None
    try:
        model = ir.from_proto(onnx.load_from_string(content))
        del content
        if not (model.graph.outputs and model.opset_imports):
            raise ValueError("it has no outputs or no opset")
        common.InlinePass()(model)
        model.graph.sort()
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        for value in constants(model):
            value.const_value = _verified(value.const_value, path)
        for node in nodes(model):
            for name, attribute in list(node.attributes.items()):
                if attribute.type is ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, _verified(attribute.value, path))
    except InputError:
        raise
    except Exception as error:  # protobuf and onnx-ir share no other base
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise InputError(f"{path} is damaged or is not an ONNX graph: {error}", _EXPORT_AGAIN) from None
    return model


def nodes(model: ir.Model) -> Iterator[ir.Node]:
    return iter(ir.traversal.RecursiveGraphIterator(model.graph))


def constants(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def float_constants(model: ir.Model) -> list[ir.Value]:
    wanted = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return [x for x in constants(model) if x.const_value is not None and x.const_value.dtype in wanted]


def float32(tensor: ir.TensorProtocol | None) -> np.ndarray:
    """A copy, so that the file need not stay mapped."""
    assert tensor is not None
    values = tensor.numpy().astype(np.float32)
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return values


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def varying(model: ir.Model) -> set[ir.Value]:
    """The values that depend on what the inputs hold, and not only on their shapes."""
    found = set(fed_inputs(model))
    for node in nodes(model):
        has_body = any(each.type is ir.AttributeType.GRAPH for each in node.attributes.values())
        if has_body or (node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found


def label(node: ir.Node) -> str:
    return node.name or f"{node.op_type} -> {node.outputs[0].name}"


def _verified(tensor: ir.TensorProtocol | None, graph: Path) -> ir.TensorProtocol:
    """Checks that the tensor's data is complete. An external tensor comes back under its real path."""
    assert tensor is not None
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        if not tensor.raw.HasField("raw_data"):
            tensor.numpy()  # raises if the data does not fit the shape
        elif len(tensor.raw.raw_data) != tensor.nbytes:
            raise ValueError(f"the data of `{tensor.name}` does not fit its shape")
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    location = Path(os.fspath(tensor.location))
    real = real_path(graph.parent / location)
    # In the Hugging Face cache, a graph and its data are both links into one other folder.
    folders = real_path(graph.parent), real_path(graph).parent
    if location.is_absolute() or ".." in location.parts or not any(map(real.is_relative_to, folders)):
        raise InputError(
            f"in {graph}, the data of `{tensor.name}` lies outside the graph's folder, at `{location}`",
            "keep external data beside the graph, as a file and not a link",
        )
    if not real.is_file():
        cause = f"{graph} keeps its weights in `{location}`, which is missing"
        raise InputError(cause, "copy it along with the graph")
    end = (tensor.offset or 0) + tensor.nbytes
    if end > real.stat().st_size or tensor.length not in (None, tensor.nbytes):
        raise InputError(f"`{location}` is cut short: it lacks the data of `{tensor.name}`", _EXPORT_AGAIN)
    return ir.ExternalTensor(
        real.name,
        tensor.offset,
        tensor.nbytes,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name or "",
        base_dir=real.parent,
    )
