"""Folders that sentence-transformers saves, against what it computes from them."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling
from torch import nn

import blockc
from blockc import InputError
from tests.support import assert_close, cli, edit_json, imported, published, randomised
from tests.support.text_models import bert, chat_model

TEXTS = ["the cats", "a", "query: b c d e f", ""]
PAIRS = [("the cat", "a b c"), ("x", "the cats")]
PROMPTS = {"query": "query: ", "document": ""}
RERANKING = """{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}
{{ eos_token }}Answer{% if add_generation_prompt %}:{% endif %}"""


def stacked(*modules, kind=SentenceTransformer, **options):
    modules = [Transformer("model"), *map(randomised, modules)]
    kind(modules=modules, device="cpu", **options).save("saved", create_model_card=False)
    return kind("saved", device="cpu")


def qwen3(template=None):
    _, tokenizer = chat_model()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.pad_token, tokenizer.model_max_length = "</s>", 60
    tokenizer.chat_template = template or tokenizer.chat_template
    published("qwen3", vocab_size=260, intermediate_size=40, num_key_value_heads=2, head_dim=8)
    tokenizer.save_pretrained("model")


def test_a_chain_of_dense_modules():
    bert()
    theirs = stacked(
        Pooling(32, "max"),
        LayerNorm(32),
        Dense(32, 48, activation_function=nn.GELU(), use_residual=True),
        Dropout(0.5),
        Dense(48, 48, use_residual=True),
        LayerNorm(48),
        Dense(48, 20, bias=False, activation_function=None),
        Normalize(),
    )
    engine = imported("saved")
    assert_close(engine.embed(TEXTS), theirs.encode(TEXTS))
    assert_close(
        engine.embed(TEXTS, dimensions=7), theirs.encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
    )
    assert {
        "2_LayerNorm/model.safetensors",
        "model.safetensors",
    } < engine.bundle.manifest.weights.sha256.keys()
    with pytest.raises(InputError, match="embeddings have 20"):
        engine.embed(TEXTS, dimensions=21)


@pytest.mark.parametrize("mode", ["mean", "max", "cls"])
def test_pooling_without_the_prompt(mode):
    bert()
    theirs = stacked(Pooling(32, mode, include_prompt=False), prompts=PROMPTS)
    engine = imported("saved")
    for prompt in (None, *PROMPTS):
        assert_close(engine.embed(TEXTS, prompt=prompt), theirs.encode(TEXTS, prompt_name=prompt))
    assert engine.tokenize(["a"], prompt="query")["prompt_lengths"].tolist() == [3]
    assert_close(engine.embed(TEXTS, dimensions=5), theirs.encode(TEXTS, truncate_dim=5))


def test_a_saved_truncate_dim():
    bert()
    theirs = stacked(Pooling(32), Normalize(), truncate_dim=9)
    assert_close(imported("saved").embed(TEXTS), theirs.encode(TEXTS))


def test_embedding_gemma():
    _, tokenizer = chat_model()
    tokenizer.chat_template, tokenizer.pad_token = None, "</s>"
    sizes = {"vocab_size": 258, "intermediate_size": 40, "head_dim": 8, "num_key_value_heads": 1}
    windows = {"sliding_window": 6, "sliding_window_pattern": 2, "use_bidirectional_attention": True}
    published("gemma3_text", "AutoModel", folder="gemma", **sizes, **windows)
    tokenizer.save_pretrained("gemma")
    dense = (randomised(Dense(*each, bias=False, activation_function=None)) for each in ((32, 64), (64, 32)))
    theirs = SentenceTransformer(
        modules=[Transformer("gemma"), Pooling(32), *dense, Normalize()], prompts=PROMPTS
    )
    theirs.save("saved", create_model_card=False)
    assert_close(imported("saved").embed(TEXTS, prompt="query"), theirs.encode_query(TEXTS))


def test_the_encoder_of_t5_makes_embeddings():
    bert()
    published("t5", "AutoModelForSeq2SeqLM", d_model=32, d_kv=8, d_ff=40, num_layers=2, num_heads=4)
    theirs = stacked(Pooling(32), Dense(32, 16))
    assert_close(imported("saved").embed(TEXTS), theirs.encode(TEXTS))
    assert "t5-encoder" in blockc.import_model("model", head="pooling").read_text()


def test_a_decoder_embeds_through_its_chat_template():
    qwen3()
    theirs = stacked(Pooling(32, "lasttoken"), Normalize(), prompts=PROMPTS)
    engine, texts = imported("saved"), [*TEXTS, "long " * 30]
    for prompt in (None, "query"):
        assert_close(
            engine.embed(texts, prompt=prompt, truncate=True), theirs.encode(texts, prompt_name=prompt)
        )
    with pytest.raises(InputError, match=r"`texts\[4\]` is longer than the 60 tokens"):
        engine.embed(texts)
    assert engine.tokenize(["</s>"])["input_ids"][0].tolist().count(257) == 1


def test_a_reranker_that_scores_yes_against_no():
    qwen3(RERANKING)
    pairs = [*PAIRS, ("why", "because " * 30)]
    plain = CrossEncoder("model", device="cpu")
    engine = blockc.load(blockc.compile(blockc.import_model("model", head="yes_no")))
    assert engine.bundle.manifest.proof
    assert_close(engine.score(pairs, truncate=True), plain.predict(pairs))
    plain[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    plain.prompts, plain.default_prompt_name = {"task": "Judge"}, "task"
    plain.save("saved", create_model_card=False)
    assert_close(imported("saved").score(pairs, truncate=True), plain.predict(pairs))


def test_a_template_that_drops_the_pair_is_refused():
    qwen3("{% for each in messages if each.role == 'user' %}{{ each.content }}{% endfor %}")
    spec = blockc.import_model("model", head="yes_no")
    with pytest.raises(InputError, match="leaves out the role `query` and `document`"):
        blockc.compile(spec)
    engine = blockc.load(
        blockc.compile(
            spec, set={"text.template.jinja": "{{ messages[0].content }}?{{ messages[1].content }}"}
        )
    )
    assert engine.decode(engine.tokenize([("a", "b")])["input_ids"][0]) == "a?b"


def test_a_reranker_made_of_dense_modules():
    bert()
    scoring = Dense(32, 1, activation_function=None, module_output_name="scores")
    theirs = stacked(Pooling(32, "cls"), Dense(32, 32), LayerNorm(32), scoring, kind=CrossEncoder)
    assert_close(imported("saved").score(PAIRS), theirs.predict(PAIRS))


def test_splade():
    bert("AutoModelForMaskedLM")
    theirs = SparseEncoder("model", device="cpu")
    theirs.save("saved", create_model_card=False)
    expected = theirs.encode(TEXTS, convert_to_sparse_tensor=False).numpy()
    engine = imported("saved")
    assert_close(engine.embed(TEXTS), expected)
    assert np.array_equal(engine.embed(TEXTS) > 0, expected > 0)
    bare = blockc.load(blockc.compile(blockc.import_model("model", head="splade")))
    assert_close(bare.embed(TEXTS), expected)
    assert (
        f"{np.count_nonzero(expected[0])} in all  the cats" in cli("run", bare.bundle.path, TEXTS[0]).stdout
    )
    with pytest.raises(InputError, match="is a token"):
        engine.embed(TEXTS, dimensions=3)
    edit_json("saved/1_SpladePooling/config.json", pooling_strategy="sum")
    with pytest.raises(InputError, match='`pooling_strategy: "sum"`'):
        imported("saved")


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([Pooling(32), Normalize(), Dense(32, 8)], "`Dense` is not modelled as module 3"),
        ([Pooling(32), Dense(32, 8, activation_function=nn.Mish())], "activation.Mish`"),
        ([Dense(32, 8, module_input_name="token_embeddings")], "`Dense` is not modelled as module 1"),
        ([Pooling(32), LayerNorm(32), LayerNorm(32)], "`LayerNorm` is not modelled as module 3"),
    ],
)
def test_other_modules_are_refused_by_name(modules, message):
    bert()
    stacked(*modules)
    with pytest.raises(InputError, match=message):
        blockc.import_model("saved")


def test_a_long_setting_is_named_and_not_cut_off():
    bert()
    stacked(Pooling(32))
    edit_json("saved/sentence_bert_config.json", query_expansion={"words": ["word"] * 50})
    with pytest.raises(InputError, match=r"`query_expansion` in sentence_bert_config\.json is not modelled"):
        blockc.import_model("saved")
