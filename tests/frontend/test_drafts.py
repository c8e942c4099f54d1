"""Drafts for bare checkpoints: once their blanks are filled, they must match the module."""

import pytest
import torch
from torch import nn

import blockc
from blockc import InputError
from blockc.spec import read_spec
from examples import own_model
from tests.support import published, randomised, saved, torch_encoder

COMMON = {"block.attention.heads": 4, "block.norm.placement": "pre", "block.norm.eps": 1e-5}
DECODING = COMMON | {"block.attention.causal": True, "embeddings.scale": 1, "head.kind": "language_model"}
QKV = "by_head: ???"


def blanks(spec):
    with pytest.raises(InputError) as caught:
        read_spec(spec)
    assert all(problem.place.line for problem in caught.value.problems)
    return {problem.cause.split("`")[1] for problem in caught.value.problems}


def assert_completes(model, answers, by_head=None, subject=None, **options):
    spec = blockc.import_model(saved(model), "draft.yaml", **options)
    if by_head is not None:
        assert QKV in spec.read_text()
        spec.write_text(spec.read_text().replace(QKV, f"by_head: {by_head}"))
    assert blanks(spec) == set(answers)
    assert blockc.compile(
        spec, set=answers | {"limits.sequence": 24}, against=subject or model
    ).manifest.against


def test_torchs_encoder():
    answers = COMMON | {"block.attention.causal": False, "block.ffn.activation": "gelu"}
    assert_completes(torch_encoder(norm=nn.LayerNorm(32)), answers)


def test_a_users_own_blocks_in_a_training_checkpoint():
    model = randomised(own_model.Encoder())
    written = read_spec(own_model.SPEC, weights="model.pt").written.block
    answers = {
        "block.attention.heads": written.attention.heads,
        "block.attention.causal": written.attention.causal,
        "block.norm.placement": written.norm.placement,
        "block.norm.eps": written.norm.eps,
        "block.ffn.activation": written.ffn.activation,
    }
    assert_completes(
        {"model": model.state_dict(), "ema": model.state_dict()}, answers, subject=model, key="ema"
    )


def test_gpt2s_transposed_matrices():
    assert_completes(published("gpt2"), DECODING | {"block.ffn.activation": "gelu_tanh"}, by_head=False)


def test_neoxs_projections_by_head():
    answers = {
        "block.norm.placement": "parallel",
        "block.ffn.activation": "gelu",
        "positions": {"kind": "rotary", "fraction": 0.25},
    }
    assert_completes(published("gpt_neox", intermediate_size=40), DECODING | answers, by_head=True)


def test_qwen3s_grouped_heads_and_their_norms():
    model = published("qwen3", intermediate_size=40, num_key_value_heads=2, head_dim=12)
    answers = {
        "block.attention.kv_heads": 2,
        "block.attention.head_size": 12,
        "positions": {"kind": "rotary"},
    }
    answers |= {"block.norm.kind": "rms", "block.norm.eps": 1e-6, "block.ffn.activation": "swiglu"}
    assert_completes(model, DECODING | answers)


def test_bert():
    model = published("bert", "AutoModel", intermediate_size=40)
    model.pooler = None
    answers = {"block.norm.placement": "post", "block.norm.eps": 1e-12, "block.ffn.activation": "gelu"}
    assert_completes(model, COMMON | answers | {"block.attention.causal": False, "embeddings.scale": 1})


def test_what_cannot_be_placed_is_listed_and_never_dropped():
    spec = blockc.import_model(saved(torch_encoder().state_dict() | {"mystery\nwidth: 1": torch.ones(5, 7)}))
    assert "weights.layout.ignore.0" in blanks(spec)
    assert "does not compute with: mystery width: 1" in spec.read_text()


def test_the_names_that_a_draft_offers_can_be_ignored_as_they_stand(write_spec):
    source = saved(torch_encoder().state_dict() | {f"layers.{i}.tril": torch.ones(5, 7) for i in (0, 1)})
    assert "does not compute with: layers.{i}.tril" in blockc.import_model(source).read_text()
    layout = {"base": "torch-encoder", "ignore": ["layers.{i}.tril"]}
    assert blockc.compile(write_spec(weights={"source": source, "layout": layout})).passed_check()


def test_a_draft_ignores_only_buffers_by_itself():
    extra = {"position_ids": torch.arange(9)[None], "codes": torch.full((5, 7), 3, dtype=torch.uint8)}
    text = blockc.import_model(saved(torch_encoder().state_dict() | extra)).read_text()
    assert text.endswith("does not compute with: codes\n      - position_ids\n      - ???\n")


def test_a_checkpoint_with_no_layers():
    with pytest.raises(InputError, match="no numbered layers"):
        blockc.import_model(saved(nn.Linear(3, 3)))
