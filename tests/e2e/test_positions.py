"""Positional encodings against outside code, and the rules of their keys."""

import math

import numpy as np
import pytest
import torch
import transformers
import yaml
from transformers.models.distilbert.modeling_distilbert import create_sinusoidal_embeddings
from transformers.models.marian.modeling_marian import MarianSinusoidalPositionalEmbedding

import blockc
from blockc import InputError
from blockc.backends import BACKENDS
from blockc.dtypes import DType
from blockc.frontend.weights import load_weights
from blockc.ir.builder import build_graph
from blockc.onnx.lowering import lower
from blockc.spec import read_spec
from tests.support import (
    DECODER,
    TINY,
    assert_close,
    edit_json,
    imported,
    merged,
    published,
    randomised,
    saved,
    states,
)

ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA = {"intermediate_size": 40, "head_dim": 16, "rope_theta": 100}
IDS = torch.randint(2, 50, (1, 60), generator=torch.Generator().manual_seed(0))


def assert_logits_match(engine, model, ids=IDS):
    assert_close(engine.run(input_ids=ids)["logits"], model(ids).logits.detach())


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2, "beta_slow": 0.3, "truncate": False, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.8, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, **ORIGINAL},
    ],
    ids=lambda scaling: "-".join(map(str, scaling.values())),
)
def test_each_scaling_before_and_beyond_the_original_context(scaling):
    model = published("llama", **LLAMA, rope_scaling=scaling)
    engine = imported()
    for length in (9, 60):
        assert_logits_match(engine, model, IDS[:, :length])
    unscaled = imported(set={"positions.scaling": None})
    assert np.abs(unscaled.run(input_ids=IDS)["logits"] - engine.run(input_ids=IDS)["logits"]).max() > 1e-2


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, 64),
        ({"rope_type": "longrope", "short_factor": [1.0, 2.0] * 4, "long_factor": [9.0] * 8, **ORIGINAL}, 16),
    ],
)
def test_scaling_that_depends_on_the_batch_stops_at_the_original_context(scaling, limit):
    model = published("llama", **LLAMA, rope_scaling=scaling)
    engine = imported()
    assert engine.signature.max_sequence == limit
    assert_logits_match(engine, model, IDS[:, :limit])
    with pytest.raises(InputError, match=f"beyond {limit} tokens, `{scaling['rope_type']}` changes"):
        imported(set={"limits.sequence": limit + 1})


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"rope_type": "proportional"}, "scaling `proportional`"),
        ({"type": "mrope"}, "scaling `mrope`"),
        ({"rope_type": "linear", "factor": 2, "alpha": 3}, "`alpha: 3`"),
        ({"rope_type": "default", "partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ({"rope_type": "linear"}, "scaling.factor`: it is required"),
    ],
)
def test_unknown_rotary_settings_are_refused(parameters, words):
    published("llama", **LLAMA)
    edit_json("model/config.json", rope_parameters=parameters)
    with pytest.raises(InputError, match=words):
        blockc.import_model("model")


def test_interleaved_partial_rotary_and_a_shared_norm_are_gpt_j(build, options):
    config = transformers.GPTJConfig(
        vocab_size=50, n_embd=32, n_layer=2, n_head=4, rotary_dim=4, n_positions=64
    )
    model = randomised(transformers.GPTJForCausalLM(config))
    names = {
        "attention.norm": "ln_1",
        "attention.output": "attn.out_proj",
        "ffn.up": "mlp.fc_in",
        "ffn.down": "mlp.fc_out",
    }
    names |= {f"attention.{name}": f"attn.{name[0]}_proj" for name in ("query", "key", "value")}
    names = {f"layers.{{i}}.{ours}": f"h.{{i}}.{theirs}" for ours, theirs in names.items()}
    names |= {"embeddings.token": "wte", "final_norm": "ln_f", "head.output": "lm_head"}
    engine = build(
        options,
        embeddings={"vocab": 50},
        positions={"kind": "rotary", "pairs": "interleaved", "fraction": 0.5},
        block={
            "norm": {"placement": "parallel_shared"},
            "attention": {"causal": True, "bias": False},
            "ffn": {"activation": "gelu_tanh"},
        },
        final_norm=True,
        head={"kind": "language_model", "bias": True},
        weights={"source": saved(model), "layout": {"prefix": "transformer", "map": names}},
    )
    assert_logits_match(engine, model, IDS[:, :48])


@pytest.mark.parametrize("heads", [4, 6])
def test_alibi_is_blooms(build, options, heads):
    model = randomised(
        transformers.BloomForCausalLM(
            transformers.BloomConfig(vocab_size=50, hidden_size=48, n_layer=2, n_head=heads)
        )
    )
    names = {
        "attention.norm": "input_layernorm",
        "attention.output": "self_attention.dense",
        "ffn.norm": "post_attention_layernorm",
    }
    names |= {"ffn.up": "mlp.dense_h_to_4h", "ffn.down": "mlp.dense_4h_to_h"}
    names = {f"layers.{{i}}.{ours}": f"h.{{i}}.{theirs}" for ours, theirs in names.items()}
    names |= {"embeddings.token": "word_embeddings", "embeddings.norm": "word_embeddings_layernorm"}
    names |= {"final_norm": "ln_f", "head.output": "lm_head"}
    names["layers.{i}.attention.query+key+value"] = {
        "name": "h.{i}.self_attention.query_key_value",
        "by_head": True,
    }
    engine = build(
        options,
        width=48,
        embeddings={"vocab": 50, "norm": True},
        positions={"kind": "alibi"},
        block={"attention": {"heads": heads, "causal": True}, "ffn": {"activation": "gelu_tanh"}},
        final_norm=True,
        head={"kind": "language_model", "tied": True},
        weights={"source": saved(model), "layout": {"prefix": "transformer", "map": names}},
    )
    assert_logits_match(engine, model, IDS[:, :48])


@pytest.mark.parametrize("pairs", [None, "halves"])
def test_sinusoids_are_distilberts_or_marians(build, pairs):
    table = torch.zeros(48, 32)
    if pairs:
        table = MarianSinusoidalPositionalEmbedding(48, 32).create_weight()
    else:
        create_sinusoidal_embeddings(48, 32, table)
    x = states(2, 48, 32)
    found = build(positions={"kind": "sinusoidal", "pairs": pairs}).run(hidden_states=x)
    assert_close(
        found["last_hidden_state"], build().run(hidden_states=x + table.numpy())["last_hidden_state"]
    )


@pytest.mark.parametrize(("dtype", "bits"), [("fp32", 24), ("fp16", 11), ("bf16", 8)])
def test_rotary_tables_are_rounded_once_at_the_last_position(write_spec, dtype, bits):
    file = read_spec(write_spec(**merged(DECODER, {"limits": {"sequence": 131072}})))
    graph = lower(
        build_graph(file.spec, load_weights(file).parameters), BACKENDS["cuda"].lowering(DType(dtype))
    ).model.graph
    cos, sin = (
        x.const_value.numpy()[-1].astype(float) for x in graph.initializers.values() if x.shape == (131072, 8)
    )
    angles = [131071 * 10000 ** (-pair / 8) for pair in range(8)]
    np.testing.assert_allclose(cos, list(map(math.cos, angles)), rtol=1.001 * 2.0**-bits)
    np.testing.assert_allclose(sin, list(map(math.sin, angles)), rtol=1.001 * 2.0**-bits)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"positions": {"kind": "learned"}}, "`positions.size`: it is required"),
        ({"positions": {"kind": "alibi", "base": 5}}, "`positions.base`: it has no effect"),
        ({"positions": {"kind": "rotary", "size": 5}}, "`positions.size`: it has no effect"),
        ({"positions": {"kind": "rotary", "fraction": 0.4}}, "rotate 3 channels of a head of 8"),
        ({"positions": {"kind": "learned", "size": 49, "offset": 2}}, "more than the 47 learned"),
        (
            {"positions": {"kind": "rotary", "scaling": {"kind": "yarn", "factor": 2}}},
            "original`: it is required",
        ),
        ({"positions": {"kind": "rotary", "scaling": {"kind": "ntk"}}}, "scaling.kind` cannot be `ntk`"),
        ({"overrides": [{"layers": 0, "positions": {"base": 5}}]}, "only rotary positions can differ"),
        (
            {"width": 33, "block": {"attention": {"heads": 3}}, "positions": {"kind": "sinusoidal"}},
            "even `width`",
        ),
        ({"head": {"kind": "language_model"}}, "needs tokens"),
        ({"head": {"kind": "language_model"}, "embeddings": {"vocab": 9}}, "must not see later tokens"),
        (merged(DECODER, {"head": {"stop": [50]}}), "50 is no token"),
        (merged(DECODER, {"head": {"labels": 2}}), "`head.labels`: it has no effect"),
        ({"head": {"kind": "sequence_classification", "labels": 2}}, "`head.pool`: it is required"),
        ({"head": {"kind": "token_classification", "labels": "many"}}, "`head.labels` cannot be `many`"),
        (
            {"block": {"norm": {"placement": "post"}, "attention": {"input_norm": False}}},
            "only `pre` placement",
        ),
        ({"block": {"attention": {"bias": "some"}}}, "`block.attention.bias` cannot be `some`"),
        ({"text": True}, "takes no tokens"),
    ],
)
def test_keys_that_do_not_fit_are_refused(write_spec, changes, words):
    with pytest.raises(InputError, match=words):
        read_spec(write_spec(yaml.safe_dump(merged(TINY, changes))))


def test_against_finds_the_wrong_pairing():
    model = published("llama", **LLAMA)
    assert imported(against=model).bundle.manifest.against.outputs["logits"].passed
    with pytest.raises(blockc.CheckError, match=r"they match with `positions\.pairs: halves`"):
        imported(against=model, set={"positions.pairs": "interleaved"})
