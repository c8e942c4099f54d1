"""`generate` and `stream`, on ids."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
import yaml

import blockc
from blockc import InputError
from blockc.runtime.sampling import Sampling
from tests.support import DECODER, TINY, merged

PROMPTS = [[1, 5, 9], [7], [3, 3, 4, 20, 41, 2], [8, 2, 6], [30]]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("decoder") / "spec.yaml"
    path.write_text(yaml.safe_dump(merged(merged(TINY, DECODER), {"limits": {"batch": 3}})))
    return blockc.load(blockc.compile(path, path.parent / "bundle", target="cpu"))


def test_greedy_follows_a_full_pass_and_ignores_the_other_rows(engine):
    together = engine.generate(PROMPTS, max_new_tokens=16)
    for prompt, new in zip(PROMPTS, together, strict=True):
        assert engine.generate([prompt], 16) == [new]
        logits = engine.run(input_ids=[prompt + new])["logits"][0, len(prompt) - 1 : -1]
        assert logits.argmax(axis=1).tolist() == new


def test_rows_stop_by_themselves(engine, build):
    free = engine.generate(PROMPTS, 16)
    stop = [free[1][2], free[3][5]]
    cut = [next((row[: at + 1] for at, token in enumerate(row) if token in stop), row) for row in free]
    assert len(set(map(len, cut))) > 2
    assert engine.generate(PROMPTS, 16, stop=stop) == cut
    stopping = build(**merged(DECODER, {"head": {"stop": stop}}))
    assert stopping.generate(PROMPTS, 16) == cut
    assert stopping.generate(PROMPTS, 16, ignore_eos=True) == free


def test_a_stream_gives_the_same_tokens_and_says_why_each_row_ended(engine):
    free = engine.generate(PROMPTS[:2], 6)
    stop = next(token for token in free[0] if token not in free[1])
    tokens = list(engine.stream(PROMPTS[:2], 6, stop=[stop]))
    assert [token.row for token in tokens[:2]] == [0, 1]
    assert [token.id for token in tokens if token.row == 1] == free[1]
    assert [(token.row, token.end) for token in tokens if token.end] == [(0, "stop"), (1, "length")]


def test_a_stream_computes_only_what_is_read(engine, monkeypatch):
    calls, choose = [], blockc.Cache.choose
    monkeypatch.setattr(
        blockc.Cache,
        "choose",
        lambda self, tokens, *rest: calls.append(tokens[:]) or choose(self, tokens, *rest),
    )
    stream = engine.stream([[1, 2, 3]], 40)
    first, _ = next(stream), next(stream)
    assert [list(map(list, tokens)) for tokens in calls] == [[[1, 2, 3]], [[first.id]]]


def test_sampling_repeats_with_a_seed_whatever_the_other_rows_hold(engine):
    def sample(prompts, seed):
        return engine.generate(prompts, 20, temperature=1.5, seed=seed)

    same = sample([[1], [1]], 7)
    assert same[0] != same[1]
    assert sample([[9, 9, 9], [1]], 7)[1] == same[1]
    assert sample([[1], [1]], 8) != same
    assert sample([[1]], None) != sample([[1]], None)
    assert engine.generate(PROMPTS, 8, temperature=5, top_k=1) == engine.generate(PROMPTS, 8)


@pytest.mark.parametrize("settings", [{}, {"top_k": 5}, {"top_p": 0.7}, {"top_k": 6, "top_p": 0.8}])
def test_sampling_draws_from_the_distribution_of_transformers(settings):
    logits = torch.randn(1, 20) * 1.5
    scores = transformers.TopKLogitsWarper(settings.get("top_k", 20))(None, logits / 0.8)
    expected = transformers.TopPLogitsWarper(settings.get("top_p", 1.0))(None, scores).softmax(1)[0].numpy()
    sampling = Sampling(0.8, seed=0, **settings)
    generator = sampling.generator(0)
    drawn = Counter(sampling.draw(generator).choose(logits[0].numpy()) for _ in range(8000))
    assert set(drawn) <= set(np.flatnonzero(expected))
    np.testing.assert_allclose([drawn[token] / 8000 for token in range(20)], expected, atol=0.02)


def test_threads_share_an_engine(engine):
    requests = [PROMPTS[start:] for start in range(5)] * 4
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda prompts: engine.generate(prompts, 12), requests))
    assert found == [engine.generate(prompts, 12) for prompts in requests]


def test_edges(engine):
    assert engine.generate([], 4) == []
    assert engine.generate([[1]], 0) == [[]]
    assert len(engine.generate([[1] * 40], 9)[0]) == 9
    assert engine.generate(np.int32([[1, 5, 9]]), 3) == engine.generate(torch.tensor([[1, 5, 9]]), 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prompts": [1, 2, 3]}, r"`prompts\[0\]` is not a list of token ids"),
        ({"prompts": "hello"}, "`prompts` is a str"),
        ({"prompts": ["hello"]}, "no tokenizer"),
        ({"prompts": [{"role": "user", "content": "Hi"}]}, "is one message"),
        ({"prompts": [[1], []]}, r"`prompts\[1\]` is empty"),
        ({"prompts": [[1.5]]}, "not a list of token ids"),
        ({"prompts": [[1, 50]]}, "is 50"),
        ({"prompts": [[-1]]}, "is -1"),
        ({"prompts": [[1] * 49]}, "shorten it"),
        ({"max_new_tokens": -1}, "`max_new_tokens` is -1"),
        ({"temperature": float("nan")}, "`temperature` is nan"),
        ({"top_k": 4}, "no effect on greedy"),
        ({"temperature": 1, "top_p": 0}, "`top_p` is 0"),
        ({"temperature": 1, "seed": -1}, "`seed` is -1"),
        ({"stop": 2}, "`stop` is a int"),
        ({"prompts": np.array([[1, 2], [3, 0]])}, "looks like padding"),
        ({"stop": [""]}, "is empty"),
        ({"stop": [99]}, "is 99"),
    ],
)
def test_bad_requests_raise_before_any_token(engine, arguments, words):
    with pytest.raises(InputError, match=words):
        engine.stream(**{"prompts": [[1]], "max_new_tokens": 4} | arguments)


def test_each_call_needs_its_head(engine, token_bundle):
    encoder = blockc.load(token_bundle)
    for call, words in {
        lambda: encoder.generate([[1]], 1): "does not generate",
        encoder.new_cache: "does not generate",
        lambda: encoder.embed(["a"]): "no tokenizer",
        lambda: engine.embed(["a"]): "no embeddings",
        lambda: engine.score([("a", "b")]): "does not score",
        lambda: engine.new_cache(1, 49): "holds 48 tokens",
        lambda: engine.new_cache(2).extend([[1]]): "the cache has 2",
    }.items():
        with pytest.raises(InputError, match=words):
            call()
