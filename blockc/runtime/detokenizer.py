"""Turns tokens into text as they come, and ends it at a stop string."""

from collections.abc import Sequence

from blockc.runtime.text import Tokenizer

_INCOMPLETE = "\ufffd"


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._context, self._held = tokenizer, list(context), list[int]()
        self._stops, self._withheld = stops, ""
        self.has_stopped = False

    def add(self, ids: Sequence[int], is_last: bool) -> str:
        """The new text, less any end of it that may yet become a stop string."""
        text = self._withheld + self._spell(ids, is_last)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = len(text) if is_last else next(doubtful, len(text))
        self._withheld = text[cut:]
        return text[:cut]

    def _spell(self, ids: Sequence[int], is_last: bool) -> str:
        """A token's spelling depends on those around it."""
        self._held += ids
        before, after = (
            self._tokenizer.decode(self._context),
            self._tokenizer.decode(self._context + self._held),
        )
        if len(after) <= len(before) or (after.endswith(_INCOMPLETE) and not is_last):
            return ""
        self._context, self._held = self._held, []
        return after[len(before) :]
