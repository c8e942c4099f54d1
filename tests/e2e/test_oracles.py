"""Engines against outside code. The reference shares the parser and layouts, so it cannot stand in."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import blockc
from examples import own_model, rank_sentences
from tests.support import (
    MASK,
    ROOT,
    assert_close,
    assert_padding_rule,
    randomised,
    saved,
    states,
    torch_encoder,
)


@pytest.mark.parametrize("placement", ["pre", "post"])
@pytest.mark.parametrize(
    ("activation", "width", "heads", "hidden"), [("relu", 21, 3, 37), ("gelu", 35, 5, 1), ("gelu", 32, 4, 64)]
)
def test_torch_encoder(build, options, placement, activation, width, heads, hidden):
    model = torch_encoder(width, heads, hidden, activation=activation, norm_first=placement == "pre")
    block = {
        "norm": {"placement": placement},
        "attention": {"heads": heads},
        "ffn": {"activation": activation, "hidden": hidden},
    }
    engine = build(
        options, width=width, block=block, weights={"source": saved(model), "layout": "torch-encoder"}
    )
    assert_padding_rule(engine, model, states(*MASK.shape, width))


def test_torch_encoder_causal_without_biases_and_with_a_final_norm(build, options):
    model = torch_encoder(bias=False, layer_norm_eps=1e-2, norm=nn.LayerNorm(32))
    block = {
        "norm": {"bias": False, "eps": 1e-2},
        "attention": {"bias": False, "causal": True},
        "ffn": {"bias": False},
    }
    engine = build(
        options, block=block, final_norm={"bias": True, "eps": 1e-5}, weights={"source": saved(model)}
    )
    causal = nn.Transformer.generate_square_subsequent_mask
    assert_padding_rule(engine, lambda x: model(x, causal(x.shape[1])), states(*MASK.shape, 32))


@pytest.mark.parametrize("causal", [False, True])
def test_window(build, options, causal):
    model = torch_encoder()
    engine = build(
        options, block={"attention": {"window": 3, "causal": causal}}, weights={"source": saved(model)}
    )

    def windowed(x):
        behind = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        return model(x, (behind.abs() >= 3) | ((behind < 0) & causal))

    assert_padding_rule(engine, windowed, states(*MASK.shape, 32))


def test_layers_that_differ(build, options):
    model = torch_encoder()
    model.layers[1] = torch_encoder(heads=2, hidden=9, activation="relu", norm_first=False).layers[0]
    other = {
        "layers": 1,
        "norm": {"placement": "post"},
        "attention": {"heads": 2},
        "ffn": {"activation": "relu", "hidden": 9},
    }
    engine = build(options, overrides=[other], weights={"source": saved(model)})
    assert_padding_rule(engine, model, states(*MASK.shape, 32))


@pytest.mark.parametrize(
    ("name", "function"),
    [("silu", functional.silu), ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh"))],
)
def test_other_plain_activations(build, options, name, function):
    model = torch_encoder(activation=function)
    engine = build(options, block={"ffn": {"activation": name}}, weights={"source": saved(model)})
    assert_padding_rule(engine, model, states(*MASK.shape, 32))


@pytest.mark.parametrize(
    ("ours", "theirs", "kv_heads", "head_size"),
    [
        ("swiglu", "silu", 2, 8),
        ("geglu", "gelu", 1, 6),
        ("geglu_tanh", "gelu_pytorch_tanh", 4, 16),
        ("reglu", "relu", 2, 10),
        ("glu", "sigmoid", 1, 8),
    ],
)
def test_llama_blocks(build, options, ours, theirs, kv_heads, head_size):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=kv_heads, head_dim=head_size, hidden_act=theirs, rms_norm_eps=1e-6,
    )  # fmt: skip
    model = randomised(transformers.LlamaModel(config))
    names = {"attention.norm": "input_layernorm", "ffn.norm": "post_attention_layernorm"}
    names |= {
        f"attention.{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")
    }
    names |= {f"ffn.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    mapping = {f"layers.{{i}}.{left}": f"layers.{{i}}.{right}" for left, right in names.items()}
    engine = build(
        options,
        embeddings={"vocab": 50, "scale": 3},
        final_norm=True,
        block={
            "norm": {"kind": "rms", "eps": 1e-6},
            "attention": {"kv_heads": kv_heads, "head_size": head_size, "causal": True, "bias": False},
            "ffn": {"activation": ours, "hidden": 40, "bias": False},
        },
        weights={
            "source": saved(model),
            "layout": {"map": mapping | {"embeddings.token": "embed_tokens", "final_norm": "norm"}},
        },
    )

    def unrotated(ids):  # rotary encoding is the identity at position 0
        scaled = 3 * model.embed_tokens(ids)
        return model(None, torch.ones_like(ids), torch.zeros_like(ids), inputs_embeds=scaled)[0]

    assert_padding_rule(engine, unrotated, np.random.default_rng(0).integers(50, size=MASK.shape))


@pytest.mark.parametrize(
    ("pool", "pick"), [("mean", lambda x: x.mean(0)), ("first", lambda x: x[0]), ("last", lambda x: x[-1])]
)
def test_bert_with_token_types_and_pooling(build, options, pool, pick):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
        intermediate_size=128, max_position_embeddings=48, type_vocab_size=3,
    )  # fmt: skip
    model = randomised(transformers.BertForPreTraining(config))
    model.save_pretrained("bert", max_shard_size="30KB")
    engine = build(
        options,
        embeddings={"vocab": 50, "token_types": 3, "norm": True},
        positions={"kind": "learned", "size": 48},
        block={"norm": {"placement": "post", "eps": 1e-12}},
        head={"kind": "pooling", "pool": pool},
        weights={"source": "bert", "layout": "bert"},
    )
    ids, types = torch.randint(50, MASK.shape), torch.randint(3, MASK.shape)
    found = engine.run(input_ids=ids, token_type_ids=types, attention_mask=MASK)
    for row, real in enumerate(MASK[:-1] == 1):
        expected = model.bert(ids[None, row, real], token_type_ids=types[None, row, real])[0][0].detach()
        assert_close(found["last_hidden_state"][row, real], expected)
        assert_close(found["sentence_embedding"][row], pick(expected))
    assert not found["sentence_embedding"][-1].any()


def test_a_users_own_blocks_in_a_training_checkpoint(options):
    model = randomised(own_model.Encoder())
    checkpoint = {
        "model": nn.DataParallel(model).state_dict(),
        "optimizer": torch.optim.SGD(model.parameters()).state_dict(),
    }
    engine = blockc.load(blockc.compile(own_model.SPEC, weights=saved(checkpoint), **options))
    assert_padding_rule(engine, model, states(*MASK.shape, 64))


def test_the_own_model_example(capsys):
    own_model.main()
    assert "the spec matches your Encoder" in capsys.readouterr().out


def test_the_classic_spec_is_torchs_encoder_layer():
    model = torch_encoder(512, 8, 2048, layers=1, activation="relu")
    engine = blockc.load(blockc.compile(ROOT / "specs/classic.yaml", weights=saved(model)))
    assert_padding_rule(engine, model, states(*MASK.shape, 512))


def test_minilm_on_real_sentences(capsys):
    bundle = blockc.compile(ROOT / "specs/minilm.yaml")
    weights = bundle.manifest.weights
    texts = [rank_sentences.QUESTION, *rank_sentences.SENTENCES, "Über den Wolken. " * 30]
    batch = transformers.AutoTokenizer.from_pretrained(weights.source, revision=weights.revision)(
        texts, padding=True, return_tensors="pt"
    )
    hidden = transformers.AutoModel.from_pretrained(weights.source, revision=weights.revision)(**batch)[
        0
    ].detach()
    expected = functional.normalize((hidden * batch["attention_mask"][..., None]).sum(1))
    np.testing.assert_allclose(blockc.load(bundle).embed(texts), expected, rtol=0, atol=1e-5)

    rank_sentences.main("build/minilm")
    best = "".join(capsys.readouterr().out.splitlines()[1:3])
    assert "Compiling a neural network" in best
    assert "Dropping padded tokens" in best


@pytest.mark.slow
def test_bert_base_with_its_old_tensor_names():
    source = "google-bert/bert-base-uncased"
    sizes = {"width": 768, "layers": 12, "block.ffn.hidden": 3072}
    model = transformers.AutoModel.from_pretrained(source)
    manifest = blockc.compile(ROOT / "specs/minilm.yaml", weights=source, set=sizes, against=model).manifest
    assert manifest.against.outputs["last_hidden_state"].overall.error < 1e-5
    assert len(manifest.weights.revision) == 40
