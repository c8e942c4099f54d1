"""From prompts to new tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from blockc.engines import GraphRunner
from blockc.errors import InputError
from blockc.runtime.arguments import adapter_ids, each, token_ids, whole_number
from blockc.runtime.cache import Cache
from blockc.runtime.manifest import Manifest
from blockc.runtime.memory import Memory
from blockc.runtime.sampling import Draw, Sampling
from blockc.runtime.signature import MEMORY, Signature
from blockc.runtime.spelling import Speller
from blockc.runtime.text import Tokenizer, require_tokenizer


@dataclass(frozen=True)
class Token:
    row: int
    """The index of the prompt that it continues."""
    id: int
    text: str | None
    """What it adds, if the prompt was text. Empty while a character or a stop string may be incomplete."""
    end: Literal["stop", "length"] | None
    """On a row's last token, why it is the last."""


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    is_text: bool
    speller: Speller | None


def source_ids(name: str, source: object, signature: Signature) -> np.ndarray:
    """One row for an encoder."""
    ids, limit = token_ids(name, source, signature.inputs["input_ids"].below or 0), signature.limit(MEMORY)
    if len(ids) > limit:
        cause = f"`{name}` has {len(ids)} tokens, and the encoder takes {limit}"
        raise InputError(cause, "shorten it, or compile with a higher `limits.memory`")
    return ids


class Generation:
    """One request. Every argument is checked before any token is computed."""

    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer | None,
        prompts: object,
        max_new_tokens: int,
        sampling: Sampling,
        stop: Sequence[int | str],
        ignore_eos: bool,
        adapter: object,
    ) -> None:
        assert manifest.decoding
        self._manifest, self._tokenizer, self._sampling = manifest, tokenizer, sampling
        self._vocab = int(manifest.signature.outputs["logits"].shape[-1])
        self._most = whole_number("max_new_tokens", max_new_tokens, least=0)
        stop_ids, self._stop_strings = self._stops(stop)
        self._stop_ids = {*stop_ids, *(() if ignore_eos else manifest.decoding.stop)}
        given = each("prompts", prompts, '["Once upon"] or [[1, 5, 9], [7]]')
        self.prompts = [self._prompt(f"prompts[{row}]", prompt) for row, prompt in enumerate(given)]
        self._adapters = adapter_ids(manifest.signature.adapters, adapter, len(given))
        if (
            getattr(prompts, "ndim", 0) == 2
            and len(given) > 1
            and not all(each.ids[-1] for each in self.prompts)
        ):
            raise InputError(
                "a row of `prompts` ends in the id 0, which looks like padding",
                "pass the texts, or a list of unpadded rows; if that id is meant, pass `prompts.tolist()`",
            )

    def tokens(self, runner: GraphRunner) -> Iterator[Token]:
        batch = self._manifest.signature.max_batch
        for first in range(0, len(self.prompts) if self._most else 0, batch):
            yield from self._batch(runner, first, self.prompts[first : first + batch])

    def _batch(self, runner: GraphRunner, first: int, prompts: list[Prompt]) -> Iterator[Token]:
        adapters, memory = self._adapters[first : first + len(prompts)], None
        unread: list[Any] = [prompt.ids for prompt in prompts]
        if start := self._manifest.signature.decoder_start:
            memory, unread = Memory(runner, self._manifest, unread, adapters), [start] * len(prompts)
        # The last token is never read back.
        cache = Cache(runner, self._manifest, max(map(len, unread)) + self._most - 1, adapters, memory)
        running = {row: self._sampling.generator(first + row) for row in range(len(prompts))}
        for made in range(1, self._most + 1):
            draws = [
                self._sampling.draw(running[row]) if row in running else Draw() for row in range(len(prompts))
            ]
            chosen = cache.choose(unread, draws)
            for row in list(running):
                token = self._token(first + row, chosen[row], is_last=made == self._most)
                unread[row] = [] if token.end else [token.id]
                if token.end:
                    del running[row]
                    cache.clear(row)
                yield token
            if not running:
                return

    def _token(self, row: int, chosen: int, is_last: bool) -> Token:
        stops, prompt, text = chosen in self._stop_ids, self.prompts[row], None
        if prompt.speller:
            spelt = prompt.speller.add([] if stops else [chosen], stops or is_last)
            stops, text = stops or prompt.speller.has_stopped, spelt if prompt.is_text else None
        return Token(row, chosen, text, "stop" if stops else "length" if is_last else None)

    def _prompt(self, name: str, prompt: Any) -> Prompt:
        if isinstance(prompt, Mapping):
            raise InputError(f"`{name}` is one message", "a conversation is a list of them: [[{...}, {...}]]")
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)
        is_text = is_chat or isinstance(prompt, str)
        if is_text:
            tokenizer = require_tokenizer(self._tokenizer)
            prompt = tokenizer.chat_ids(name, prompt) if is_chat else tokenizer.ids(name, prompt)
        signature, start = self._manifest.signature, self._manifest.signature.decoder_start
        ids = source_ids(name, prompt, signature) if start else token_ids(name, prompt, self._vocab)
        if not len(ids):
            raise InputError(f"`{name}` is empty", "give at least one token to continue from")
        held, limit = len(start or ids), signature.max_sequence
        if held + max(self._most - 1, 0) > limit:
            room = f"lower `max_new_tokens` to {limit + 1 - held}" if held <= limit else "shorten it"
            raise InputError(
                f"the cache would be full: {'the decoder' if start else f'`{name}`'} has {held} tokens, "
                f"{self._most} more are asked for, and this model holds {limit}",
                f"{room}, or compile with a higher `limits.sequence`",
            )
        if not (is_text or self._stop_strings):
            return Prompt(ids, is_text, None)
        context = [] if is_chat or start else ids.tolist()
        return Prompt(ids, is_text, Speller(require_tokenizer(self._tokenizer), context, self._stop_strings))

    def _stops(self, stop: object) -> tuple[list[int], list[str]]:
        ids, strings = [], []
        for item in each("stop", stop, '[2] or ["\\n"]'):
            if not isinstance(item, str):
                ids.append(item)
            elif not item:
                raise InputError("a stop string is empty", "remove it")
            elif (special := require_tokenizer(self._tokenizer).special_id(item)) is not None:
                ids.append(special)
            else:
                strings.append(item)
        return token_ids("stop", ids, self._vocab).tolist(), strings
