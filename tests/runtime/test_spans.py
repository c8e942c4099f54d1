"""Offsets, entities and answers, against transformers."""

import pytest
import torch
import transformers

import blockc
from blockc import InputError
from tests.support import cli, edit_json, imported, published
from tests.support.text_models import bert, chat_model

LABELS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "MISC"]))
TEXTS = ["the cats: a b", "", "Cats é the 猫 cat", "a  b\tc d e f g h i", "x"]


def assert_entities_match(engine, pipeline, texts):
    found = engine.entities(texts)
    for text, spans, expected in zip(
        texts, found, pipeline(texts, aggregation_strategy="first"), strict=True
    ):
        assert [span[:4] for span in spans] == [
            (x["entity_group"], x["start"], x["end"], text[x["start"] : x["end"]]) for x in expected
        ]
        assert [span.score for span in spans] == pytest.approx([x["score"] for x in expected], abs=1e-5)
    assert any(found)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("has_word_pieces", [True, False])
def test_entities_are_those_of_transformers_pipeline(has_word_pieces):
    if has_word_pieces:
        bert("AutoModelForTokenClassification", id2label=LABELS)
    else:
        chat_model()
        published(
            "bert", "AutoModelForTokenClassification", vocab_size=258, intermediate_size=40, id2label=LABELS
        )
    engine = imported(set={"limits.batch": 2})
    assert_entities_match(
        engine, transformers.pipeline("token-classification", "model"), [x for x in TEXTS if x]
    )
    assert engine.entities(["", " "][: has_word_pieces + 1]) == [[]] * (has_word_pieces + 1)
    if has_word_pieces:
        printed, first = cli("run", engine.bundle.path, TEXTS[0]).stdout, engine.entities(TEXTS[:1])[0][0]
        assert f"{first.start}:{first.end}" in printed
        assert "[SEP]" not in printed
        assert "##" not in printed
    with pytest.raises(InputError, match=r"texts\[0\]"):
        engine.entities([("a", "b")])
    with pytest.raises(InputError, match="question_answering"):
        engine.answer([("a", "b")])


@pytest.mark.parametrize("side", ["right", "left"])
def test_offsets_point_into_the_callers_own_text(side):
    bert()
    edit_json("model/tokenizer_config.json", truncation_side=side)
    spec = blockc.import_model("model", head="pooling")
    engine = blockc.load(blockc.compile(spec, set={"text.prompts": {"query": "query: "}}))
    items = [*TEXTS, "the cats " * 300, ("a cat", "b the cats " * 200)]
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    for item in items:
        found = engine.tokenize([item], truncate=True, offsets=True)
        expected = theirs(
            *[item] if isinstance(item, str) else item, truncation=True, return_offsets_mapping=True
        )
        assert found["offset_mapping"][0].tolist() == list(map(list, expected["offset_mapping"]))
        assert found["sequence_ids"][0].tolist() == [-1 if x is None else x for x in expected.sequence_ids()]
    prompted = engine.tokenize(["a cat", "b"], prompt="query", offsets=True)
    assert prompted["offset_mapping"][0, 3:5].tolist() == [[0, 1], [2, 5]]
    assert prompted["sequence_ids"].tolist() == [[-1, -1, -1, 0, 0, -1], [-1, -1, -1, 0, -1, -1]]


@torch.no_grad()
def test_an_answer_is_the_likeliest_span_of_the_passage():
    bert("AutoModelForQuestionAnswering")
    engine, (question, passage) = imported(), ("the cat", "cats as bs ds e")
    inputs = transformers.AutoTokenizer.from_pretrained("model")(question, passage, return_tensors="pt")
    logits = transformers.AutoModelForQuestionAnswering.from_pretrained("model")(**inputs)
    inside = [at for at, sequence in enumerate(inputs.sequence_ids()) if sequence == 1]
    for longest in (1, 3, 30):
        spans = [(i, j) for i in inside for j in inside if 0 <= j - i < longest]
        i, j = max(spans, key=lambda span: logits.start_logits[0, span[0]] + logits.end_logits[0, span[1]])
        found, empty = engine.answer([(question, passage), (question, "")], max_tokens=longest)
        first, last = (inputs.word_to_chars(inputs.token_to_word(at), sequence_index=1) for at in (i, j))
        assert found.text == passage[first.start : last.end]
        assert empty is None
    assert found.text in cli("run", engine.bundle.path, question, passage).stdout
    with pytest.raises(InputError, match="single text"):
        engine.answer((question, passage))


def test_run_fills_in_masks():
    bert("AutoModelForMaskedLM")
    bundle = blockc.compile(blockc.import_model("model", head="masked_language_model"))
    scores = transformers.pipeline("fill-mask", "model")("the [MASK] cat")
    assert f"{scores[0]['score']:.4f}" in cli("run", bundle.path, "the [MASK] cat").stdout
    assert "write [MASK] in it" in cli("run", bundle.path, "the cat").stderr
