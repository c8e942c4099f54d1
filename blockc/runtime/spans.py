"""From logits for each token to stretches of the caller's text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from blockc.runtime.text import Encoded, Tokenizer

_OUTSIDE = "O"


class Span(NamedTuple):
    label: str
    start: int
    end: int
    """`start` and `end` count characters, as Python's slices do."""
    text: str
    score: float


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def find_entities(
    tokenizer: Tokenizer, labels: Sequence[str], text: str, encoding: Encoded, logits: np.ndarray
) -> list[Span]:
    """Neighbouring words of one kind form a span, unless a `B-` label starts another."""
    groups: list[list[Span]] = []
    for word in _words(tokenizer, labels, text, encoding, _softmax(logits)):
        if groups and not word.label.startswith("B-") and _kind(word) == _kind(groups[-1][-1]):
            groups[-1].append(word)
        else:
            groups.append([word])
    spans = []
    for words in groups:
        start, end = words[0].start, words[-1].end
        score = sum(word.score for word in words) / len(words)
        spans.append(Span(words[0].label.split("-", 1)[-1], start, end, text[start:end], score))
    return [span for span in spans if span.label != _OUTSIDE]


def _kind(word: Span) -> str:
    return word.label[2:] if word.label.startswith(("B-", "I-")) else word.label


def _words(
    tokenizer: Tokenizer, labels: Sequence[str], text: str, encoding: Encoded, probabilities: np.ndarray
) -> Iterator[Span]:
    """Each word takes the label of its first token."""
    word = None
    for at in np.flatnonzero(np.equal(encoding.sequence_ids, 0)).tolist():
        start, end = encoding.offsets[at]
        if word and tokenizer.continues_a_word(text, encoding.ids[at], start, end):
            word = word._replace(end=end)
            continue
        if word:
            yield word
        best = probabilities[at].argmax()
        word = Span(labels[best], start, end, "", float(probabilities[at, best]))
    if word:
        yield word


def find_answer(passage: str, encoding: Encoded, logits: np.ndarray, max_tokens: int) -> Span | None:
    """The likeliest span of the passage. The first token competes too, since it stands for "no answer"."""
    inside = np.flatnonzero(np.equal(encoding.sequence_ids, 1)).tolist()
    if not inside:
        return None
    starts, ends = _softmax(logits[[0, *inside]].T)[:, 1:]
    ends = np.lib.stride_tricks.sliding_window_view(np.pad(ends, (0, max_tokens - 1)), max_tokens)
    scores = starts[:, None] * ends
    first, further = divmod(int(scores.argmax()), max_tokens)
    # As in transformers' pipeline, an answer grows to whole words.
    words = encoding.word_ids[inside[first]], encoding.word_ids[inside[first + further]]
    offsets = [encoding.offsets[at] for at in inside if encoding.word_ids[at] in words]
    start, end = offsets[0][0], offsets[-1][1]
    start = end - len(passage[start:end].lstrip())  # some tokenizers count the space before a word
    return Span("answer", start, end, passage[start:end], float(scores[first, further]))
