"""`blockc import` compares the spec that it writes with transformers."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import blockc
from blockc import CheckError, InputError
from blockc.frontend.importer import proof
from tests.support import assert_close, cli, edit_json, imported, published

MPNET = """
model_type: mpnet
extends: roberta
config: {relative_attention_num_buckets: 32}
spec:
  embeddings: {token_types: null}
layout:
  prefix: ["", mpnet.]
  map:
    layers.{i}.attention.query: encoder.layer.{i}.attention.attn.q
    layers.{i}.attention.key: encoder.layer.{i}.attention.attn.k
    layers.{i}.attention.value: encoder.layer.{i}.attention.attn.v
    layers.{i}.attention.output: encoder.layer.{i}.attention.attn.o
    layers.{i}.attention.norm: encoder.layer.{i}.attention.LayerNorm
"""


@pytest.fixture
def llama():
    return published("llama", intermediate_size=40)


def own_family(text):
    Path("own.yaml").write_text(f"model_type: llama\nextends: llama\n{text}")
    return "own.yaml"


def test_the_summary_says_what_was_proved_until_the_model_is_changed(llama):
    spec = blockc.import_model("model")
    proved = blockc.compile(spec, set={"limits.batch": 2}).summary()
    assert "matched transformers at import, on up to 64 tokens\n" in proved + "\n"
    assert "not confirmed" not in proved
    assert "matched transformers" not in blockc.compile(spec, set={"block.norm.eps": 1e-3}).summary()


@pytest.mark.parametrize(
    ("fault", "key"),
    [
        ("spec: {block: {ffn: {activation: geglu}}}", "block.ffn.activation"),
        ("spec: {block: {attention: {causal: false}}}", "causal"),
        ("spec: {block: {norm: {eps: 1e-5}}}", "block.norm.eps"),
    ],
)
def test_a_wrong_family_file_fails_and_the_key_is_named(llama, fault, key):
    with pytest.raises(CheckError, match=key):
        blockc.import_model("model", "wrong.yaml", family=own_family(fault), head="none")
    assert not Path("wrong.yaml").exists()


def test_ignoring_a_learned_tensor_is_exit_1():
    published("mpnet", "AutoModel", intermediate_size=40)
    Path("mpnet.yaml").write_text(MPNET)
    with pytest.raises(InputError, match="relative_attention_bias"):
        blockc.import_model("model", family="mpnet.yaml")
    Path("mpnet.yaml").write_text(MPNET + "  ignore: [encoder.relative_attention_bias.weight, pooler.*]\n")
    result = cli("import", "model", "--family", "mpnet.yaml")
    assert (result.returncode, "relative_attention_bias" in result.stderr) == (1, True), result.stderr


def test_the_summary_names_each_tensor_that_a_user_ignores(llama):
    tensors = load_file("model/model.safetensors") | {"probe.weight": torch.ones(3)}
    save_file(tensors, "model/model.safetensors")
    spec = blockc.import_model("model", family=own_family("layout: {ignore: [probe.*]}"))
    (line,) = [line for line in blockc.compile(spec).summary().splitlines() if "IGNORED" in line]
    assert line.split() == ["IGNORED", "probe.weight"]


def test_a_model_that_does_not_fit_is_proved_with_fewer_layers(llama, monkeypatch):
    monkeypatch.setattr(proof, "_MAX_BYTES", 4 * llama.num_parameters() * 3 // 4)
    engine, ids = imported(), torch.tensor([[4, 9, 2]])
    assert "with its first 2 layers" in engine.bundle.summary()
    assert_close(engine.run(input_ids=ids)["logits"], llama(ids).logits.detach())
    with pytest.raises(CheckError):
        blockc.import_model("model", family=own_family("spec: {block: {ffn: {activation: geglu}}}"))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"intermediate_size": 40, "head_dim": 8, "num_key_value_heads": 2, "sliding_window": 9}),
        ("modernbert", {"intermediate_size": 8, "cls_token_id": 2, "sep_token_id": 3}),
        ("gpt2", {}),
        (
            "bart",
            {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
        ),
    ],
)
def test_one_layer_of_any_kind_of_model_is_proved(monkeypatch, model_type, settings):
    monkeypatch.setattr(proof, "_MAX_BYTES", 0)
    published(model_type, "AutoModel", **settings)
    spec = blockc.import_model("model")
    assert "proof: {layers: 1," in spec.read_text()


def test_a_model_that_transformers_does_not_know_is_said_to_be_unproved(llama):
    edit_json("model/config.json", model_type="ours")
    Path("ours.yaml").write_text("model_type: ours\nextends: llama")
    spec = blockc.import_model("model", family="ours.yaml")
    assert "NOT COMPARED with transformers" in spec.read_text()
    assert blockc.compile(spec).manifest.proof is None


def test_the_proof_lapses_with_the_family_file_or_the_config(llama):
    spec = blockc.import_model("model", family=own_family(""))
    own_family("layout: {map: {final_norm: {name: norm, plus: 1}}}")
    assert blockc.compile(spec).manifest.proof is None
    own_family("")
    assert blockc.compile(spec).manifest.proof
    edit_json("model/config.json", hidden_act="gelu")
    assert blockc.compile(spec).manifest.proof is None


def test_a_wide_window_that_the_spec_omits_is_found():
    sizes = {"intermediate_size": 8, "num_hidden_layers": 1, "num_key_value_heads": 4}
    published("mistral", **sizes, sliding_window=100, max_position_embeddings=200)
    Path("own.yaml").write_text("model_type: mistral\nextends: llama\nharmless: [sliding_window]")
    with pytest.raises(CheckError, match="on up to 108 tokens"):
        blockc.import_model("model", family="own.yaml")


def test_transformers_is_no_judge_of_tensors_that_it_cannot_find(llama):
    tensors = load_file("model/model.safetensors")
    tensors["last.weight"] = tensors.pop("model.norm.weight")
    save_file(tensors, "model/model.safetensors")
    spec = blockc.import_model("model", family=own_family("layout: {map: {final_norm: last}}"))
    assert "NOT COMPARED with transformers: transformers does not find model.norm.weight" in spec.read_text()


def test_pooling_a_causal_model_takes_its_last_token(llama):
    ids = torch.tensor([[4, 9, 2]])
    engine = blockc.load(blockc.compile(blockc.import_model("model", head="pooling")))
    assert_close(engine.run(input_ids=ids)["sentence_embedding"], llama.model(ids)[0][:, -1].detach())
