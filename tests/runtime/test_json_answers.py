"""`response_format`, with the jsonschema package as the judge."""

import json
import random
from contextlib import chdir

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import blockc
from blockc import InputError
from blockc.runtime.json_guide import JsonGuide, JsonVocabulary
from tests.support import imported
from tests.support.random_schemas import BAD_SCHEMAS, as_format, random_schema
from tests.support.text_models import chat_model


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("json")):
        chat_model(max_position_embeddings=1024)
        return imported()


def test_200_seeded_answers_fit_their_random_schemas(engine):
    answers = set()
    for seed in range(200):
        schema = random_schema(random.Random(seed))
        prompt = "JSON:" if seed % 2 else [{"role": "user", "content": "Hi"}]
        options = {"temperature": 1.0, "top_p": 0.95, "seed": seed} if seed % 5 else {}
        (answer,) = engine.generate([prompt], 900, response_format=as_format(schema), **options)
        jsonschema.validate(json.loads(answer), schema)
        answers.add(answer)
    assert len(answers) > 120


def test_a_recursive_schema_with_a_way_out_and_any_object(engine):
    node = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
    schema = node | {"required": ["next"], "additionalProperties": False}
    answers = engine.generate(["a"] * 20, 900, temperature=9.0, seed=0, response_format=as_format(schema))
    assert len(set(answers)) > 1
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)
    closing = {engine.tokenizer.ids("", "}")[-1]: 100}
    assert engine.generate(["a"], 9, response_format={"type": "json_object"}, logit_bias=closing) == ["{}"]


def test_an_answer_that_is_cut_off_is_never_passed_as_whole(engine):
    options = {"response_format": as_format({"type": "string", "minLength": 20})}
    with pytest.raises(InputError, match="not complete after 5 tokens"):
        engine.generate(["a"], 5, **options)
    assert [*engine.stream(["a"], 5, **options)][-1].end == "length"
    for name, value in (("stop", ["a"]), ("ignore_eos", True)):
        with pytest.raises(InputError, match=f"remove `{name}`"):
            engine.generate(["a"], 50, **options, **{name: value})


@pytest.mark.parametrize(("schema", "words"), BAD_SCHEMAS, ids=lambda x: x if isinstance(x, str) else "")
def test_a_bad_or_endless_schema_is_refused_before_any_token(engine, schema, words):
    with pytest.raises(InputError, match=words) as caught:
        engine.stream(["a"], 5, response_format=as_format(schema))
    assert "help" not in caught.value.problems[0].cause


def test_a_stop_token_is_allowed_only_after_a_whole_value(engine):
    stop, one = (engine.tokenizer.ids("", text)[-1] for text in "21")
    guide = JsonGuide('{"type": "integer"}', engine.tokenizer.json_vocabulary(258), [stop])
    assert not guide.allowed()[stop]
    guide.accept(one)
    assert guide.allowed()[stop]
    assert not guide.is_complete


def test_a_tokenizer_that_cannot_spell_is_refused():
    words = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    with pytest.raises(InputError, match="spell any byte"):
        JsonVocabulary(words, 2)


@pytest.mark.slow
def test_a_real_model_answers_under_random_schemas():
    spec = blockc.import_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    engine = blockc.load(blockc.compile(spec, set={"limits.sequence": 1024}))
    for seed in range(40):
        schema = random_schema(random.Random(seed), depth=2)
        chat = [{"role": "user", "content": f"Write JSON for {schema}"[:600]}]
        (answer,) = engine.generate(
            [chat], 400, temperature=1.0, seed=seed, response_format=as_format(schema)
        )
        jsonschema.validate(json.loads(answer), schema)
