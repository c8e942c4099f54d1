"""The bundle's tokenizer: text to ids, and ids back to text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from blockc.bundle.folder import CHAT_TEMPLATE, TOKENIZER
from blockc.bundle.manifest import Text
from blockc.bundle.signature import MASK, Signature
from blockc.errors import InputError, suggest
from blockc.runtime.arguments import each, encodable
from blockc.runtime.chat import ChatTemplate
from blockc.runtime.conversations import ConversationEncoder
from blockc.runtime.shortening import Shortener

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Encoded:
    """A `tokenizers.Encoding` without its record of the overflowing tokens."""

    ids: list[int]
    type_ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)


class Tokenizer:
    """Immutable, so threads can share it."""

    def __init__(self, folder: Path, settings: Text, signature: Signature, chats: bool = False) -> None:
        self._settings = settings
        self._signature = signature
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
        self._chat = None
        if chats:
            source = (folder / CHAT_TEMPLATE).read_text(encoding="utf-8")
            self._chat = ChatTemplate(source, settings.special_tokens)

    def ids(self, name: str, text: str) -> list[int]:
        return list(self._tokenizer.encode(encodable(name, text)).ids)

    def chat_ids(self, name: str, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if self._chat is None:
            cause = f"`{name}` is a conversation, and this model has no chat template"
            raise InputError(cause, "pass a string")
        return self._conversations.ids(name, messages)

    @cached_property
    def _conversations(self) -> ConversationEncoder:
        assert self._chat
        return ConversationEncoder(self._tokenizer, self._chat)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that open every text, and those that close it."""
        encoding = self._tokenizer.encode("a")
        is_special = [*encoding.special_tokens_mask, 0]
        first = is_special.index(0)
        return encoding.ids[:first], list(compress(encoding.ids[first:], is_special[first:]))

    def special_id(self, text: str) -> int | None:
        """A special token decodes to no text, so it can be recognised only by its id."""
        added = self._tokenizer.get_added_tokens_decoder().items()
        return next((index for index, token in added if token.special and token.content == text), None)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not special))

    def encode(self, texts: object, prompt: str | None, truncate: bool, name: str = "texts") -> list[Encoded]:
        """Each item is a string or a pair. An overlong item is refused, unless `truncate` is set."""
        prefix = self._prefix(prompt)
        unchecked = each(name, texts, '["a text"]')
        items = [_item(f"{name}[{row}]", item, prefix) for row, item in enumerate(unchecked)]
        encoded: list[Encoded] = []
        for start in range(0, len(items), _BATCH_SIZE):
            given = items[start : start + _BATCH_SIZE]
            short = list(map(self._shortener.shortened, given))
            for item, encoding in zip(given, self._truncating.encode_batch_fast(short), strict=True):
                if len(encoding) > self.limit or (encoding.overflowing and not truncate):
                    which = f"`{name}[{len(encoded)}]`" + ("" if isinstance(item, str) else ", as a pair,")
                    raise InputError(
                        f"{which} is longer than the {self.longest_text} tokens that this model reads",
                        "shorten or split it, or set `truncate` to true, which cuts it",
                    )
                encoded.append(Encoded(encoding.ids, encoding.type_ids))
        return encoded

    @property
    def longest_text(self) -> int:
        """In tokens: `text.truncate`, or the engine's limit if that is lower."""
        return int(min(self.limit, (self._tokenizer.truncation or {}).get("max_length", math.inf)))

    @property
    def has_a_limit(self) -> bool:
        """Whether `text.truncate` gave the tokenizer a limit of its own."""
        return self._tokenizer.truncation is not None

    @property
    def keeps_the_end(self) -> bool:
        truncation = self._tokenizer.truncation or {}
        return bool(truncation.get("direction", self._settings.truncation_side) == "left")

    @property
    def limit(self) -> int:
        return self._signature.limit(self._signature.inputs["input_ids"].shape[1])

    @cached_property
    def _shortener(self) -> Shortener:
        return Shortener(self._truncating, self.limit)

    @cached_property
    def _truncating(self) -> tokenizers.Tokenizer:
        truncation = self._tokenizer.truncation or {}
        if truncation.get("max_length", math.inf) <= self.limit:
            return self._tokenizer
        tokenizer = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.enable_truncation(self.limit, direction="left" if self.keeps_the_end else "right")
        return tokenizer

    def padded(self, encodings: Sequence[Encoded]) -> dict[str, np.ndarray]:
        shape = len(encodings), max([1, *map(len, encodings)])
        names = [name for name in ("input_ids", MASK, "token_type_ids") if name in self._signature.inputs]
        inputs = {name: np.zeros(shape, np.int64) for name in names}
        for row, encoding in enumerate(encodings):
            inputs["input_ids"][row, : len(encoding)] = encoding.ids
            inputs[MASK][row, : len(encoding)] = 1
            if self._settings.token_types:
                inputs["token_type_ids"][row, : len(encoding)] = encoding.type_ids
        return inputs

    def _prefix(self, prompt: str | None) -> str:
        prompts = self._settings.prompts
        name = self._settings.default_prompt if prompt is None else prompt
        if name and not (isinstance(name, str) and name in prompts):
            remedy = suggest(str(name), prompts) if prompts else "it has none; put the prefix in each text"
            raise InputError(f"this model has no prompt named `{name}`", remedy)
        return prompts[name] if name else ""


def require_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        remedy = "pass token ids, or compile with `text: true` in the spec"
        raise InputError("this bundle has no tokenizer", remedy)
    return tokenizer


def _item(name: str, item: object, prefix: str) -> str | tuple[str, str]:
    if isinstance(item, list | tuple | np.ndarray) and len(item) == 2:
        return prefix + encodable(name, item[0]), encodable(name, item[1])
    return prefix + encodable(name, item)
