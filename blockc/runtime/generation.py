"""From prompts to new tokens."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import MEMORY, SEQUENCE, Signature
from blockc.errors import InputError
from blockc.runtime.arguments import adapter_ids, each, overflow, token_ids
from blockc.runtime.cache import Cache
from blockc.runtime.chat import Variables
from blockc.runtime.decoder import Decoder
from blockc.runtime.detokenizer import Detokenizer
from blockc.runtime.json_guide import JsonGuide
from blockc.runtime.json_schema import schema_of
from blockc.runtime.logits_processor import LogitsProcessor, Logprobs, needs_logits
from blockc.runtime.sampling import Draw, Sampling
from blockc.runtime.text import Tokenizer, require_tokenizer

_LONG_TOKEN = 64  # in characters


@dataclass(frozen=True)
class Token:
    row: int
    """The index of the prompt that it continues."""
    id: int
    text: str | None
    """What it adds, if the prompt was text. Empty while a character or a stop string may be incomplete."""
    end: Literal["stop", "length"] | None
    """On a row's last token, why it is the last."""
    logprob: float | None = None
    """With `logprobs`: the model's own log-probability, before any penalty, mask or temperature."""
    top_logprobs: Logprobs = ()
    """With `logprobs`: that many of the likeliest tokens, each as its id and its log-probability."""


@dataclass
class Continuation:
    """One prompt, and how far it has come."""

    index: int
    prompt: np.ndarray
    start: tuple[int, ...]
    """What a decoder begins with, if an encoder reads the prompt."""
    max_new_tokens: int
    adapter: int
    sampling: Sampling
    stop_ids: set[int]
    is_text: bool
    detokenizer: Detokenizer | None
    processor: LogitsProcessor | None
    cached: int = 0
    """How many of the prompt's tokens an earlier request had computed."""

    def __post_init__(self) -> None:
        self.unread: list[int] = list(self.start) or self.prompt.tolist()
        """What the decoder must read next. Empty once the row has ended."""
        self.answer: list[int] = []
        self.capacity = len(self.unread) + self.max_new_tokens - 1  # the last token is never read back
        self._generator = self.sampling.generator(self.index)

    def draw(self) -> Draw:
        return self.sampling.draw(self._generator)

    def advance(self, chosen: int) -> Token:
        if chosen < 0:
            raise overflow()
        logprobs = self.processor.accept(chosen) if self.processor else (None, ())
        self.answer.append(chosen)
        is_stop_token = chosen in self.stop_ids
        guide = self.processor and self.processor.guide
        stops = is_stop_token or bool(guide and guide.is_complete)
        is_last = len(self.answer) == self.max_new_tokens
        text = None
        if self.detokenizer:
            piece = self.detokenizer.add([] if is_stop_token else [chosen], stops or is_last)
            stops = stops or self.detokenizer.has_stopped
            text = piece if self.is_text else None
        self.unread = [] if stops or is_last else [chosen]
        return Token(self.index, chosen, text, "stop" if stops else "length" if is_last else None, *logprobs)


def choose_tokens(cache: Cache, tokens: list[list[int]], rows: Mapping[int, Continuation]) -> list[int]:
    """Extend each row of the cache. Those in `rows` have then read all that they had, and get a token."""
    draws = [Draw()] * len(tokens)
    for at, row in rows.items():
        draws[at] = row.draw()
    processors = {at: row.processor.process for at, row in rows.items() if row.processor}
    return cache.choose(tokens, draws, processors)


def cache_for(decoder: Decoder, rows: Sequence[Continuation]) -> Cache:
    """A cache that is just large enough for these rows. Any encoder reads their prompts now."""
    adapters = np.array([row.adapter for row in rows], np.int64)
    return decoder.new_cache(max(row.capacity for row in rows), adapters, [row.prompt for row in rows])


def source_ids(name: str, source: object, signature: Signature) -> np.ndarray:
    """One row of ids for an encoder, checked."""
    ids = token_ids(name, source, signature.inputs["input_ids"].below or 0)
    limit = signature.limit(MEMORY)
    if len(ids) > limit:
        cause = f"`{name}` has {len(ids)} tokens, and the encoder takes {limit}"
        raise InputError(cause, "shorten it, or compile with a higher `limits.memory`")
    return ids


@dataclass(frozen=True)
class Interface:
    """What differs between `Engine.generate` and a server's request."""

    prompt_name: Callable[[int], str] = "prompts[{}]".format
    length_name: str = "max_new_tokens"
    as_text: bool = False
    """Whether the answer to a prompt of ids is detokenized too."""
    truncate: bool = False
    """Whether what does not fit is cut: the answer, and the prompt only if that is too long by itself."""


_PYTHON = Interface()


class Generation:
    """One request. Every argument is checked before any token is computed."""

    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer | None,
        prompts: object,
        max_new_tokens: int | None,
        sampling: Sampling,
        stop: Sequence[int | str],
        ignore_eos: bool,
        adapter: object,
        chat_template_kwargs: Variables = None,
        interface: Interface = _PYTHON,
    ) -> None:
        """With no `max_new_tokens`, a row may fill the model's limit."""
        assert manifest.decoding
        self._manifest = manifest
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._vocab = int(manifest.signature.outputs["logits"].shape[-1])
        self._max_new_tokens = max_new_tokens
        self._interface = interface
        self._variables = chat_template_kwargs
        stop_ids, self._stop_strings = self._stops(stop)
        self._stop_ids = {*stop_ids, *(() if ignore_eos else manifest.decoding.stop)}
        self._guide = None
        if schema := schema_of(sampling.response_format, _LONG_TOKEN * manifest.signature.max_sequence):
            if stop_ids or self._stop_strings or ignore_eos:
                cause = "with `response_format` the schema decides where the answer ends"
                raise InputError(cause, f"remove `{'ignore_eos' if ignore_eos else 'stop'}`")
            vocabulary = require_tokenizer(tokenizer).json_vocabulary(self._vocab)
            self._guide = JsonGuide(schema, vocabulary, self._stop_ids)
        given = each("prompts", prompts, '["Once upon"] or [[1, 5, 9], [7]]')
        adapters = adapter_ids(manifest.signature.adapters, adapter, len(given))
        self.rows = [self._row(index, prompt, int(adapters[index])) for index, prompt in enumerate(given)]
        if (
            getattr(prompts, "ndim", 0) == 2
            and len(given) > 1
            and not all(row.prompt[-1] for row in self.rows)
        ):
            raise InputError(
                "a row of `prompts` ends in the id 0, which looks like padding",
                "pass the texts, or a list of unpadded rows; if that id is meant, pass `prompts.tolist()`",
            )

    def tokens(self, decoder: Decoder) -> Iterator[Token]:
        batch = self._manifest.signature.max_batch
        for first in range(0, 0 if self._max_new_tokens == 0 else len(self.rows), batch):
            rows = self.rows[first : first + batch]
            cache = cache_for(decoder, rows)
            while running := {at: row for at, row in enumerate(rows) if row.unread}:
                chosen = choose_tokens(cache, [row.unread for row in rows], running)
                for at, row in running.items():
                    token = row.advance(chosen[at])
                    if token.end:
                        cache.clear(at)
                    yield token

    def answers(self, decoder: Decoder) -> list[Any]:
        """For each row its text, its ids, or with `logprobs` its tokens."""
        answers: list[list[Token]] = [[] for _ in self.rows]
        for token in self.tokens(decoder):
            answers[token.row].append(token)
        if self._sampling.logprobs is not None:
            return answers
        # Text alone would not show the caller that its JSON is cut off.
        for row, tokens in enumerate(answers):
            if self._guide and not (tokens and tokens[-1].end == "stop"):
                cause = f"the JSON for `prompts[{row}]` is not complete after {len(tokens)} tokens"
                raise InputError(cause, "raise `max_new_tokens`, or bound it with `maxLength` and `maxItems`")
        return [
            "".join(token.text or "" for token in tokens) if row.is_text else row.answer
            for row, tokens in zip(self.rows, answers, strict=True)
        ]

    def _row(self, index: int, prompt: Any, adapter: int) -> Continuation:
        name = self._interface.prompt_name(index)
        signature = self._manifest.signature
        if isinstance(prompt, Mapping):
            raise InputError(f"`{name}` is one message", "a conversation is a list of them: [[{...}, {...}]]")
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)
        is_text = is_chat or isinstance(prompt, str)
        messages = prompt if is_chat else None
        start = signature.decoder_start
        limit = signature.max_sequence
        if is_chat:
            prompt = self._chat_ids(name, prompt)
        elif self._variables:
            raise InputError(
                f"`{name}` is no conversation, so no template reads it", "remove `chat_template_kwargs`"
            )
        elif is_text:
            prompt = require_tokenizer(self._tokenizer).ids(name, prompt)
        prompt = self._cut(name, prompt, messages) if self._interface.truncate else prompt
        ids = source_ids(name, prompt, signature) if start else token_ids(name, prompt, self._vocab)
        if not len(ids):
            raise InputError(f"`{name}` is empty", "give at least one token to continue from")
        held = len(start or ids)
        room = max(1, limit + 1 - held)
        count = room if self._max_new_tokens is None else self._max_new_tokens
        count = min(count, room) if self._interface.truncate else count
        if held + max(count - 1, 0) > limit:
            fix = (
                f"lower `{self._interface.length_name}` to {limit + 1 - held}"
                if held <= limit
                else "shorten it"
            )
            raise InputError(
                f"the cache would be full: {'the decoder' if start else f'`{name}`'} has {held} tokens, "
                f"{count} more are asked for, and this model holds {limit}",
                f"{fix}, or compile with a higher `limits.sequence`",
            )
        is_text = is_text or self._interface.as_text
        detokenizer = None
        if is_text or self._stop_strings:
            context = [] if is_chat or start else ids.tolist()
            detokenizer = Detokenizer(require_tokenizer(self._tokenizer), context, self._stop_strings)
        processor = None
        if self._guide or needs_logits(self._sampling):
            guide = self._guide and self._guide.fork()
            processor = LogitsProcessor(self._sampling, start or ids.tolist(), self._vocab, guide)
        return Continuation(
            index, ids, start, count, adapter, self._sampling, self._stop_ids, is_text, detokenizer, processor
        )

    def _chat_ids(self, name: str, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return require_tokenizer(self._tokenizer).chat_ids(name, messages, self._variables)

    def _cut(self, name: str, ids: Any, messages: Sequence[Mapping[str, Any]] | None) -> Any:
        """An encoder keeps the start. A decoder keeps the end, and leaves up to half for the answer."""
        signature = self._manifest.signature
        limit = signature.limit(MEMORY if signature.decoder_start else SEQUENCE)
        if len(ids) <= limit or (signature.decoder_start and messages is None):
            return ids[:limit]
        room = (
            limit
            if signature.decoder_start
            else limit + 1 - max(1, min(self._max_new_tokens or limit, limit // 2))
        )
        if messages is None:
            return ids[-room:]
        turns = [at for at, message in enumerate(messages) if message["role"] == "user"]

        def since(turn: int) -> list[int]:
            """The ids without the turns before this one. Any system message stays."""
            return self._chat_ids(name, [*messages[: turns[0]], *messages[turn:]])

        first = bisect_left(turns, True, key=lambda turn: len(since(turn)) <= room)
        return since(turns[min(first, len(turns) - 1)]) if turns else ids

    def _stops(self, stop: object) -> tuple[list[int], list[str]]:
        ids = []
        strings = []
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
