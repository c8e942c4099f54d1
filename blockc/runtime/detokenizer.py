"""Incremental detokenization: turns tokens into text as they come, and ends the text at a stop string."""

from collections.abc import Sequence

from blockc.runtime.text import Tokenizer

_INCOMPLETE = "\ufffd"


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._context = list(context)
        self._pending_ids: list[int] = []
        self._withheld_text = ""
        self.has_stopped = False

    def add(self, ids: Sequence[int], is_last: bool) -> str:
        """The new text, without any suffix that may yet become a stop string."""
        text = self._withheld_text + self._decode(ids, is_last)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = len(text) if is_last else next(doubtful, len(text))
        self._withheld_text = text[cut:]
        return text[:cut]

    def _decode(self, ids: Sequence[int], is_last: bool) -> str:
        """A token's text depends on its neighbours, so decode the context with and without the new ids."""
        self._pending_ids += ids
        before = self._tokenizer.decode(self._context)
        after = self._tokenizer.decode(self._context + self._pending_ids)
        if len(after) <= len(before) or (after.endswith(_INCOMPLETE) and not is_last):
            return ""
        self._context, self._pending_ids = self._pending_ids, []
        return after[len(before) :]
