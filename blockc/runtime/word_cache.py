"""Tokenizes with BERT's tokenizer a word at a time, and remembers the words.

The library takes 2.5 microseconds a token, and a remembered word a tenth of that. In int8, that is about a
tenth of all that a short request costs.
"""

from collections.abc import Sequence
from itertools import chain

import tokenizers

_MAX_WORDS, _MAX_WORD_LENGTH = 2**15, 32


def splits_at_spaces(tokenizer: tokenizers.Tokenizer) -> bool:
    """Whether a text's tokens are always those of its words, one after another."""
    added = "".join(token.content for token in tokenizer.get_added_tokens_decoder().values())
    return (
        isinstance(tokenizer.normalizer, tokenizers.normalizers.BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.BertPreTokenizer)
        and isinstance(tokenizer.model, tokenizers.models.WordPiece)
        and added.isascii()  # the normaliser puts spaces around Chinese characters
        and added.isprintable()
        and " " not in added
    )


class WordCache:
    """Threads can share it."""

    def __init__(self, untruncated: tokenizers.Tokenizer) -> None:
        self._tokenizer = untruncated
        self._words: dict[str, list[int]] = {}

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Without the special tokens around a text."""
        known = self._words  # it only ever grows, so a word that is found stays
        rows = [text.split(" ") for text in texts]
        if not (missing := list({word for row in rows for word in row if word not in known})):
            return [list(chain.from_iterable(map(known.__getitem__, row))) for row in rows]
        encodings = self._tokenizer.encode_batch_fast(missing, add_special_tokens=False)
        new = {word: encoding.ids for word, encoding in zip(missing, encodings, strict=True)}
        known.update({word: ids for word, ids in new.items() if len(word) <= _MAX_WORD_LENGTH})
        if len(known) > _MAX_WORDS:
            self._words = {}
        return [[x for word in row for x in (new[word] if word in new else known[word])] for row in rows]
