"""The word cache gives the library's own tokens."""

import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import blockc
from blockc import InputError
from blockc.runtime import word_cache
from blockc.runtime.word_cache import WordCache, splits_at_spaces

PIECES = [
    *"   \t\n\x00\x1c\xa0\u3000\u0301\u200b\ufffd.,'#İΣß猫한😀",
    "the",
    "Cats",
    "[SEP]",
    "[MASK",
    "]",
    "é",
    "x" * 60,
]


def random_texts(seed, longest):
    draw = random.Random(seed)
    return ["".join(draw.choices(PIECES, k=draw.randint(0, longest))) for _ in range(500)]


def test_any_text_gets_the_librarys_tokens_whatever_is_remembered(monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 200)
    tokenizer = Tokenizer.from_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    assert splits_at_spaces(tokenizer)
    cache, texts = WordCache(tokenizer), random_texts(0, 30)
    for start in range(0, len(texts), 2):
        own = texts[start : start + 5]
        assert cache.ids(own) == [x.ids for x in tokenizer.encode_batch(own, add_special_tokens=False)]
        assert len(cache._words) <= 200
    tokenizer.add_tokens(["new york"])
    assert not splits_at_spaces(tokenizer)


@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_are_framed_and_cut_as_the_library_does(embedder, side):
    ours = blockc.load(embedder).tokenizer.cutting_on(side)
    theirs, texts = Tokenizer.from_file(str(embedder.path / "tokenizer.json")), random_texts(1, 40)
    theirs.enable_truncation(12, direction=side)
    assert ours._words
    expected = theirs.encode_batch(texts)
    assert [x.ids for x in ours.encode(texts, None, truncate=True)] == [x.ids for x in expected]
    first = next(at for at, x in enumerate(expected) if x.overflowing)
    with pytest.raises(InputError, match=rf"`texts\[{first}\]` is longer"):
        ours.encode(texts, None, truncate=False)
