"""Real models, exported by tools that nobody here wrote."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

import blockc
from tests.support import ROOT
from tests.support.exports import call_bert, call_decoder, export, token_inputs

pytestmark = pytest.mark.slow
MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM_SPEC = ROOT / "specs" / "minilm.yaml"


def produce(python, *command):
    result = subprocess.run([python, "-m", *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def optimum(model, *options):
    produce(ROOT / ".venv-optimum/bin/python", "optimum.exporters.onnx", "--model", model, *options, "out")
    return Path("out/model.onnx")


def test_xenovas_minilm():
    blockc.assert_valid(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), MINILM_SPEC)


def test_optimums_minilm_with_its_pooling():
    graph = optimum(MINILM, "--library-name", "sentence_transformers")
    assert blockc.assert_valid(graph, MINILM_SPEC).runs[0].outputs.keys() == {
        "last_hidden_state",
        "sentence_embedding",
    }


def test_pytorchs_minilm_and_onnx_runtimes_optimiser():
    model = transformers.AutoModel.from_pretrained(MINILM, attn_implementation="eager")
    graph = export(model, call_bert, token_inputs())
    assert not blockc.validate(graph, MINILM_SPEC, fail_on="unfused-attention").failure
    optimised = optimize_model(str(graph), "bert", 12, 384)
    optimised.save_model_to_file("fused.onnx")
    blockc.assert_valid("fused.onnx", MINILM_SPEC, fail_on="all")
    optimised.model.opset_import.add(domain="com.microsoft", version=1)
    optimised.convert_float_to_float16(use_symbolic_shape_infer=False)
    optimised.save_model_to_file("half.onnx")
    report = blockc.assert_valid("half.onnx", MINILM_SPEC, sensitivity=True)
    assert all(each.caught_in for each in report.sensitivity), report
    assert not blockc.validate("half.onnx", MINILM_SPEC, set="block.ffn.activation=gelu_tanh")


@pytest.fixture
def smol():
    return blockc.import_model(SMOL, "smol.yaml")


def test_optimums_smollm2(smol):
    assert len(blockc.assert_valid(optimum(SMOL, "--task", "text-generation-with-past"), smol).runs) == 2


@pytest.mark.parametrize(("precision", "provider", "runs"), [("fp32", "cpu", 2), ("fp16", "cuda", 4)])
def test_genais_smollm2(smol, precision, provider, runs):
    folder = str(Path(hf_hub_download(SMOL, "config.json")).parent)
    options = "-p", precision, "-e", provider, "-c", "cache", "--extra_options", "hf_token=false"
    produce(sys.executable, "onnxruntime_genai.models.builder", "-i", folder, "-o", "out", *options)
    report = blockc.assert_valid("out/model.onnx", smol, fail_on="unfused-attention")
    assert len(report.runs) == runs
    assert report.runs[0].outputs["logits"].overall.budget < 1e-5


def test_pytorchs_smollm2(smol):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, attn_implementation="eager"
    )
    inputs = {name: token_inputs()[name] for name in ("input_ids", "attention_mask")}
    graph = export(
        model,
        call_decoder,
        inputs,
        ["logits"],
    )
    blockc.assert_valid(graph, smol)
