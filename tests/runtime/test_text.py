"""Text in and out, against transformers' tokenizers and sentence-transformers."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer

import blockc
from blockc import InputError
from blockc.runtime.shortening import Shortener
from tests.support import assert_close, cli, edit_json, imported
from tests.support.text_models import WORDS, bert, chat_model

TEXTS = ["The cats", "a b c d e f g h i j k l m n o p", "", "  É z ", "the [MASK] cat"]
PAIRS = [("the cat", text) for text in TEXTS] + [(TEXTS[1], TEXTS[1])]
CHAT = [{"role": "system", "content": "é <b> {{ 7 * 7 }}"}, {"role": "user", "content": "Hi"}]


def sentence_model(pooling="mean", extra=(), transformer=None, **settings):
    bert(lower=not transformer)
    parts = [modules.Transformer("model", **transformer or {}), modules.Pooling(32, pooling), *extra]
    SentenceTransformer(modules=parts, **settings).save("sentences", create_model_card=False)
    return SentenceTransformer("sentences")


@pytest.fixture
def chatty():
    return chat_model()


@pytest.mark.parametrize(
    ("pooling", "extra"), [("mean", [modules.Normalize()]), ("cls", []), ("lasttoken", [])]
)
def test_embed_is_encode(pooling, extra):
    oracle = sentence_model(pooling, extra)
    engine = imported("sentences", set={"limits.batch": 2})
    shutil.rmtree("sentences")
    assert_close(engine.embed(TEXTS, truncate=True), oracle.encode(TEXTS))
    assert engine.embed([]).shape == (0, 32)


def test_prompts():
    oracle = sentence_model(prompts={"query": "query: ", "document": "d: "}, default_prompt_name="document")
    engine = imported("sentences")
    assert_close(engine.embed(TEXTS, truncate=True), oracle.encode(TEXTS))
    assert_close(engine.embed(TEXTS, prompt="query", truncate=True), oracle.encode_query(TEXTS))
    assert_close(engine.embed(TEXTS, prompt="", truncate=True), oracle.encode(TEXTS, prompt=""))
    with pytest.raises(InputError, match="did you mean `query`"):
        engine.embed(TEXTS, prompt="querry")


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
def test_the_older_files_of_sentence_transformers(kind):
    sentence_model(transformer={"max_seq_length": 12})
    Path("sentences/sentence_bert_config.json").unlink()
    Path(f"sentences/sentence_{kind}_config.json").write_text(
        json.dumps({"max_seq_length": 7, "do_lower_case": True})
    )
    old = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    Path("sentences/1_Pooling/config.json").write_text(json.dumps(old))
    assert_close(
        imported("sentences").embed(TEXTS, truncate=True), SentenceTransformer("sentences").encode(TEXTS)
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"extra": [modules.WeightedLayerPooling(32, 3, 1)]},
            "module `.*WeightedLayerPooling` is not modelled",
        ),
        ({"pooling": "weightedmean"}, "pooling mode `weightedmean`"),
        ({"pooling": ("cls", "mean")}, r"pooling mode `cls \+ mean`"),
        ({"transformer": {"query_length": 5}}, "`query_length: 5`"),
    ],
)
def test_modules_that_are_not_modelled_are_refused(settings, words):
    sentence_model(**settings)
    with pytest.raises(InputError, match=words):
        blockc.import_model("sentences")
    assert "\nhead:" not in blockc.import_model("sentences", head="none").read_text()


@pytest.mark.parametrize(
    ("labels", "config"),
    [
        (1, {}),
        (3, {}),
        (1, {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        (1, {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
    ],
)
def test_score_is_predict(labels, config):
    bert("AutoModelForSequenceClassification", num_labels=labels)
    edit_json("model/config.json", **config)
    oracle = CrossEncoder("model")
    oracle.save("saved", create_model_card=False)
    for folder in ("model", "saved"):
        assert_close(imported(folder).score(PAIRS, truncate=True), oracle.predict(PAIRS))
    with pytest.raises(InputError, match="one pair or two texts"):
        imported().score(PAIRS[0])


@pytest.mark.parametrize(
    ("labels", "problem"), [(1, "regression"), (3, "regression"), (3, "multi_label_classification")]
)
def test_the_problem_type_decides_the_score(labels, problem):
    bert("AutoModelForSequenceClassification", num_labels=labels, problem_type=problem)
    (answers,) = transformers.pipeline("text-classification", "model", top_k=None)(["the cat"])
    expected = [each["score"] for each in sorted(answers, key=lambda each: each["label"])]
    assert_close(imported().score(["the cat"]).ravel(), expected)
    edit_json(
        "model/config.json", sentence_transformers={"activation_fn": "torch.nn.modules.activation.Tanh"}
    )
    assert_close(imported().score(PAIRS[:1]), CrossEncoder("model").predict(PAIRS[:1]))


def test_a_long_text_is_cut_only_on_request(embedder, reranker):
    embedding, reranking = blockc.load(embedder), blockc.load(reranker)
    for call, texts in [(embedding.embed, TEXTS), (embedding.tokenize, TEXTS), (reranking.score, PAIRS)]:
        with pytest.raises(InputError, match=r"(?s)`\w+\[1\]`.* longer than the 12 tokens.*`truncate`"):
            call(texts)
        assert len(call(texts, truncate=True))
    statuses = [cli("run", embedder.path, TEXTS[1], *option).returncode for option in ([], ["--truncate"])]
    assert statuses == [2, 0]


def test_text_that_is_too_long_or_no_text():
    sentence_model()
    engine = imported("sentences")
    for texts, words in [
        ("the cat", "`texts` is a str"),
        ({"a", "b"}, "`texts` is a set"),
        ([None], r"`texts\[0\]` holds a NoneType"),
        (["a", b"b"], "holds a bytes"),
        (["\ud800"], "not valid Unicode"),
        (TEXTS, r"`texts\[1\]` is longer than the 12 tokens"),
    ]:
        with pytest.raises(InputError, match=words):
            engine.embed(texts)
    with pytest.raises(InputError, match="longer than the 64 tokens"):
        imported("sentences", set={"text.truncate": None}).embed(["a " * 100])


def test_a_vocabulary_file_in_place_of_tokenizer_json():
    bert()
    Path("model/tokenizer.json").unlink()
    Path("model/vocab.txt").write_bytes("\r\n".join(WORDS).encode())
    expected = transformers.AutoTokenizer.from_pretrained("model")(
        *zip(*PAIRS[:2], strict=True), padding=True
    )
    assert {name: x.tolist() for name, x in imported().tokenize(PAIRS[:2]).items()} == dict(expected)


def test_a_missing_or_damaged_tokenizer():
    bert()
    spec = blockc.import_model("model")
    for content, words in [("{}", "tokenizer of .* is damaged"), ("version https://git-lfs", "LFS pointer")]:
        Path("model/tokenizer.json").write_text(content)
        with pytest.raises(InputError, match=words):
            blockc.compile(spec)
    Path("model/tokenizer.json").unlink()
    with pytest.raises(InputError, match="--set text=null"):
        blockc.compile(spec)
    assert blockc.compile(spec, set=["text=null"]).manifest.text is None


def test_text_and_conversations_generate_what_transformers_does(chatty):
    model, tokenizer = chatty
    prompts = [
        tokenizer("Grüße 🌍").input_ids,
        tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids,
    ]
    model.generation_config.pad_token_id = None  # or it would hide that token in the prompt
    new = [
        model.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)[0, len(ids) :]
        for ids in prompts
    ]
    expected, engine = [tokenizer.decode(ids, skip_special_tokens=True) for ids in new], imported()
    assert [engine.prompt_length(prompt) for prompt in ("Grüße 🌍", CHAT)] == list(map(len, prompts))
    assert engine.generate(["Grüße 🌍", CHAT, prompts[0]], 40) == [*expected, new[0].tolist()]
    assert "".join(token.text for token in engine.stream([CHAT], 40)) == expected[1]


def test_a_stream_holds_a_character_back_until_it_is_whole(chatty, monkeypatch):
    engine, script = imported(), iter(chatty[1]("é🌍!\n").input_ids)
    monkeypatch.setattr("blockc.runtime.sampling.Draw.choose", lambda *_: next(script))
    assert [token.text for token in engine.stream(["a"], 20, stop=["\n"])] == [
        "",
        "é",
        "",
        "",
        "",
        "🌍",
        "!",
        "",
    ]


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        (["ab;"], "a aab a", 10),
        (["b a", "ab "], "a a", 6),
        (["zz"], "a aab aab;z", 12),
        (["</s>"], "a aab aab;z", 12),
    ],
)
def test_a_stop_string_ends_the_text_wherever_tokens_part_it(chatty, monkeypatch, stop, text, count):
    engine, ids = imported(), chatty[1]("a aab aab;z</s>more").input_ids
    script = iter([*ids[:count], *ids])
    monkeypatch.setattr("blockc.runtime.sampling.Draw.choose", lambda *_: next(script))
    options = {"stop": stop, "ignore_eos": stop == ["</s>"]}
    assert engine.generate(["x"], 16, **options) == [text]
    assert engine.generate([[5]], 16, **options) == [ids[:count]]


def test_a_chat_template_refuses_and_runs_no_code(chatty):
    engine = imported()
    for message, words in [
        ({"role": "tool", "content": ""}, "no tools here"),
        ({"text": "Hi"}, "lacks a `role`"),
    ]:
        with pytest.raises(InputError, match=words):
            engine.generate([[message]], 1)
    Path("model/chat_template.jinja").write_text("{{ raise_exception.__globals__.keys() }}")
    with pytest.raises(InputError, match="unsafe"):
        imported().generate([CHAT], 1)
    Path("model/chat_template.jinja").write_text("{% if %}")
    with pytest.raises(InputError, match="not valid Jinja"):
        imported()


def test_a_service_generates_text_without_the_compilers_libraries(chatty):
    code = f"import blockc, sys; blockc.load(sys.argv[1]).generate([{CHAT}], 2); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, imported().bundle], text=True).split()
    assert "tokenizers" in loaded
    assert not {"torch", "onnx", "yaml", "transformers", "huggingface_hub"} & set(loaded)


def test_run_generates(chatty):
    path = imported().bundle.path
    sampled = [
        cli("run", path, "Hi", "--temperature", 1, "--seed", 3, "--max-new-tokens", 9) for _ in range(2)
    ]
    assert sampled[0].stdout == sampled[1].stdout != cli("run", path, "Hi", "--raw").stdout
    assert sampled[0].stdout.replace("\n", "").replace("\t", "").isprintable()
    assert "cut off after 9 tokens" in sampled[0].stderr


@pytest.mark.parametrize(
    ("kind", "settings", "lines", "words"),
    [
        ("AutoModel", {}, 7, "32 in all]  cat"),
        ("AutoModelForSequenceClassification", {"num_labels": 1}, 1, "  a"),
        ("AutoModelForSequenceClassification", {"id2label": {0: "dull", 1: "fun"}}, 2, "fun "),
        ("AutoModelForTokenClassification", {"id2label": {0: "B-X", 1: "B-Y"}}, 5, "cat"),
    ],
)
def test_run_with_other_heads(kind, settings, lines, words):
    bert(kind, **settings)
    path = imported().bundle.path
    printed = cli("run", path, "the cat", "a").stdout
    assert (len(printed.splitlines()), words in printed) == (lines, True)


def test_run_embeds():
    vectors = sentence_model(extra=[modules.Normalize()]).encode(["the cat", "a"])
    path = imported("sentences").bundle.path
    assert f"cosine {np.dot(*vectors):6.3f}  a" in cli("run", path, "the cat", "a").stdout
    assert "--seed has no effect" in cli("run", path, "a", "--seed", 1).stderr


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [pytest.param(12, marks=pytest.mark.slow), 33])
def test_a_long_text_is_shortened_without_changing_its_tokens(embedder, chatter, side, limit):
    draw = random.Random(0)

    def text():
        return "".join(
            draw.choices(["the", "cats", " ", " ", "é", "q", " " * 40], k=draw.choice([3, 40, 200, 900]))
        )

    for bundle in (embedder, chatter):
        tokenizer = Tokenizer.from_file(str(bundle.path / "tokenizer.json"))
        tokenizer.enable_truncation(limit, direction=side)
        shortener, whole = Shortener(tokenizer, 64), Tokenizer.from_str(tokenizer.to_str())
        for item in [*(text() for _ in range(20)), *((text(), text()) for _ in range(20))]:
            (found,), (expected,) = (
                whole.encode_batch_fast([each]) for each in (shortener.shortened(item), item)
            )
            assert (found.ids, found.type_ids) == (expected.ids, expected.type_ids)
            assert bool(found.overflowing) == bool(expected.overflowing)
        assert len(whole.encode(*shortener.shortened(("a " * 10**5, "b " * 10**5))).overflowing) < 100
