"""The real clients of OpenAI, LangChain, Cohere and Hugging Face, and the routes that only they use."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import cohere
import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

import blockc
from tests.support import assert_close
from tests.support.random_schemas import BAD_SCHEMAS, as_format
from tests.support.servers import serving, tensor
from tests.support.text_models import bert

TEXTS = ["the cat", "a b c d e f", "query : z"]
CHAT = [{"role": "user", "content": "Hi é"}]
LONG = " ".join("abcdefghijklmnopqrstuvwxyz")


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    stars: int = pydantic.Field(ge=1, le=5)


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="module")
def embedding(embedder):
    with serving(embedder) as server:
        yield server


@pytest.fixture(scope="module")
def reranking(reranker):
    with serving(reranker) as server:
        yield server


@pytest.fixture(scope="module")
def chatting(chatter):
    with serving(chatter) as server:
        yield server


def hub_client(server):
    return InferenceClient(base_url=f"http://{server.address}", api_key="unused")


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_huggingface_hub_embeds(embedder, embedding):
    engine, embed = blockc.load(embedder), hub_client(embedding).feature_extraction
    expected = engine.embed(TEXTS)
    assert_close(embed(TEXTS), unit(expected))
    assert_close(embed(TEXTS[0], normalize=False), expected[:1])
    assert_close(embed(TEXTS, dimensions=8), unit(expected[:, :8]))
    for side, kept in (("left", LONG[-19:]), ("right", LONG[:19])):
        assert_close(embed(LONG, truncate=True, truncation_direction=side), unit(engine.embed([kept])))
    assert_close(embedding.request("/embed", {"inputs": [2, 32, 33, 3]})[1], unit(expected[:1]))


def test_langchain_embeds(embedder, embedding):
    address = f"http://{embedding.address}/v1"
    client = OpenAIEmbeddings(
        model="embedder", base_url=address, api_key="unused", dimensions=8, check_embedding_ctx_length=False
    )
    assert_close(client.embed_documents(TEXTS), blockc.load(embedder).embed(TEXTS, dimensions=8))


def test_tokenize_counts_bytes_and_cuts_nothing(embedding):
    status, (first, second) = embedding.request("/tokenize", {"inputs": ["É cats", LONG]})
    assert (status, len(second)) == (200, 28)
    assert [tuple(token.values()) for token in first] == [
        (2, "[CLS]", True, None, None),
        (9, "É", False, 0, 2),
        (33, "cat", False, 3, 6),
        (34, "s", False, 6, 7),
        (3, "[SEP]", True, None, None),
    ]
    assert len(embedding.request("/tokenize", {"inputs": "a", "add_special_tokens": False})[1][0]) == 1


def test_info_and_health(embedding, reranking):
    assert embedding.request("/health") == (200, b"")
    info = embedding.request("/info")[1]
    assert (info["model_id"], info["max_input_length"], info["auto_truncate"]) == ("embedder", 12, False)
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    assert reranking.request("/info")[1]["model_type"] == {"reranker": labels}


def test_errors_have_the_statuses_of_text_embeddings_inference(embedding, reranking):
    for server, path, body, status, kind, words in [
        (embedding, "/embed", {"inputs": []}, 400, "Empty", "empty"),
        (embedding, "/embed", {"inputs": LONG}, 422, "Validation", "`truncate`"),
        (embedding, "/embed", {"inputs": "a", "dimensions": 33}, 422, "Validation", "`dimensions`"),
        (embedding, "/embed", {"inputs": "a", "pooling": "cls"}, 422, "Validation", "`pooling`"),
        (embedding, "/embed", {"inputs": ["a"] * 2049}, 413, "Validation", "too many"),
        (embedding, "/embed_sparse", {"inputs": "a"}, 424, "Backend", "splade"),
        (embedding, "/rerank", {"query": "a", "texts": ["b"]}, 424, "Backend", "does not rerank"),
        (embedding, "/predict", {"inputs": "a"}, 424, "Backend", "does not classify"),
        (reranking, "/embed", {"inputs": "a"}, 424, "Backend", "no embeddings"),
        (reranking, "/rerank", {"query": "a", "texts": []}, 400, "Empty", "empty"),
        (reranking, "/predict", {"inputs": TEXTS}, 422, "Validation", "a batch is"),
        (reranking, "/predict", {"inputs": "a", "parameters": {"top_k": 1}}, 422, "Validation", "top_k"),
    ]:
        found, answer = server.request(path, body)
        assert (found, answer["error_type"], words in answer["error"]) == (status, kind, True), answer


def test_cohere_and_text_embeddings_inference_rerank(reranker, reranking):
    def logits(documents):
        inputs = engine.tokenize([("cat", each) for each in documents])
        return torch.from_numpy(engine.run(**inputs)["logits"][:, 0])

    engine = blockc.load(reranker)
    client = cohere.ClientV2("unused", base_url=f"http://{reranking.address}")
    best = logits(TEXTS).sigmoid().sort(descending=True)
    results = client.rerank(model="reranker", query="cat", documents=TEXTS, top_n=2).results
    assert [each.index for each in results] == best.indices[:2].tolist()
    assert_close([each.relevance_score for each in results], best.values[:2])
    (cut,) = client.rerank(model="reranker", query="cat", documents=[LONG], max_tokens_per_doc=3).results
    assert_close([cut.relevance_score], logits(["a b c"]).sigmoid())
    (cut,) = client.rerank(model="reranker", query="cat", documents=[LONG], max_tokens_per_doc=20).results
    assert_close([cut.relevance_score], logits([LONG[:15]]).sigmoid())
    with pytest.raises(cohere.BadRequestError, match=r"longer than the 12 tokens.*--truncate"):
        client.rerank(model="reranker", query="cat", documents=[LONG])

    for raw in (False, True):
        ranks = reranking.request(
            "/rerank", {"query": "cat", "texts": TEXTS, "raw_scores": raw, "return_text": raw}
        )[1]
        assert [each.get("text") for each in ranks] == [TEXTS[at] if raw else None for at in best.indices]
        assert_close([each["score"] for each in ranks], logits(TEXTS)[best.indices] if raw else best.values)


def test_predict_matches_the_pipeline():
    bert("AutoModelForSequenceClassification", id2label={0: "dull", 1: "fun", 2: "odd"})
    classify = transformers.pipeline("text-classification", "model", top_k=None)
    expected = classify([{"text": "the cat"}, {"text": "a", "text_pair": "b c"}])
    with serving(blockc.compile(blockc.import_model("model"))) as server:
        batch = server.request("/predict", {"inputs": [["the cat"], ["a", "b c"]]})[1]
        singles = [server.request("/predict", {"inputs": each})[1] for each in ("the cat", ["a", "b c"])]
        assert hub_client(server).text_classification("the cat").label == expected[0][0]["label"]
    for found, row in zip(batch + singles, expected * 2, strict=True):
        assert found == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in row]


def test_sparse_embeddings():
    bert("AutoModelForMaskedLM")
    bundle = blockc.compile(blockc.import_model("model", head="splade"))
    with serving(bundle) as server:
        rows = server.request("/embed_sparse", {"inputs": TEXTS})[1]
    for entries, expected in zip(rows, blockc.load(bundle).embed(TEXTS), strict=True):
        assert [each["index"] for each in entries] == np.flatnonzero(expected).tolist()
        assert_close([each["value"] for each in entries], expected[expected > 0])


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_and_penalties_are_those_of_python(chatter, chatting, stream):
    engine, client = blockc.load(chatter), chatting.openai()
    shared = {"temperature": 0.9, "seed": 2, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    extra = {"repetition_penalty": 1.3, "min_p": 0.05}
    options = shared | {"model": "chatter", "max_tokens": 12, "logit_bias": {"40": 2}, "extra_body": extra}

    def choices(reply):
        return [chunk.choices[0] for chunk in (reply if stream else [reply])]

    chat, text = (
        engine.generate([x], 12, **shared, **extra, logit_bias={40: 2}, logprobs=2)[0] for x in (CHAT, "Hi")
    )
    reply = client.chat.completions.create(
        messages=CHAT, logprobs=True, top_logprobs=2, stream=stream, **options
    )
    found = [each for choice in choices(reply) for each in choice.logprobs.content]
    assert [bytes(each.bytes) for each in found] == [engine.tokenizer.token_bytes(token.id) for token in chat]
    assert_close([each.logprob for each in found], [token.logprob for token in chat])
    assert_close(
        [each.top_logprobs[1].logprob for each in found], [token.top_logprobs[1][1] for token in chat]
    )

    parts = [
        x.logprobs
        for x in choices(client.completions.create(prompt="Hi", logprobs=2, stream=stream, **options))
    ]
    assert_close([x for part in parts for x in part.token_logprobs], [token.logprob for token in text])
    offsets = np.cumsum([0, *(len(token.text) for token in text[:-1])])
    assert [x for part in parts for x in part.text_offset] == offsets.tolist()


def test_three_clients_get_structured_answers(chatter, chatting):
    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    (text,) = blockc.load(chatter).generate([CHAT], 60, response_format=as_format(schema))
    expected, options = Verdict.model_validate_json(text), {"max_tokens": 60, "temperature": 0}
    parsed = chatting.openai().chat.completions.parse(
        model="chatter", messages=CHAT, response_format=Verdict, **options
    )
    assert parsed.choices[0].message.parsed == expected
    again = [*CHAT, parsed.choices[0].message, *CHAT]
    assert chatting.openai().chat.completions.create(model="chatter", messages=again, max_tokens=1).choices
    chain = ChatOpenAI(model="chatter", base_url=f"http://{chatting.address}/v1", api_key="unused", **options)
    assert chain.with_structured_output(Verdict).invoke(CHAT) == expected
    assert "".join(chunk.content for chunk in chain.stream(CHAT)) == chain.invoke(CHAT).content
    reply = hub_client(chatting).chat_completion(CHAT, response_format=as_format(schema), **options)
    assert reply.choices[0].message.content == text


def test_bad_schemas_get_a_400_and_harm_no_other_request(chatter, chatting):
    def good(seed):
        reply = create(model="chatter", messages=CHAT, max_tokens=60, seed=seed, response_format=schema)
        return reply.choices[0].message.content

    create, schema = chatting.openai().chat.completions.create, as_format({"enum": ["a cat", [1, 2], "猫"]})
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(good, range(40))
        for bad, words in BAD_SCHEMAS:
            with pytest.raises(openai.BadRequestError, match=words):
                create(model="chatter", messages=CHAT, response_format=as_format(bad))
    assert {json.dumps(json.loads(answer)) for answer in answers} == {'"a cat"', "[1, 2]", '"\\u732b"'}


def test_neutral_values_are_accepted_and_others_refused_by_name(chatting, embedding):
    def text(**more):
        status, answer = chatting.request("/v1/chat/completions", body | more)
        return answer["choices"][0]["message"]["content"] if status == 200 else answer["error"]["message"]

    messages = [*CHAT, {"role": "assistant", "content": ""}, *CHAT]
    body = {"messages": messages, "max_tokens": 9, "seed": 1}
    silent = [*CHAT, {"role": "assistant", "content": None, "tool_calls": None, "refusal": None}, *CHAT]
    for more in (
        {"top_k": 0},
        {"top_k": -1},
        {"repetition_penalty": 1},
        {"service_tier": "auto"},
        {"messages": silent},
    ):
        assert text(**more) == text()
    system, developer = (
        text(messages=[{"role": x, "content": "Hi"}, *CHAT]) for x in ("system", "developer")
    )
    assert system == developer
    assert "`reasoning_effort`" in text(reasoning_effort="low")
    assert "`content`" in text(messages=[{"role": "user", "content": None}])

    def infer(own, whole):
        return embedding.request(
            "/v2/models/embedder/infer", {"inputs": [tensor(parameters=own)], "parameters": whole}
        )

    assert (
        infer({"content_type": "np"}, {"priority": 1, "sequence_id": 0}) == infer(None, None) == infer({}, {})
    )
    assert infer({}, {})[0] == 200
    assert "`shared_memory_region`" in infer({"shared_memory_region": "a"}, {})[1]["error"]
