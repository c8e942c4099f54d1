"""Drops the part of a long text that truncation would drop anyway, before the tokenizer sees it.

The tokenizer keeps all that it cuts off, and for a pair every combination of the two texts' pieces. A pair of
200 KB each would take gigabytes.
"""

from functools import cached_property

import tokenizers

# A text is long above this many characters per token of the limit. Shorter texts are cheap to tokenize.
_LONG_ALONE, _LONG_IN_BOTH = 16, 2


class Shortener:
    def __init__(self, tokenizer: tokenizers.Tokenizer, limit: int) -> None:
        truncation = tokenizer.truncation or {}
        self._tokenizer = tokenizer
        self._limit = min(limit, truncation.get("max_length", limit))
        self._keeps_the_end = truncation.get("direction") == "left"

    def shortened(self, item: str | tuple[str, str]) -> str | tuple[str, str]:
        """What is left is still twice the limit, so the cut changes none of the tokens that are read."""
        limit = self._limit
        if isinstance(item, str):
            return self._cut(item, 2 * limit) if len(item) > _LONG_ALONE * limit else item
        if min(map(len, item)) <= _LONG_IN_BOTH * limit and max(map(len, item)) <= _LONG_ALONE * limit:
            return item
        first, second = (self._cut(text, 3 * limit) for text in item)
        if min(len(self._encode(first)), len(self._encode(second))) <= 2 * limit:
            return first, second
        # With an odd budget, truncation gives the spare token to the longer text, which must stay longer.
        if len(self._encode(item[0])) > len(self._encode(item[1])):
            return first, self._cut(second, 2 * limit)
        return self._cut(first, 2 * limit), second

    def _cut(self, text: str, tokens: int) -> str:
        return self.cut(text, tokens, self._keeps_the_end)

    def cut(self, text: str, tokens: int, keeps_the_end: bool) -> str:
        size = 8 * tokens
        while True:
            part = text[-size:] if keeps_the_end else text[:size]
            if len(offsets := self._encode(part).offsets) > tokens:
                return part[offsets[-tokens][0] :] if keeps_the_end else part[: offsets[tokens - 1][1]]
            if size >= len(text):
                return text
            size *= 4

    def _encode(self, text: str) -> tokenizers.Encoding:
        encoding: tokenizers.Encoding = self.untruncated.encode(text, add_special_tokens=False)
        return encoding

    @cached_property
    def untruncated(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.no_truncation()
        return tokenizer
