"""Each finding's remedy is followed on a real export, and the finding must then be gone."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import onnx_ir
import pydantic
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from onnxruntime.transformers.optimizer import optimize_model

import blockc
from blockc.verify.external.lint import Finding
from blockc.verify.reports.formats import as_json, as_junit, as_markdown
from tests.support.exports import Saved, bert, call_bert, call_decoder, export, llama, token_inputs

STATES = {"x": torch.ones(2, 7, 64)}


def remedy(path, kind, target=None):
    """The remedies of all findings of this kind. Empty if there is no such finding."""
    return " ".join(x.remedy for x in blockc.inspect(path, target=target).findings if x.kind == kind)


def with_dynamo(inputs, opset=18):
    shapes = [tuple({0: "batch", 1: "sequence"} for _ in inputs)]
    return {"dynamo": True, "opset_version": opset, "dynamic_axes": None, "dynamic_shapes": shapes}


def export_function(function, inputs=STATES, **options):
    return export(torch.nn.Identity(), lambda _, *x: function(*x), inputs, **options)


@pytest.mark.parametrize("given", [{}, {"remedy": ""}, {"remedy": " "}])
def test_a_finding_cannot_be_made_without_a_remedy(given):
    with pytest.raises(pydantic.ValidationError, match="remedy"):
        Finding(kind="no-mask", message="there is no mask", **given)


@pytest.mark.parametrize("fail_on", [(), "all"])
def test_every_format_shows_the_remedy(fail_on):
    model, spec = bert()
    report = blockc.validate(path := export(model, call_bert, token_inputs()), spec, fail_on=fail_on)
    (finding,) = report.findings
    (written,) = json.loads(as_json(report))["findings"]
    assert written.keys() == {"kind", "message", "sites", "fails", "remedy"}
    case = ElementTree.fromstring(as_junit(report).encode()).findall(".//testcase")[-1]
    assert case.get("name") == f"{finding.kind}: {finding.message}"
    views = report.summary(), written["remedy"], case[0].text, as_markdown(report), str(blockc.inspect(path))
    assert all(finding.remedy in view for view in views)


def test_the_optimisers_command_fuses_attention_and_is_not_offered_for_tensorrt():
    model, spec = bert()
    path = export(model, call_bert, token_inputs(), path="IN.onnx")
    line = remedy(path, "unfused-attention", "cpu").split("`")[1]
    python, *command = line.replace("HEADS", "4").replace("WIDTH", "32").split()
    assert python == "python"
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    blockc.assert_valid("OUT.onnx", spec, target="cpu", fail_on="all")
    assert "optimizer" not in remedy(path, "unfused-attention", "tensorrt")
    assert "from before ONNX Runtime's optimiser" in remedy("OUT.onnx", "unsupported-operators", "tensorrt")
    assert not remedy(path, "unsupported-operators", "tensorrt")


def test_opset_23_fuses_attention():
    model, spec = bert()
    inputs = token_inputs()
    assert "opset_version=23" in remedy(export(model, call_bert, inputs), "unfused-attention", "tensorrt")
    model.set_attn_implementation("sdpa")
    path = export(model, call_bert, inputs, **with_dynamo(inputs, 23))
    blockc.assert_valid(path, spec, target="tensorrt", fail_on="all")


def test_named_axes_free_the_inputs():
    assert "dynamic_axes" in remedy(export_function(torch.relu, dynamic_axes=None), "baked-shapes")
    assert not remedy(export_function(torch.relu), "baked-shapes")
    assert not remedy(export_function(torch.relu, **with_dynamo(STATES)), "baked-shapes")


def test_sizes_from_the_shape_free_a_reshape():
    path = export_function(lambda x: x.reshape(len(x), int(x.shape[1]), 8, 8))
    assert "x.shape[i]" in remedy(path, "baked-shapes")
    assert not remedy(export_function(lambda x: x.reshape(x.shape[0], x.shape[1], 8, 8)), "baked-shapes")


def test_an_upcast_or_a_block_list_keeps_a_mean_in_fp32():
    half = {"x": STATES["x"].half()}
    assert "x.float()" in remedy(export_function(lambda x: x.pow(2).mean(-1), half), "fp16-reductions")
    assert not remedy(export_function(lambda x: x.float().pow(2).mean(-1).half(), half), "fp16-reductions")
    path = export_function(lambda x: x.pow(2).mean(-1))
    for blocked in ([], ["ReduceMean"]):
        onnx.save(convert_float_to_float16(onnx.load(path), op_block_list=blocked), "half.onnx")
        assert ("op_block_list" in remedy("half.onnx", "fp16-reductions")) == (not blocked)


def test_the_stash_type_keeps_a_norm_in_fp32():
    graph = Saved(export(torch.nn.LayerNorm(64).half(), lambda m, x: m(x), {"x": STATES["x"].half()}))
    graph.set(norm := graph.node("", "LayerNormalization"), stash_type=10)
    assert "stash_type" in remedy(graph.save(), "fp16-reductions")
    graph.set(norm, stash_type=1)
    assert not remedy(graph.save(), "fp16-reductions")


@pytest.mark.parametrize("option", ["do_constant_folding", "optimize"])
def test_no_folding_stores_a_tied_table_once(option):
    model, spec = llama(tie_word_embeddings=True, vocab_size=200)
    inputs = {name: token_inputs()[name] for name in ("input_ids", "attention_mask")}
    options = with_dynamo(inputs) if option == "optimize" else {}
    path = export(model, call_decoder, inputs, ["logits"], **options)
    assert f"{option}=False" in remedy(path, "duplicate-weights")
    path = export(model, call_decoder, inputs, ["logits"], **options, **{option: False})
    blockc.assert_valid(path, spec, fail_on="duplicate-weights")


def test_the_given_code_merges_equal_weights():
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    graph = Saved(export(layers, lambda m, x: m(x), STATES))
    first, second = (x for x in graph.graph.initializer if len(x.dims) == 2)
    second.raw_data = first.raw_data
    code = remedy(graph.save(), "duplicate-weights").partition(": ")[2]
    exec(code, {"onnx_ir": onnx_ir, "IN": graph.path, "OUT": "merged.onnx"})
    assert not remedy("merged.onnx", "duplicate-weights")


def test_pruning_removes_an_unused_input():
    graph = Saved(export_function(torch.relu))
    graph.graph.input.append(onnx.helper.make_tensor_value_info("spare", 7, ["batch"]))
    assert "prune_graph()" in remedy(graph.save(), "unused-inputs")
    OnnxModel(graph.model).prune_graph()
    assert not remedy(graph.save(), "unused-inputs")


def test_a_mask_that_is_passed_on_stays_in_the_graph():
    model, spec = bert()
    path = export(model, lambda m, ids, _, types: call_bert(m, ids, None, types), token_inputs())
    found = {each.kind: each.remedy for each in blockc.validate(path, spec).findings}
    assert "pass it on to the model" in found["no-mask"]
    blockc.assert_valid(export(model, call_bert, token_inputs()), spec, fail_on="no-mask")


def test_the_qdq_format_replaces_integer_operators():
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": np.ones((2, 7, 64), np.float32)}])

        def get_next(self):
            return next(self.batches, None)

    path = export(torch.nn.Linear(64, 64), lambda m, x: m(x), STATES)
    quantization.quantize_dynamic(path, "dynamic.onnx")
    quantization.quantize_static(path, "qdq.onnx", Calibration(), quant_format=quantization.QuantFormat.QDQ)
    for target in ("cuda", "tensorrt"):
        assert "QuantFormat.QDQ" in remedy("dynamic.onnx", "unsupported-operators", target)
        assert not remedy("qdq.onnx", "unsupported-operators", target)


def test_a_lower_level_writes_no_operator_of_the_cpu():
    inputs = {"x": torch.ones(2, 64)}
    path = export(torch.nn.Linear(64, 64), lambda m, x: m(x).relu(), inputs, axes={"x": {0: "batch"}})
    for level in (2, 1):
        optimize_model(str(path), opt_level=level, only_onnxruntime=True).save_model_to_file("fast.onnx")
        assert ("--opt_level 1" in remedy("fast.onnx", "unsupported-operators", "cuda")) == (level == 2)


def test_a_mask_replaces_the_lengths_that_tensorrt_ignores():
    graph = Saved(export_function(torch.relu))
    graph.become(node := graph.node("", "Relu"), "Attention", "x", "x", "x", "", "", "", "lengths")
    graph.graph.input.append(onnx.helper.make_tensor_value_info("lengths", 7, ["batch"]))
    assert "`attn_mask`" in remedy(graph.save(), "ignored-operators", "tensorrt")
    graph.graph.input[-1].CopyFrom(onnx.helper.make_tensor_value_info("mask", 9, ["queries", "keys"]))
    graph.become(node, "Attention", "x", "x", "x", "mask")
    assert not remedy(graph.save(), "ignored-operators", "tensorrt")


def test_a_bundle_gets_remedies_for_compile(write_spec):
    spec = write_spec(block={"ffn": {"activation": "relu"}})
    (finding,) = blockc.validate(blockc.compile(spec, fuse=False)).findings
    assert "compile without --no-fuse" in finding.remedy
    (finding,) = blockc.validate(blockc.compile(spec), target="cuda").findings
    assert "compile the spec with --target cuda" in finding.remedy
    assert not blockc.validate(blockc.compile(spec, target="cuda")).findings
