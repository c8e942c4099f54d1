"""`blockc serve`, through the real `openai` and `tritonclient` packages."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import blockc
from tests.support import DECODER, MASK, assert_close, cli, merged
from tests.support.servers import ask, binary_request, serving, tensor, triton_inputs

TEXTS = ["the cat", "a b c d e f", "", "query : z"]
CHAT = [{"role": "user", "content": "Hi é"}]
INFER, LONG = "/v2/models/embedder/infer", "a " * 100
ENDLESS = {"prompt": [1], "max_tokens": 2**15, "ignore_eos": True}


@pytest.fixture(scope="module")
def embedding(embedder):
    with serving(embedder, "--max-body", 2) as server:
        yield server


@pytest.fixture(scope="module")
def chatting(chatter):
    with serving(chatter) as server:
        yield server


@pytest.fixture
def long_decoder(write_spec):
    """It has no tokenizer, and an answer of its whole length takes many seconds."""
    spec = write_spec(
        **merged(DECODER, {"layers": 1, "limits": {"sequence": 2**15}, "block": {"attention": {"window": 8}}})
    )
    return blockc.compile(spec)


def test_openais_client_embeds(embedder, embedding):
    engine, client = blockc.load(embedder), embedding.openai()
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve("embedder").id]
        == ["embedder"]
    )
    inputs = engine.tokenize(TEXTS)
    ids = [
        row[mask == 1].tolist()
        for row, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    ]
    for given, options in [(TEXTS, {}), (TEXTS, {"encoding_format": "float", "dimensions": 32}), (ids, {})]:
        answer = client.embeddings.create(model="embedder", input=given, **options)
        assert_close([each.embedding for each in answer.data], engine.embed(TEXTS))
        assert answer.usage.total_tokens == inputs["attention_mask"].sum()
    many = [f"{first} {second}" for first in "abcdefghijklmnopq" for second in "rstuvwxyz"]
    assert_close(
        [x.embedding for x in client.embeddings.create(model="embedder", input=many).data], engine.embed(many)
    )
    with pytest.raises(openai.BadRequestError, match="truncate"):
        client.embeddings.create(model="embedder", input=LONG)
    cut = client.embeddings.create(model="embedder", input=LONG, extra_body={"truncate": True})
    assert_close(
        cut.data[0].embedding, engine.embed(["a " * (cut.usage.total_tokens - 2)], truncate=False)[0]
    )
    with pytest.raises(openai.NotFoundError, match="this server has embedder"):
        client.embeddings.create(model="other", input="a")


def test_ids_are_taken_only_where_they_are_evidently_the_models_own(embedder, embedding, token_bundle):
    client, ids = embedding.openai(), [[32, 33], [2, 32, 33], [32, 33, 3]]
    for row in ids:
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="embedder", input=[row])
    answer = client.embeddings.create(model="embedder", input=ids[:1], extra_body={"model_token_ids": True})
    assert_close(
        [answer.data[0].embedding], blockc.load(embedder).run(input_ids=ids[:1])["sentence_embedding"]
    )
    with serving(token_bundle) as server:
        assert server.request("/v1/embeddings", {"input": ids})[0] == 200


def test_a_server_that_truncates(embedder):
    engine = blockc.load(embedder)
    as_text = engine.embed([LONG], truncate=True)[0]
    as_ids = engine.run(input_ids=[[2, *[5] * 62, 3]])["sentence_embedding"][0]
    with serving(embedder, "--truncate") as server:
        for given, expected in [(LONG, as_text), ([2, *[5] * 100, 3], as_ids)]:
            assert_close(
                server.request("/v1/embeddings", {"input": given})[1]["data"][0]["embedding"], expected
            )
            assert server.request("/v1/embeddings", {"input": given, "truncate": False})[0] == 400


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_infers(embedder, embedding, binary):
    client, ids = embedding.triton(), np.arange(MASK.size, dtype=np.int32).reshape(MASK.shape) % 50
    assert [client.is_server_live(), client.is_server_ready(), client.is_model_ready("embedder", "1")] == [
        True
    ] * 3
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("embedder")["outputs"][1] == {
        "name": "sentence_embedding",
        "datatype": "FP32",
        "shape": [-1, 32],
    }
    arrays = {"input_ids": np.where(MASK, ids, -7), "attention_mask": MASK}
    expected = blockc.load(embedder).run(**arrays)
    for wanted in (None, [triton.InferRequestedOutput("sentence_embedding", binary)]):
        result = client.infer("embedder", triton_inputs(arrays, binary), outputs=wanted, request_id="mine")
        assert result.get_response()["id"] == "mine"
        assert_close(result.as_numpy("sentence_embedding"), expected["sentence_embedding"])
        assert (result.as_numpy("last_hidden_state") is None) == bool(wanted)
    assert_close(
        client.infer("embedder", triton_inputs(arrays)).as_numpy("last_hidden_state"),
        expected["last_hidden_state"],
    )
    with pytest.raises(InferenceServerException, match=r"\[400\].*ids run from 0 to 49"):
        client.infer("embedder", triton_inputs({"input_ids": ids + 1}, binary))


def test_reranking(reranker):
    scores = blockc.load(reranker).score([("the cat", text) for text in TEXTS])
    with serving(reranker, "--name", "owner/mine") as server:
        body = {"model": "owner/mine", "query": "the cat", "documents": [*TEXTS[:3], {"text": TEXTS[3]}]}
        results = server.request("/v1/rerank", body | {"top_n": 3, "return_documents": True})[1]["results"]
        best = np.argsort(-scores)[:3]
        assert [(x["index"], x["document"]["text"]) for x in results] == [(at, TEXTS[at]) for at in best]
        assert_close([each["relevance_score"] for each in results], scores[best])
        assert server.triton().is_model_ready("owner/mine", "1")
        assert (
            server.triton()
            .infer("owner/mine", triton_inputs({"input_ids": np.array([[1]])}))
            .as_numpy("logits")
        )
        for change, cause in [
            ({"query": LONG}, "`documents[0]`, as a pair,"),
            ({"documents": [1] * 10**6}, "`documents.0`: Input should be"),
            ({"documents": [{"text": "a", "id": 1}]}, "`documents.0.id`"),
            (dict.fromkeys(map(str, range(1000))), "1,000 fields"),
        ]:
            status, answer = server.request("/v1/rerank", body | change)
            assert (status, cause in answer["error"]["message"]) == (400, True)
        assert server.request("/v1/rerank", body | {"query": LONG, "truncate": True})[0] == 200


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1.3, "top_p": 0.9, "seed": 5}])
def test_openais_client_generates(chatter, chatting, sampling):
    engine, client, prompts = blockc.load(chatter), chatting.openai(), ["Once", "é ü upon a time"]
    options = {"model": "chatter", "max_tokens": 30, **sampling}
    expected = engine.generate(prompts, 30, **sampling)
    answer = client.completions.create(prompt=prompts, frequency_penalty=0, **options)
    assert [choice.text for choice in answer.choices] == expected
    assert answer.usage.prompt_tokens == sum(map(engine.prompt_length, prompts))
    parts = [chunk.choices[0] for chunk in client.completions.create(prompt=prompts, stream=True, **options)]
    assert ["".join(part.text for part in parts if part.index == row) for row in (0, 1)] == expected

    stop = expected[0][5:7]
    (stopped,) = client.completions.create(prompt="Once", stop=stop, **options).choices
    assert (stopped.text, stopped.finish_reason) == (expected[0].partition(stop)[0], "stop")

    expected = engine.generate([CHAT] * 2, 30, **sampling)
    in_parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("Hi", " é")]}]
    answer = client.chat.completions.create(messages=in_parts, n=2, **options)
    assert [choice.message.content for choice in answer.choices] == expected
    with client.chat.completions.stream(
        messages=CHAT, stream_options={"include_usage": True}, **options
    ) as stream:
        final = stream.until_done().current_completion_snapshot
    assert (final.choices[0].message.role, final.choices[0].message.content) == ("assistant", expected[0])
    assert final.usage.prompt_tokens == engine.prompt_length(CHAT)


def test_a_chat_fills_the_context_and_a_long_prompt_is_cut_only_on_request(chatter, chatting):
    answer = chatting.request("/v1/chat/completions", {"messages": CHAT, "ignore_eos": True})[1]
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (129, "length")
    engine, long = blockc.load(chatter), "x" * 200 + "abc"

    def cut(path, **body):
        assert chatting.request(path, body)[0] == 400
        return chatting.request(path, body | {"temperature": 0, "ignore_eos": True, "truncate": True})[1]

    for prompt, most, kept, made in [(long, 9, 120, 9), (long, 500, 65, 64), ("abc", 500, 3, 126)]:
        (choice,) = cut("/v1/completions", prompt=prompt, max_tokens=most)["choices"]
        assert [choice["text"]] == engine.generate([prompt[-kept:]], made, ignore_eos=True)
    system, turn = {"role": "system", "content": "S"}, [*CHAT, {"role": "assistant", "content": "A"}]
    (choice,) = cut("/v1/chat/completions", messages=[system, *turn * 20, *CHAT], max_tokens=40)["choices"]
    assert [choice["message"]["content"]] == engine.generate([[system, *turn, *CHAT]], 40, ignore_eos=True)
    assert (
        "`messages` has"
        in cut("/v1/chat/completions", messages=[{"role": "user", "content": long}])["error"]["message"]
    )


def binary(body, length):
    return body, {"Inference-Header-Content-Length": length}


BYTES, LENGTH = binary_request({"input_ids": np.array([[1, 2]])})
BAD_EMBEDDING = [
    ("/v1/embeddings", b"{", 400, "Invalid JSON"),
    ("/v1/embeddings", b"\xff\xfe", 400, "Invalid JSON"),
    ("/v1/embeddings", b"[" * 10**5, 400, "Invalid JSON"),
    ("/v1/embeddings", b'{"input": "\\ud800"}', 400, "Invalid JSON"),
    ("/v1/embeddings", {}, 400, "`input`: Field required"),
    *(
        ("/v1/embeddings", {"input": x}, 400, "`input`")
        for x in ([], None, 5, ["a", 1], [[]], [[1.5]], [True], [1, "a"])
    ),
    ("/v1/embeddings", {"input": [2, 50, 3]}, 400, "ids run from 0 to 49"),
    ("/v1/embeddings", {"input": [[2, 3], [2, 10**30, 3]]}, 400, "`input[1]`"),
    ("/v1/embeddings", {"input": [2, *[1] * 63, 3]}, 400, "65 tokens long"),
    ("/v1/embeddings", {"input": "a", "dimensions": 33}, 400, "have 32"),
    ("/v1/embeddings", {"input": "a", "normalize": True}, 400, "`normalize`"),
    ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, 400, "no prompt named"),
    ("/v1/embeddings", {"input": ["a"] * 2049}, 413, "2,048"),
    ("/v1/embeddings", {"input": "a" * (2**20 + 1), "truncate": True}, 413, "characters"),
    ("/v1/embeddings", b" " * (2**21 + 1), 413, "--max-body"),
    ("/v1/embeddings", (b"{}", {"Content-Encoding": "gzip"}), 415, "uncompressed"),
    ("/v1/embeddings", ({"input": "a"}, {"Origin": "https://example.com"}), 403, "API key"),
    ("/v1/embeddings", None, 405, "GET"),
    ("/v1/rerank", {"query": "a", "documents": ["b"]}, 400, "does not rerank"),
    ("/v1/completions", {"prompt": "a"}, 400, "does not generate"),
    ("/nothing", None, 404, "Not Found"),
    ("/v2/models/embedder/versions/2/infer", {"inputs": [tensor()]}, 404, "version"),
    (INFER, {"inputs": []}, 400, "`input_ids` is missing"),
    (INFER, {"inputs": [tensor(), tensor()]}, 400, "twice"),
    (INFER, {"inputs": [tensor("ids")]}, 400, "no input `ids`"),
    (INFER, {"inputs": [tensor(), tensor("outputs")]}, 400, "no input `outputs`"),
    (INFER, {"inputs": [tensor(shape=[1, 3])]}, 400, "its data has [2]"),
    (INFER, {"inputs": [tensor(shape=[-1, 2])]}, 400, "shape.0"),
    (INFER, {"inputs": [tensor(data=[], shape=[2**30, 0])]}, 400, "empty"),
    (INFER, {"inputs": [tensor(data=[[1], [1, 2]], shape=[2, 1])]}, 400, "`input_ids`"),
    *((INFER, {"inputs": [tensor(data=[1, x])]}, 400, "no INT64") for x in (1.5, "1", True, None)),
    (INFER, {"inputs": [tensor(data=[1, 2**63])]}, 400, "beyond INT64"),
    (INFER, {"inputs": [tensor(data=[1, -1])]}, 400, "ids run from"),
    (INFER, {"inputs": [tensor(datatype="BYTES")]}, 400, "datatype"),
    (INFER, {"inputs": [tensor(datatype="FP32")]}, 400, "must hold integers"),
    (INFER, {"inputs": [tensor(data=[1] * 65)]}, 400, "65 tokens long"),
    (INFER, {"inputs": [tensor(data=[1] * 2049, shape=[2049, 1])]}, 413, "rows"),
    (INFER, {"inputs": [tensor(data=[1] * 2**17, shape=[2048, 64])]}, 413, "binary data"),
    (INFER, {"inputs": [tensor()], "outputs": [{"name": "logits"}]}, 400, "no output `logits`"),
    (INFER, {"inputs": [tensor()], "parameters": {"adapter": "a"}}, 400, "no adapter"),
    (INFER, (BYTES[:-1], LENGTH), 400, "the body holds 15"),
    (INFER, (BYTES + b"x", LENGTH), 400, "belong to no input"),
    *((INFER, binary(BYTES, length), 400, "Header-Content-Length") for length in ("-1", "x", "9999", "²")),
]
BAD_GENERATION = [
    *(
        ("/v1/completions", {"prompt": "a", name: value}, status, cause)
        for name, value, status, cause in [
            ("max_tokens", 0, 400, "`max_tokens`"),
            ("max_tokens", 10**30, 400, "lower `max_tokens` to 128"),
            ("temperature", -1, 400, "`temperature`"),
            ("top_p", 1.5, 400, "`top_p`"),
            ("stop", "", 400, "empty"),
            ("n", 10**9, 413, "choices"),
            ("logprobs", 21, 400, "`logprobs"),
            ("echo", True, 400, "`echo`"),
            ("logit_bias", {"a": 1}, 400, "`logit_bias"),
            ("presence_penalty", 2.5, 400, "`presence_penalty`"),
            ("maxtokens", 5, 400, "`maxtokens`"),
            ("prompt", "", 400, "empty"),
            ("prompt", [258], 400, "ids run from"),
        ]
    ),
    ("/v1/chat/completions", {"messages": []}, 400, "`messages`"),
    ("/v1/chat/completions", {"messages": [{"role": "tool", "content": "a"}]}, 400, "no tools here"),
    (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        400,
        "`messages.0.content.0.type`",
    ),
    ("/v1/chat/completions", {"messages": [CHAT[0] | {"tool_calls": [{}]}]}, 400, "tool_calls"),
    ("/v1/embeddings", {"input": "a"}, 400, "no embeddings"),
]


def test_bad_requests_get_their_cause_on_a_connection_that_stays_good(embedding, chatting):
    for server, cases in [(embedding, BAD_EMBEDDING), (chatting, BAD_GENERATION)]:
        with closing(server.connect()) as connection:
            for path, body, status, cause in cases:
                found, answer = ask(connection, path, *(body if isinstance(body, tuple) else [body]))
                message = answer["error"]["message"] if path.startswith("/v1") else answer["error"]
                assert (found, cause in message) == (status, True), (path, str(body)[:99], message)
            assert ask(connection, "/v2/health/ready") == (200, {"ready": True})
        assert server.metric("blockc_requests_total", status="400") >= sum(case[2] == 400 for case in cases)
        assert server.metric("blockc_admitted_requests") == 0


def test_an_api_key(embedder):
    with serving(embedder, BLOCKC_API_KEY="secret\n") as server:
        assert server.openai("secret").embeddings.create(model="embedder", input="a").data
        with pytest.raises(openai.AuthenticationError):
            server.openai("secre").embeddings.create(model="embedder", input="a")
        closed = ["/metrics", "/v1/models", "/v2", "/v2/models/embedder"]
        assert {server.request(path, headers={"Authorization": "Bearer é"})[0] for path in closed} == {401}
        assert server.request(INFER, {"inputs": [tensor()]})[0] == 401
        assert {server.request(f"/v2/health/{probe}")[0] for probe in ("live", "ready")} == {200}


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_at_once_and_a_client_that_leaves_frees_its_place(long_decoder, stream):
    with serving(long_decoder, "--max-queue", 1) as server:
        with closing(server.connect()) as connection:
            connection.request("POST", "/v1/completions", json.dumps(ENDLESS | {"stream": stream}))
            server.wait_for("blockc_generating_rows", 1)
            assert server.request("/v1/completions", {"prompt": [1]})[0] == 429
        server.wait_for("blockc_generating_rows", 0)
        assert server.metric("blockc_generated_tokens_total") < ENDLESS["max_tokens"]
        assert server.metric("blockc_requests_total", status="499") == 1
        (choice,) = server.request("/v1/completions", {"prompt": [1], "temperature": 0})[1]["choices"]
        assert [choice["token_ids"]] == blockc.load(long_decoder).generate([[1]], 16)


def test_sigterm_finishes_what_was_accepted(long_decoder):
    body = ENDLESS | {"max_tokens": 3000, "temperature": 0}
    with serving(long_decoder) as server, ThreadPoolExecutor() as pool, closing(server.connect()) as slow:
        slow.putrequest("POST", "/v1/completions")
        slow.putheader("Content-Length", len(content := json.dumps(body).encode()))
        slow.endheaders(content[:5])
        assert server.request("/v2/health/ready")[0] == 200  # so the earlier request has been read
        server.process.send_signal(signal.SIGTERM)
        server.wait_for("blockc_ready", 0)
        assert [server.request(f"/v2/health/{probe}")[0] for probe in ("live", "ready")] == [200, 503]
        late = pool.submit(server.request, "/v1/completions", body).result()[1]
        with pytest.raises(ConnectionError):
            server.wait_for("blockc_ready", 1)  # until the port closes
        slow.send(content[5:])
        answers = [late, json.load(slow.getresponse())]
        expected = blockc.load(long_decoder).generate([[1]], 3000)
        assert [answer["choices"][0]["token_ids"] for answer in answers] == expected * 2
        assert server.process.wait(60) == 0


def test_a_drain_ends_at_its_timeout_with_an_error_for_each_open_request(long_decoder):
    with serving(long_decoder, "--drain-timeout", 0) as server, ThreadPoolExecutor() as pool:
        plain, streamed = (
            pool.submit(server.request, "/v1/completions", ENDLESS | {"stream": stream})
            for stream in (False, True)
        )
        server.wait_for("blockc_admitted_requests", 2)
        server.wait_for("blockc_generating_rows", 1)
        server.process.send_signal(signal.SIGTERM)
        assert (plain.result()[0], "stopped before" in plain.result()[1]["error"]["message"]) == (503, True)
        assert b"stopped before" in streamed.result()[1].strip().splitlines()[-1]
        assert server.process.wait(60) == 0


def test_a_stalled_upload_takes_no_place_in_the_queue(long_decoder):
    with serving(long_decoder, "--max-queue", 1) as server, closing(server.connect()) as stalled:
        stalled.putrequest("POST", "/v1/completions")
        stalled.putheader("Content-Length", 100)
        stalled.endheaders(b"{")
        assert [server.request("/v1/completions", {"prompt": [1]})[0] for _ in range(2)] == [200, 200]


def test_a_second_interrupt_stops_at_once(long_decoder):
    with serving(long_decoder) as server, closing(server.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps(ENDLESS))
        server.wait_for("blockc_generating_rows", 1)
        server.process.send_signal(signal.SIGINT)
        server.wait_for("blockc_ready", 0)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130


def test_what_keeps_a_server_from_starting(embedder, monkeypatch):
    weights = shutil.copytree(embedder.path, "damaged") + "/model.onnx.data"
    with open(weights, "r+b") as file:  # noqa: PTH123
        file.write(b"junk")
    result = cli("serve", "damaged", "--port", 0)
    assert (result.returncode, result.stdout, "is damaged" in result.stderr) == (2, "", True)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(blockc.MachineError, match="--port"):
        blockc.serve(embedder, port=taken.getsockname()[1])
    for options in ({"port": 70000}, {"host": ""}, {"name": "a\nb"}, {"max_queue": 0}):
        with pytest.raises(blockc.InputError):
            blockc.serve(embedder, **options)
    monkeypatch.setenv("BLOCKC_API_KEY", " ")
    with pytest.raises(blockc.InputError, match="set and empty"):
        blockc.serve(embedder)
