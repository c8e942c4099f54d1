"""Published checkpoints, from their id to their answers."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder

import blockc
from blockc.frontend.hub.repository import Folder, find_repository
from blockc.frontend.hub.tokenizer import read_tokenization
from examples import answer_questions
from tests.runtime.test_spans import assert_entities_match
from tests.support import TEXTS, assert_close, imported

LONG = "Berlin has a population of 3,520,031 registered inhabitants. " * 70


@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow)],
)
def test_64_greedy_tokens_alone_and_in_a_ragged_batch(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, engine = transformers.AutoTokenizer.from_pretrained(name), imported(name)
    prompts = TEXTS[:3] + [
        [{"role": "user", "content": text}] for text in TEXTS[:2] if tokenizer.chat_template
    ]
    ids = [
        (
            tokenizer(prompt)
            if isinstance(prompt, str)
            else tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
        ).input_ids
        for prompt in prompts
    ]
    expected = [
        model.generate(torch.tensor([row]), max_new_tokens=64, do_sample=False)[0, len(row) :].tolist()
        for row in ids
    ]
    assert max(map(len, expected)) == 64
    assert [engine.generate([row], 64)[0] for row in ids] == expected
    assert engine.generate(ids, 64) == expected
    assert engine.generate(prompts, 64) == [
        tokenizer.decode(row, skip_special_tokens=True) for row in expected
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "output"),
    [
        ("google-bert/bert-base-uncased", "AutoModel", "last_hidden_state"),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "AutoModelForSequenceClassification",
            "logits",
        ),
        ("FacebookAI/roberta-base", "AutoModel", "last_hidden_state"),
        ("dslim/bert-base-NER", "AutoModelForTokenClassification", "logits"),
    ],
)
@torch.no_grad()
def test_encoders_match_transformers_from_text(name, kind, output):
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    expected, engine = (
        getattr(transformers, kind).from_pretrained(name)(**batch)[output].numpy(),
        imported(name),
    )
    found = engine.run(**engine.tokenize(TEXTS))[output]
    real = batch.attention_mask.numpy() == 1 if found.ndim == 3 else slice(None)
    assert_close(found[real], expected[real])


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.slow),
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.slow),
    ],
)
def test_embed_matches_sentence_transformers(name):
    texts = [*TEXTS, LONG, ""]
    np.testing.assert_allclose(
        imported(name).embed(texts, truncate=True), SentenceTransformer(name).encode(texts), rtol=0, atol=1e-5
    )


def test_score_matches_the_cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("How many people live in Berlin?", text) for text in (*TEXTS, LONG, LONG[:60])]
    assert_close(imported(name).score(pairs, truncate=True), CrossEncoder(name).predict(pairs))


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "FacebookAI/roberta-base", "google-bert/bert-base-uncased"]
)
def test_tokenizers_are_rebuilt_from_their_vocabulary_files(name):
    repository = find_repository(name, None, Path())
    for file in ("config.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "merges.txt"):
        if path := repository.file(file):
            shutil.copy(path, file)
    ours, theirs = (
        read_tokenization(Folder(Path())).tokenizer,
        transformers.AutoTokenizer.from_pretrained(name),
    )
    for text in TEXTS:
        assert ours.encode(text, f" {text}").ids == theirs(text, f" {text}").input_ids


@pytest.mark.slow
@torch.no_grad()
def test_vit_matches_transformers():
    name, pixels = "google/vit-base-patch16-224", torch.rand(3, 3, 14, 14) * 2 - 1
    pixels = torch.nn.functional.interpolate(pixels, 224, mode="bicubic")
    model, engine = transformers.AutoModelForImageClassification.from_pretrained(name), imported(name)
    assert_close(engine.run(pixel_values=pixels)["logits"], model(pixels).logits)
    assert list(engine.labels) == list(model.config.id2label.values())


@pytest.mark.slow
def test_bart_summarises_as_transformers_does():
    name, texts = "facebook/bart-large-cnn", [LONG[:400] + TEXTS[1], TEXTS[1]]
    model, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    greedy = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0, "forced_eos_token_id": None}
    expected = [
        model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=25, **greedy)[0]
        for text in texts
    ]
    found = imported(name).generate(texts, 24)  # its first new token is one of `embeddings.start`
    assert found == tokenizer.batch_decode(
        expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_generates_transformers_tokens(name):
    model, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    texts = [f"translate English to German: {TEXTS[1]}", f"summarize: {LONG[:1200]}", TEXTS[0]]
    ids = [tokenizer(text).input_ids for text in texts]
    expected = [model.generate(torch.tensor([row]), max_new_tokens=160)[0, 1:].tolist() for row in ids]
    engine = imported(name)
    assert engine.generate(ids, 160) == [engine.generate([row], 160)[0] for row in ids] == expected
    assert engine.generate(texts, 160) == tokenizer.batch_decode(
        expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


@pytest.mark.slow
@torch.no_grad()
def test_dinov2_matches_transformers():
    name = "facebook/dinov2-small"
    pixels = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), 224, mode="bicubic")
    expected = transformers.AutoModel.from_pretrained(name)(pixels).last_hidden_state
    assert_close(imported(name).run(pixel_values=pixels)["last_hidden_state"], expected)


@pytest.mark.slow
@torch.no_grad()
def test_distilbert_answers_questions(capsys):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    engine, pair = imported(name), (answer_questions.QUESTIONS[0], answer_questions.PARAGRAPHS[0])
    inputs = transformers.AutoTokenizer.from_pretrained(name)(*pair, return_tensors="pt")
    expected = transformers.AutoModelForQuestionAnswering.from_pretrained(name)(inputs.input_ids)
    found = engine.run(**engine.tokenize([pair]))["logits"]
    assert_close(found, torch.stack([expected.start_logits, expected.end_logits], -1))
    answer_questions.main(engine.bundle.path)
    assert re.findall(r"\? (.*)  \(", capsys.readouterr().out) == ["1870", "France", "The Coast Guard"]


@pytest.mark.slow
def test_entities_match_the_pipeline_on_a_real_model():
    name = "dslim/bert-base-NER"
    texts = [*TEXTS, "Wolfgang Amadeus Mozart left Salzburg for the Österreichische Nationalbibliothek."]
    assert_entities_match(imported(name), transformers.pipeline("token-classification", name), texts)


@pytest.mark.slow
def test_splade_on_a_real_masked_language_model():
    name = "google-bert/bert-base-uncased"
    engine = blockc.load(blockc.compile(blockc.import_model(name, head="splade")))
    assert_close(engine.embed(TEXTS), SparseEncoder(name).encode(TEXTS, convert_to_sparse_tensor=False))
