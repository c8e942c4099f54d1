"""The server under load, on loopback: 32 clients, and a tenth of their requests bad."""

import base64
import http.client
import itertools
import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
from tritonclient.http import InferResult

import blockc
from benchmarks.text import sentences
from tests.support import ROOT
from tests.support.random_schemas import as_format
from tests.support.servers import ask, binary_request, serving, tensor

pytestmark = pytest.mark.slow

CLIENTS, REQUESTS, WARM_UP = 32, 10_000, 2000
JSON = as_format({"type": "array", "items": {"type": "integer"}})


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    return blockc.compile(
        ROOT / "specs/minilm.yaml", tmp_path_factory.mktemp("minilm") / "minilm", target="native"
    )


def near(engine, output, expected, found):
    budget = engine.bundle.manifest.check.outputs[output].worst_token.budget
    return (np.linalg.norm(found - expected, axis=-1) <= budget * np.linalg.norm(expected, axis=-1)).all()


def tensor_request(engine, inputs, output):
    """A path, a body, headers, and what says whether the answer is the serial one."""
    expected = engine.run(**inputs)[output]

    def is_right(answer):
        header = len(answer) - expected.nbytes
        return near(
            engine,
            output,
            expected,
            InferResult.from_response_body(answer, header_length=header).as_numpy(output),
        )

    return f"/v2/models/{engine.bundle.manifest.name}/infer", *binary_request(inputs, [output]), is_right


def embedding_requests(engine, draw):
    def is_right(expected, answer):
        vectors = [each["embedding"] for each in answer["data"]]
        vectors = [np.frombuffer(base64.b64decode(x), "<f4") if isinstance(x, str) else x for x in vectors]
        return near(engine, "sentence_embedding", expected, np.array(vectors))

    pool = sentences()
    for _ in range(100):
        texts = draw.sample(pool, draw.choice([1, 1, 1, 3]))
        body = {"input": texts, "encoding_format": draw.choice(["float", "base64"])}
        yield "/v1/embeddings", body, None, partial(is_right, engine.embed(texts))
        is_near = partial(near, engine, "sentence_embedding", engine.embed(texts, dimensions=64))
        yield draw.choice(["/embed", "/"]), {"inputs": texts, "dimensions": 64}, None, is_near
        ids = engine.tokenize(texts[:1])["input_ids"].tolist()
        yield (
            "/tokenize",
            {"inputs": texts[0]},
            None,
            lambda x, ids=ids: [[each["id"] for each in x[0]]] == ids,
        )
        inputs = {name: x[:, ::-1].copy() for name, x in engine.tokenize(texts).items()}  # padded on the left
        yield tensor_request(engine, inputs, draw.choice(list(engine.signature.outputs)))


def reranking_requests(engine, draw):
    def are_right(expected, scores):
        return np.allclose(scores, np.sort(expected)[::-1], atol=1e-5)

    for _ in range(100):
        query, *texts = (
            " ".join(draw.sample("abcdefgh", draw.randint(1, 4))) for _ in range(draw.randint(2, 6))
        )
        logits = engine.run(**engine.tokenize([(query, text) for text in texts]))["logits"][:, 0]
        scores = 1 / (1 + np.exp(-logits))
        for path, body, expected, read in [
            ("/rerank", {"query": query, "texts": texts}, scores, lambda x: [each["score"] for each in x]),
            ("/predict", {"inputs": [query, texts[0]]}, scores[:1], lambda x: [x[0]["score"]]),
            (
                "/v2/rerank",
                {"query": query, "documents": texts},
                scores,
                lambda x: [each["relevance_score"] for each in x["results"]],
            ),
        ]:
            yield path, body, None, lambda x, expected=expected, read=read: are_right(expected, read(x))


def generation_requests(engine, draw):
    def is_right(expected, answer):
        is_whole = isinstance(answer, dict)
        *events, last = [answer, None] if is_whole else [line[6:] for line in answer.split(b"\n\n")[:-1]]
        choices = [(each if is_whole else json.loads(each))["choices"][0] for each in events]
        parts = [x["text"] if "text" in x else x.get("message", x.get("delta"))["content"] for x in choices]
        return ["".join(parts)] == expected and last in (None, b"[DONE]")

    for seed in range(100):
        text, most, temperature = (
            draw.choice(sentences())[: draw.randint(1, 40)],
            draw.randint(1, 12),
            seed % 2,
        )
        body = {"max_tokens": most, "temperature": temperature, "seed": seed, "stream": draw.random() < 0.5}
        more = draw.choice(
            [{}, {"presence_penalty": 1.0, "repetition_penalty": 1.2}, {"response_format": JSON}]
        )
        body |= more
        chat = [{"role": "user", "content": text}]
        for path, name, prompt in [("completions", "prompt", text), ("chat/completions", "messages", chat)]:
            tokens = engine.stream([prompt], most, temperature=temperature, seed=seed, **more)
            expected = ["".join(token.text for token in tokens)]
            yield f"/v1/{path}", body | {name: prompt}, None, partial(is_right, expected)
        yield tensor_request(engine, engine.tokenize([text]), "logits")


def bad_requests(name):
    infer, (body, headers) = f"/v2/models/{name}/infer", binary_request({"input_ids": np.array([[1, 2]])})
    return [
        *(
            (f"/v1/{path}", {field: x}, None, None)
            for path, field in [("embeddings", "input"), ("completions", "prompt")]
            for x in ("word " * 600, [10**6], [])
        ),
        ("/v1/embeddings", b'{"input": ', None, None),
        ("/v1/chat/completions", {"messages": [{"role": "tool", "content": ""}]}, None, None),
        (infer, {"inputs": [tensor(data=[1, -1])]}, None, None),
        (infer, {"inputs": [tensor(data=[1] * 3000, shape=[3000, 1])]}, None, None),
        (infer, body[:-3], headers, None),
        *((path, {"inputs": "word " * 600}, None, None) for path in ("/embed", "/embed_sparse", "/predict")),
        ("/v2/rerank", {"query": "a", "documents": []}, None, None),
        ("/v1/completions", {"prompt": "a", "response_format": as_format({"$ref": "#"})}, None, None),
    ]


def mix(bundle, count):
    engine, draw = blockc.load(bundle), random.Random(0)
    kinds = {"minilm": embedding_requests, "reranker": reranking_requests, "chatter": generation_requests}
    good = list(kinds[bundle.manifest.name](engine, draw))
    requests = draw.choices(good, k=count - count // 10) + draw.choices(
        bad_requests(bundle.manifest.name), k=count // 10
    )
    return draw.sample(requests, count)


def send(connection, path, body, headers, is_right):
    status, answer = ask(connection, path, body, headers)
    assert (status == 200 and is_right(answer)) if is_right else 400 <= status < 429, (
        status,
        path,
        str(answer)[:200],
    )


@pytest.mark.parametrize("name", ["minilm", "reranker", "chatter"])
def test_ten_thousand_mixed_requests(request, name):
    bundle = request.getfixturevalue(name)
    requests = mix(bundle, REQUESTS)

    def client(own):
        sizes = []
        with closing(server.connect()) as connection:
            for each in own:
                send(connection, *each)
                sizes.append(process.memory_info().rss)
        return max(sizes)

    with serving(bundle) as server, ThreadPoolExecutor(CLIENTS) as pool:
        process = psutil.Process(server.process.pid)
        warm, peak = (
            max(pool.map(client, [part[at::CLIENTS] for at in range(CLIENTS)]))
            for part in (requests[:WARM_UP], requests)
        )
        print(f"{name}: {warm / 2**20:.1f} MiB after warm-up, and then at most {peak / 2**20:.1f}")
        assert peak < 1.05 * warm
        assert server.metric("blockc_requests_total", status="200") == sum(
            bool(x[3]) for x in requests[:WARM_UP] + requests
        )
        assert server.metric("blockc_batch_rows_sum") > 2 * server.metric("blockc_batch_rows_count")


@pytest.mark.parametrize("name", ["minilm", "chatter"])
def test_sigterm_under_load_loses_no_accepted_request(request, name):
    bundle = request.getfixturevalue(name)
    requests, numbers = mix(bundle, 1000), itertools.count()

    def client(_):
        """The number of answers that it got before the port closed."""
        with closing(server.connect()) as connection:
            for answered in itertools.count():
                if (number := next(numbers)) == 500:
                    server.process.send_signal(signal.SIGTERM)
                try:
                    send(connection, *requests[number % len(requests)])
                except (
                    ConnectionRefusedError,
                    ConnectionResetError,
                    BrokenPipeError,
                    http.client.RemoteDisconnected,
                ):
                    return answered
        return None

    with serving(bundle) as server, ThreadPoolExecutor(CLIENTS) as pool:
        answered = sum(pool.map(client, range(CLIENTS)))
        assert server.process.wait(60) == 0
        # A connection still in the kernel's queue is reset. The server's count tells that from a loss.
        assert (
            f"Stopped after {answered:,} requests, of which 0 went unanswered" in server.process.stdout.read()
        )
    assert answered > 500
