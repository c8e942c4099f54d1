"""Drops the part of a long text that truncation would drop anyway, before the tokenizer sees it.

The tokenizer keeps all that it cuts off, and for a pair every combination of the two texts' pieces. A pair of
200 KB each would take gigabytes.
"""

from functools import cached_property

import tokenizers

# In characters for each token that the model reads. Less than this costs little as it is.
_LONG_ALONE, _LONG_IN_BOTH = 16, 2


class Shortener:
    def __init__(self, tokenizer: tokenizers.Tokenizer, limit: int) -> None:
        own = tokenizer.truncation or {}
        self._tokenizer, self._most = tokenizer, min(limit, own.get("max_length", limit))
        self._keeps_the_end = own.get("direction") == "left"

    def shortened(self, item: str | tuple[str, str]) -> str | tuple[str, str]:
        """What is left is still twice the limit, so the cut changes none of the tokens that are read."""
        most = self._most
        if isinstance(item, str):
            return self._cut(item, 2 * most) if len(item) > _LONG_ALONE * most else item
        if min(map(len, item)) <= _LONG_IN_BOTH * most and max(map(len, item)) <= _LONG_ALONE * most:
            return item
        first, second = (self._cut(text, 3 * most) for text in item)
        if min(len(self._plain(first)), len(self._plain(second))) <= 2 * most:
            return first, second
        # The longer of the two gets an odd token, so it must stay the longer.
        if len(self._plain(item[0])) > len(self._plain(item[1])):
            return first, self._cut(second, 2 * most)
        return self._cut(first, 2 * most), second

    def _cut(self, text: str, tokens: int) -> str:
        size = 8 * tokens
        while True:
            part = text[-size:] if self._keeps_the_end else text[:size]
            if len(offsets := self._plain(part).offsets) > tokens:
                return part[offsets[-tokens][0] :] if self._keeps_the_end else part[: offsets[tokens - 1][1]]
            if size >= len(text):
                return text
            size *= 4

    def _plain(self, text: str) -> tokenizers.Encoding:
        encoding: tokenizers.Encoding = self._whole.encode(text, add_special_tokens=False)
        return encoding

    @cached_property
    def _whole(self) -> tokenizers.Tokenizer:
        whole = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        whole.no_truncation()
        return whole
