"""The server's batches and shared caches, in this process, where the order of arrival is ours to choose."""

import asyncio
import tracemalloc

import numpy as np
import pytest
from starlette.testclient import TestClient

import blockc
from blockc import CheckError
from blockc.runtime.generation import Generation
from blockc.runtime.inputs import prepare_inputs
from blockc.runtime.sampling import Sampling
from blockc.serving.app import create_app
from blockc.serving.endpoint import State
from blockc.serving.metrics import Metrics
from blockc.serving.prefix_cache import Sharing
from blockc.serving.service import Service
from tests.support import DECODER, ROOT, assert_close, merged, on_this_cpu, states


@pytest.fixture(autouse=True)
def one_step_at_a_time(monkeypatch):
    """These tiny models would finish a whole answer before the next request could arrive."""
    monkeypatch.setattr("blockc.serving.decoding._SECONDS_OF_STEPS", 0)


def calls(metrics):
    return metrics.registry.get_sample_value("blockc_batch_rows_count")


def together(service, requests):
    async def run():
        outputs = list(service.signature.outputs)
        jobs = (service.tensors.run(prepare_inputs(service.signature, each), outputs) for each in requests)
        return await asyncio.gather(*jobs, return_exceptions=True)

    return asyncio.run(run())


def test_requests_of_any_lengths_masks_and_memories_go_as_one_batch(build):
    engine, metrics = build(block={"attention": {"mask": True}, "cross_attention": True}), Metrics()
    requests = [
        {
            "hidden_states": states(rows, length, 32),
            "attention_mask": np.arange(rows * length).reshape(rows, length) % 3 // 2 ^ 1,
            "attn_mask": states(length, length),
            "encoder_hidden_states": states(rows, memory, 32),
        }
        for rows, length, memory in [(1, 5, 9), (3, 17, 2), (2, 1, 30), (11, 4, 4)]
    ]
    for found, request in zip(together(Service(engine, "", metrics), requests), requests, strict=True):
        assert_close(found["last_hidden_state"], engine.run(**request)["last_hidden_state"])
    assert calls(metrics) == 2  # the last request is beyond `limits.batch`


@pytest.mark.parametrize(("options", "size"), [({}, 3e38), ({"target": "cuda", "dtype": "fp16"}, 1e5)])
def test_a_request_that_overflows_fails_alone(write_spec, options, size):
    engine, good = on_this_cpu(blockc.compile(write_spec(), **options)), {"hidden_states": states(1, 5, 32)}
    bad = {"hidden_states": np.sign(states(1, 7, 32)) * size}
    first, failure, last = together(Service(engine, "", Metrics()), [good, bad, good])
    assert isinstance(failure, CheckError)
    for found in (first, last):
        assert_close(found["last_hidden_state"], engine.run(**good)["last_hidden_state"])


def generated(service, requests):
    """Each request arrives when the one before it has made two tokens."""

    async def one(prompt, most, adapter, turn, next_turn):
        await turn.wait()
        manifest, ids = service.engine.bundle.manifest, []
        rows = Generation(manifest, None, [prompt], most, Sampling(1.0, seed=3), (), True, adapter).rows
        try:
            with service.decoder.generating(rows, Sharing()) as tokens:
                async for token in tokens:
                    ids.append(token.id)
                    if len(ids) == 2:
                        next_turn.set()
        finally:
            next_turn.set()
        return ids

    async def run():
        turns = [asyncio.Event() for _ in range(len(requests) + 1)]
        turns[0].set()
        return await asyncio.gather(
            *(one(*x, *turns[at : at + 2]) for at, x in enumerate(requests)), return_exceptions=True
        )

    return asyncio.run(run())


@pytest.mark.parametrize("kind", ["lora", "linear", "encoder-decoder"])
def test_rows_that_join_and_leave_a_cache_get_what_they_would_alone(write_spec, kind):
    limits = {"batch": 3, "sequence": 700}
    if kind == "linear":
        bundle = blockc.compile(
            write_spec(**merged(DECODER, {"block": {"attention": {"kind": "linear"}}}), limits=limits)
        )
    else:
        bundle = blockc.compile(ROOT / f"specs/{kind}.yaml", set={"limits.batch": 3, "width": 32})
    engine, metrics, random = blockc.load(bundle), Metrics(), np.random.default_rng(0)
    lengths, adapters = (
        [3, 600 if kind == "linear" else 30, 1, 9, 9, 20, 2, 5],
        [None, *engine.signature.adapters],
    )
    requests = [
        (random.integers(50, size=length).tolist(), int(random.integers(1, 40)), adapters[at % len(adapters)])
        for at, length in enumerate(lengths * 2)
    ]
    options = {"temperature": 1.0, "seed": 3, "ignore_eos": True}
    expected = [
        engine.generate([ids], most, adapter=adapter, **options)[0] for ids, most, adapter in requests
    ]
    assert generated(Service(engine, "", metrics), requests) == expected
    if kind != "encoder-decoder":
        assert calls(metrics) < 0.75 * sum(map(len, expected))


def test_a_row_that_overflows_harms_neither_its_neighbours_nor_its_successors(build, monkeypatch):
    engine = build({"target": "onnx"}, **merged(DECODER, {"limits": {"batch": 2, "sequence": 300}}))
    requests = [([1, 2], 200, None), ([49] * 9, 9, None), ([3], 9, None), ([4], 9, None)]
    expected = [engine.generate([ids], most, temperature=1.0, seed=3)[0] for ids, most, _ in requests]
    bind = engine.model.runner.bind

    def spoilt(caches):
        def step(inputs, real=bind(caches)):  # noqa: B008
            found = real(inputs)
            if inputs["token_ids"].tolist() == [[49] * 9]:
                found["logits"][...] = caches[1].buffer[...] = np.nan
            return found

        return step

    monkeypatch.setattr(engine.model.runner, "bind", spoilt)
    found = generated(Service(engine, "", Metrics()), requests)
    assert isinstance(found.pop(1), CheckError)
    assert found == [expected[0], *expected[2:]]


def test_a_request_with_many_rows_leaves_room_for_others(build):
    engine = build(**DECODER)
    service, manifest = Service(engine, "", Metrics()), engine.bundle.manifest
    large, small = (
        Generation(manifest, None, [[1]] * rows, most, Sampling(), (), True, None).rows
        for rows, most in [(64, 40), (1, 2)]
    )

    async def run():
        with service.decoder.generating(large, Sharing()) as tokens:
            await anext(tokens)
            with service.decoder.generating(small, Sharing()) as others:
                return [token async for token in others], max(len(row.answer) for row in large)

    answer, meanwhile = asyncio.run(run())
    assert len(answer) == 2
    assert meanwhile < 40


def test_a_decoder_allocates_no_logits_that_were_not_asked_for(build):
    engine, ids = build(**merged(DECODER, {"embeddings": {"vocab": 5000}})), np.ones((64, 48), int)
    tracemalloc.start()
    try:
        engine.run(input_ids=ids, outputs=["last_hidden_state"])
        assert tracemalloc.get_traced_memory()[1] < 4 * 8 * 48 * 5000
    finally:
        tracemalloc.stop()


def test_a_server_that_is_loading_is_live_and_not_ready():
    client = TestClient(create_app(State(None, 1, 100)))
    paths = ["/v2/health/live", "/v2/health/ready", "/v2/models/any/ready", "/v1/models"]
    assert [client.get(path).status_code for path in paths] == [200, 503, 503, 503]
    assert client.post("/v1/embeddings", json={"input": "a"}).status_code == 503


def ready_app(engine):
    state = State(None, 1, 1000)
    state.service = Service(engine, "model", state.metrics)
    return create_app(state), state


def test_a_stalled_upload_gets_408_and_frees_its_bytes(embedder, monkeypatch):
    async def receive():
        return parts.pop() if parts else await asyncio.Future()

    async def send(message):
        sent.append(message)

    monkeypatch.setattr("blockc.serving.exchange.STALL_SECONDS", 0.01)
    app, state = ready_app(blockc.load(embedder))
    parts, sent = [{"type": "http.request", "body": b"{", "more_body": True}], []
    asyncio.run(
        app({"type": "http", "method": "POST", "path": "/v1/embeddings", "headers": []}, receive, send)
    )
    assert (sent[0]["status"], state.body_bytes) == (408, 0)


def test_an_opening_token_alone_does_not_show_whose_ids_they_are(embedder):
    engine = blockc.load(embedder)
    engine.tokenizer.frame = [2], []
    client, body = TestClient(ready_app(engine)[0]), {"input": [2, 30]}
    assert client.post("/v1/embeddings", json=body).status_code == 400
    assert client.post("/v1/embeddings", json=body | {"model_token_ids": True}).status_code == 200


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("Failed to allocate memory for requested buffer")]
)
def test_running_out_of_memory_is_a_503(embedder, monkeypatch, error):
    def fail(*_):
        raise error

    engine = blockc.load(embedder)
    monkeypatch.setattr(engine.model.runner._session, "run", fail)
    assert TestClient(ready_app(engine)[0]).post("/v1/embeddings", json={"input": "a"}).status_code == 503
