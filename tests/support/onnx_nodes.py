"""Graphs of a single node."""

from onnx import helper

from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.interpreter.table import OPERATORS


def one_node(name, inputs, attributes, outputs=None):
    names = ["" if array is None else f"in{at}" for at, array in enumerate(inputs)]
    feeds = {key: array for key, array in zip(names, inputs, strict=True) if key}
    outputs = outputs or (
        ["a", "", "", "b"] if "Skip" in name else ["a", "b"] if name in ("Split", "TopK") else ["a"]
    )
    unread = ["keys", "values"] if name == "GroupQueryAttention" else []
    domain = MICROSOFT if (MICROSOFT, name) in OPERATORS else ""
    graph = helper.make_graph(
        [helper.make_node(name, names, outputs + unread, "node", domain=domain, **attributes)],
        name,
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for k, v in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(output) for output in outputs if output],
    )
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=12), feeds
