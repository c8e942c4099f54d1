"""Graphs that blockc did not write, and ways to damage saved ones."""

import hashlib
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import helper, numpy_helper

import blockc
from tests.support import published


class Calling(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def export(model, call, inputs, outputs=("last_hidden_state",), path="graph.onnx", axes=None, **options):
    """With `torch.onnx.export`. Unless `axes` says otherwise, the first two of every tensor may vary."""
    usual = {0: "batch", 1: "sequence"}
    axes = {
        name: usual if name not in inputs or inputs[name].ndim > 1 else {0: "batch"}
        for name in [*inputs, *outputs]
    } | (axes or {})
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Calling(model, call).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            **{"dynamo": False, "opset_version": 17, "dynamic_axes": axes} | options,
        )
    return Path(path)


def token_inputs():
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    return {"input_ids": mask * 9, "attention_mask": mask, "token_type_ids": mask * 0}


def bert(**settings):
    """The model, and the spec that `blockc import` writes for it."""
    model = published("bert", "AutoModel", intermediate_size=64, **settings)
    return model, blockc.import_model("model", "bert.yaml", head="none", force=True)


def call_bert(model, ids, mask, types):
    return model(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state


def llama(model_type="llama", **settings):
    model = published(model_type, intermediate_size=48, num_key_value_heads=2, **settings)
    return model, blockc.import_model("model", "llama.yaml", force=True)


def call_decoder(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, use_cache=False).logits


def export_with_cache(model, positions=lambda given: given, **options):
    layers = range(model.config.num_hidden_layers)
    names = [f"{layer}.{part}" for layer in layers for part in ("key", "value")]

    def call(model, ids, mask, position_ids, *pasts):
        cache = transformers.DynamicCache()
        for layer in layers:
            cache.update(pasts[2 * layer], pasts[2 * layer + 1], layer)
        logits = model(
            input_ids=ids, attention_mask=mask, position_ids=positions(position_ids), cache=cache
        ).logits
        return logits, *(x for each in cache.layers for x in (each.keys, each.values))

    inputs = {
        "input_ids": torch.full((2, 4), 9),
        "attention_mask": torch.tensor([[1] * 7, [0] + [1] * 6]),
        "position_ids": torch.arange(3, 7).repeat(2, 1),
        **{f"past_key_values.{name}": torch.zeros(2, 2, 3, 8, dtype=model.dtype) for name in names},
    }
    axes = {
        f"{kind}.{name}": {0: "batch", 2: kind} for kind in ("past_key_values", "present") for name in names
    }
    axes["attention_mask"] = {0: "batch", 1: "total"}
    return export(
        model, call, inputs, ["logits", *(f"present.{name}" for name in names)], axes=axes, **options
    )


class Saved:
    """A saved graph, to edit. Nodes are found by a part of their name, and their type."""

    def __init__(self, path):
        self.path, self.model = Path(path), onnx.load(path)
        self.graph = self.model.graph

    def node(self, scope, kind, number=0):
        return [node for node in self.graph.node if scope in node.name and node.op_type == kind][number]

    def set(self, node, **attributes):
        kept = [each for each in node.attribute if each.name not in attributes]
        node.ClearField("attribute")
        node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in attributes.items())])

    def change(self, node, index, function):
        """Gives the node a changed copy of one of its constant inputs."""
        name = node.input[index]
        while (source := next((x for x in self.graph.node if name in x.output), None)) and source.input:
            name = source.input[0]
        tensor = (
            source.attribute[0].t if source else next(x for x in self.graph.initializer if x.name == name)
        )
        old, node.input[index] = numpy_helper.to_array(tensor), f"changed{len(self.graph.initializer)}"
        self.graph.initializer.append(
            numpy_helper.from_array(np.array(function(old), old.dtype), node.input[index])
        )

    def become(self, node, kind, *inputs, domain="", **attributes):
        node.CopyFrom(helper.make_node(kind, inputs, node.output[:1], node.name, domain=domain, **attributes))

    def swap(self, first, second, index):
        first.input[index], second.input[index] = second.input[index], first.input[index]

    def save(self, path=None):
        """Over a bundle's graph, the manifest is made to agree."""
        path = Path(path or self.path)
        onnx.save(self.model, path)
        if (manifest := path.with_name("manifest.json")).exists():
            content = json.loads(manifest.read_text())
            content["files"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
            manifest.write_text(json.dumps(content))
        return path
