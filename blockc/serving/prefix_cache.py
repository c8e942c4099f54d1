"""Keeps the keys and values of finished requests, for their conversations' next turns."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blockc.bundle.manifest import Manifest
from blockc.devices import CUDA
from blockc.errors import MachineError
from blockc.runtime.cache import Cache, SavedRow
from blockc.runtime.generation import Continuation

# Fewer tokens are read again about as fast as they are copied.
_MIN_TOKENS, _MIN_TOKENS_ON_A_GPU = 32, 512
_MAX_ENTRIES = 1024


class Sharing(NamedTuple):
    """Who may reuse a request's tokens.

    A hit shows in the time taken. If any common prefix were a hit, a client could guess another's prompt
    token by token. So a later request must repeat a whole prompt, unless both have the same key.
    """

    key: str | None = None
    closing_tokens: int = 0
    """How many tokens at the prompt's end are the chat template's. The next turn may write others."""


@dataclass(frozen=True, eq=False)
class _Entry:
    owner: tuple[str | None, int]
    """The key and the adapter."""
    tokens: np.ndarray
    prompt_lengths: tuple[int, ...]
    """Where the prompt of each turn so far ended, in rising order."""
    saved: SavedRow

    def common_length(self, tokens: np.ndarray) -> int:
        length = min(len(tokens), len(self.tokens))
        return int(np.append(tokens[:length] != self.tokens[:length], True).argmax())


class PrefixCache:
    """Used on the engine's thread only. When it is full, the oldest entry goes."""

    def __init__(self, manifest: Manifest, max_bytes: int) -> None:
        # An encoder-decoder's keys depend on what its encoder read.
        self._max_bytes = 0 if manifest.signature.decoder_start else max_bytes
        self._min_tokens = _MIN_TOKENS_ON_A_GPU if manifest.device == CUDA else _MIN_TOKENS
        self._entries: list[_Entry] = []
        self.nbytes = 0

    def restore(self, cache: Cache, place: int, row: Continuation, sharing: Sharing) -> None:
        """Fill an empty place with as much of the row's prompt as is kept, and spare the row that part."""
        best, longest = None, 0
        for entry in self._entries_of(row, sharing):
            common = entry.common_length(row.prompt)
            if common < entry.prompt_lengths[-1] and not sharing.key:
                common = max((end for end in entry.prompt_lengths if end <= common), default=0)
            length = min(common, len(row.prompt) - 1)  # the last token must be read, for its logits
            # The state of linear attention cannot be wound back.
            if length > longest and (length == len(entry.tokens) or not entry.saved.states):
                best, longest = entry, length
        if best:
            cache.restore(place, best.saved, longest)
            row.unread = row.unread[longest:]
            row.cached = longest

    def keep(self, cache: Cache, place: int, row: Continuation, sharing: Sharing) -> None:
        """Copy a row that has ended. It takes the place of its conversation's earlier turn."""
        size = cache.row_bytes(place)
        if cache.lengths[place] < self._min_tokens or size > self._max_bytes:
            return
        tokens = np.concatenate([row.prompt, np.array(row.answer, np.int64)])[: cache.lengths[place]]
        # The first closing token must match too, since it shows that the message ended there.
        ends = {len(row.prompt) - max(sharing.closing_tokens - 1, 0)}
        for entry in self._entries_of(row, sharing):
            if entry.common_length(tokens) >= entry.prompt_lengths[-1]:
                ends.update(entry.prompt_lengths)
                self._drop(entry)
        self._make_room(size)
        try:
            saved = cache.save(place)
        except MachineError as error:
            logging.getLogger("blockc").warning("the prefix cache was emptied: %s", error.problems[0].cause)
            self._make_room(self._max_bytes)
            return
        self._entries.append(_Entry((sharing.key, row.adapter), tokens, tuple(sorted(ends)), saved))
        self.nbytes += saved.nbytes
        self._make_room(0)  # a backend may have rounded the size up

    def _entries_of(self, row: Continuation, sharing: Sharing) -> list[_Entry]:
        return [entry for entry in self._entries if entry.owner == (sharing.key, row.adapter)]

    def _make_room(self, size: int) -> None:
        while self.nbytes + size > self._max_bytes or len(self._entries) > _MAX_ENTRIES:
            self._drop(self._entries[0])

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self.nbytes -= entry.saved.nbytes
