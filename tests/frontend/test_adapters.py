"""Bottleneck adapters against their formula, and LoRA against peft."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.nn import functional

import blockc
from blockc import CheckError, InputError
from blockc.frontend.weights.tensors import Scaled
from blockc.ir import ops
from tests.support import (
    MASK,
    assert_close,
    assert_padding_rule,
    cli,
    edit_json,
    graph_of,
    imported,
    published,
    randomised,
    saved,
    states,
    torch_encoder,
)
from tests.support.text_models import bert, chat_model

IDS = torch.tensor([[5, 9, 7, 30, 2, 8, 11], [4, 17, 3, 3, 40, 6, 21]])
LLAMA = {"intermediate_size": 40, "num_key_value_heads": 2}


@pytest.mark.parametrize("placement", ["serial", "parallel"])
def test_a_bottleneck_adapter(build, options, placement):
    model = torch_encoder(layers=1)
    layer = model.layers[0]
    layer.adapter = randomised(nn.Sequential(nn.Linear(32, 5), nn.Tanh(), nn.Linear(5, 32)))

    def oracle(x):
        normed = layer.norm1(x)
        x = x + layer.self_attn(normed, normed, normed)[0]
        result = layer.linear2(functional.gelu(layer.linear1(layer.norm2(x))))
        return x + result + 3 * layer.adapter(result if placement == "serial" else layer.norm2(x))

    names = {
        f"layers.{{i}}.ffn.adapter.{ours}": f"layers.{{i}}.adapter.{at}"
        for ours, at in (("down", 0), ("up", 2))
    }
    engine = build(
        options,
        layers=1,
        block={"ffn": {"adapter": {"size": 5, "placement": placement, "activation": "tanh", "scale": 3}}},
        weights={"source": saved(model), "layout": {"base": "torch-encoder", "map": names}},
    )
    assert_padding_rule(engine, oracle, states(*MASK.shape, 32))


@torch.no_grad()
def adapted(base, folder, **settings):
    """Saves a random adapter, and returns peft's merged model."""
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.normal_(0, 0.1)
    model.save_pretrained(folder)
    return model.merge_and_unload().eval()


def switchable(*names):
    return {"lora": {"mode": "switchable", "adapters": {name: f"./{name}" for name in names}}}


@pytest.mark.parametrize(
    ("model_type", "config", "settings"),
    [
        ("llama", LLAMA, {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", LLAMA, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 30}}),
        ("llama", LLAMA, {"target_modules": ["lm_head", "down_proj"]}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("gpt_neox", {"intermediate_size": 40}, {"target_modules": ["query_key_value"]}),
        ("phi3", LLAMA, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    ],
)
@torch.no_grad()
def test_merged_and_switchable_match_peft(model_type, config, settings):
    expected = adapted(published(model_type, **config), "a", **settings)(IDS).logits
    assert_close(imported(set={"lora": "./a"}).run(input_ids=IDS)["logits"], expected)
    assert_close(imported(set=switchable("a")).run(input_ids=IDS, adapter="a")["logits"], expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_an_adapter_changes_only_the_tied_matrix_that_it_names(settings):
    base = published("llama", **LLAMA, tie_word_embeddings=True)
    adapted(base, "a", **settings)
    expected = peft.PeftModel.from_pretrained(base, "a").eval()(IDS).logits
    assert_close(imported(set={"lora": "./a"}).run(input_ids=IDS)["logits"], expected)


@pytest.mark.parametrize(
    ("model_type", "kind"), [("bert", "PreTraining"), ("roberta", "MaskedLM"), ("llama", "CausalLM")]
)
@torch.no_grad()
def test_import_finds_an_adapters_base_and_head(model_type, kind):
    published(model_type, f"AutoModelFor{kind}", intermediate_size=40)
    base = transformers.AutoModelForSequenceClassification.from_pretrained("model", num_labels=3)
    model = adapted(base, "a", task_type="SEQ_CLS")
    assert_close(imported("a").run(input_ids=IDS)["logits"], model(IDS).logits)
    with pytest.raises(InputError, match="give the adapter's folder to `blockc import`"):
        blockc.compile(blockc.import_model("model", head="none"), set={"lora": "./a"})


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [50, 51]},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_an_adapter_that_adds_tokens_imports(settings):
    published("llama", **LLAMA)
    base, ids = transformers.AutoModelForCausalLM.from_pretrained("model"), torch.tensor([[3, 51, 7, 50]])
    base.resize_token_embeddings(52)
    model = adapted(base, "a", task_type="CAUSAL_LM", **settings)
    assert_close(imported("a").run(input_ids=ids)["logits"], model(ids).logits)


def test_switchable_adapters_must_share_the_chat_template():
    base, tokenizer = chat_model()
    adapted(base, "a")
    tokenizer.save_pretrained("a")
    assert imported(set=switchable("a")).tokenizer
    Path("a/chat_template.jinja").write_text("its own")
    with pytest.raises(InputError, match="`a` has another tokenizer or chat template"):
        imported(set=switchable("a"))
    assert imported(set={"lora": "./a"}).prompt_length([{"role": "user", "content": ""}]) == len("its own")


def test_an_adapters_own_limit_prompts_and_pooling_win():
    bert()
    SentenceTransformer("model").save("base", create_model_card=False)
    tuned = SentenceTransformer("base", prompts={"query": "query: "}, default_prompt_name="query")
    tuned.max_seq_length = 20
    tuned.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=4, init_lora_weights=False))
    tuned.save("tuned", create_model_card=False)
    edit_json("tuned/1_Pooling/config.json", pooling_mode="lasttoken")
    texts = ["the cat", "a b c " * 5, "a b c " * 9]
    assert_close(imported("tuned").embed(texts, truncate=True), SentenceTransformer("tuned").encode(texts))


@torch.no_grad()
def test_text_takes_an_adapter_for_each_row():
    bert()
    base = transformers.AutoModel.from_pretrained("model")
    models, texts = {None: base, "a": adapted(base, "a")}, ["the cat", "a b c d", "z"]
    engine = blockc.load(blockc.compile(blockc.import_model("model", head="pooling"), set=switchable("a")))
    expected = [
        models[name](torch.tensor(engine.tokenize([text])["input_ids"])).last_hidden_state[0].mean(0)
        for text, name in zip(texts, ["a", None, "a"], strict=True)
    ]
    assert_close(engine.embed(texts, adapter=["a", None, "a"]), torch.stack(expected))
    assert f"{expected[0][0]:7.4f}" in cli("run", engine.bundle.path, texts[0], "--adapter", "a").stdout


def test_a_merged_adapter_costs_nothing():
    adapted(published("llama", **LLAMA), "a")
    base, tuned = (
        imported(output=name, set=changes).bundle
        for name, changes in (("base", {}), ("tuned", {"lora": "./a"}))
    )
    assert graph_of(base) == graph_of(tuned)
    assert "adapter_model.safetensors" in tuned.manifest.weights.lora["adapter"].sha256


@torch.no_grad()
def test_one_engine_switches_between_calls_rows_and_threads(options):
    base = published("llama", **LLAMA)
    models = {
        None: base,
        "a": adapted(base, "a"),
        "b": adapted(base, "b", r=2, target_modules=["v_proj", "up_proj"]),
    }
    engine, order = imported(set=switchable("a", "b"), **options), [None, "a", "b", "a", None]
    logits = {name: model(IDS).logits for name, model in models.items()}
    tokens = {
        name: model.generate(IDS, max_new_tokens=8, do_sample=False)[:, 7:].tolist()
        for name, model in models.items()
    }
    assert len({str(each) for each in tokens.values()}) == 3

    def call(name):
        assert_close(engine.run(input_ids=IDS, adapter=name)["logits"], logits[name])
        return engine.generate(IDS, 8, adapter=name)

    assert list(map(call, order)) == [tokens[name] for name in order]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, order * 8)) == [tokens[name] for name in order * 8]
    assert engine.generate(IDS, 8, adapter=["b", None]) == [tokens["b"][0], tokens[None][1]]
    assert_close(
        engine.new_cache(2, adapter=["a", "b"]).extend(IDS),
        torch.stack([logits["a"][0, -1], logits["b"][1, -1]]),
    )
    for adapter, words in (("c", "no adapter `c`"), (["a"], "1 items for 2 rows")):
        with pytest.raises(InputError, match=words):
            engine.run(input_ids=IDS, adapter=adapter)


@torch.no_grad()
def test_a_retrained_classifier_biases_and_tables_are_merged():
    base = published("bert", "AutoModelForSequenceClassification", intermediate_size=40)
    model = adapted(base, "a", task_type="SEQ_CLS", bias="all", target_modules=["query", "word_embeddings"])
    engine = imported(set={"lora": "./a"})
    assert_close(engine.run(input_ids=IDS)["logits"], model(IDS).logits)
    with pytest.raises(InputError, match="cannot replace whole tensors"):
        imported(set=switchable("a"))
    with pytest.raises(InputError, match=r"takes `lora\.mode: switchable`"):
        engine.run(input_ids=IDS, adapter="a")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "`use_dora: true`"),
        ({"init_lora_weights": "pissa"}, '`init_lora_weights: "pissa"`'),
        ({"peft_type": "IA3"}, '`peft_type: "IA3"`'),
        ({"ensure_weight_tying": True}, "`ensure_weight_tying: true`"),
        ({"new_idea": 3}, "`new_idea: 3`"),
        ({"lora_alpha": "much"}, "no usable alpha"),
    ],
)
def test_an_adapter_that_is_not_plain_lora_is_refused(changes, words):
    adapted(published("llama", **LLAMA), "a")
    edit_json("a/adapter_config.json", **changes)
    with pytest.raises(InputError, match=words):
        imported(set={"lora": "./a"})


def test_an_adapter_for_another_model_is_refused():
    adapted(published("llama", **LLAMA, num_hidden_layers=4), "deeper")
    adapted(published("llama", intermediate_size=40), "wider")
    published("llama", **LLAMA)
    for folder, words in (
        ("deeper", r"changes model\.layers\.3\."),
        ("wider", "in the adapter"),
        ("model", "has no adapter_config"),
    ):
        with pytest.raises(InputError, match=words):
            imported(set={"lora": f"./{folder}"})


def test_the_check_tries_every_adapter(write_spec, plant):
    adapters = {name: {"targets": "key"} for name in "abcd"} | {"e": {"targets": "down"}}
    plant("layers.1.ffn.down.lora.up", lambda node, _: ops.Linear(Scaled(node.op.weight, 0.99), None))
    with pytest.raises(CheckError, match=r"first stage that is wrong is `layers\.1\.ffn`"):
        blockc.compile(write_spec(lora={"mode": "switchable", "adapters": adapters}))
