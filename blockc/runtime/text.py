"""The bundle's tokenizer: text to ids, and ids back to text."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import tokenizers

from blockc.bundle.folder import CHAT_TEMPLATE, TOKENIZER
from blockc.bundle.manifest import Text
from blockc.bundle.signature import MASK, PROMPT_LENGTHS, Signature
from blockc.errors import InputError, suggest
from blockc.runtime.arguments import each, encodable
from blockc.runtime.chat import ChatTemplate, Variables
from blockc.runtime.conversations import ConversationEncoder
from blockc.runtime.json_guide import JsonVocabulary
from blockc.runtime.shortening import Shortener
from blockc.runtime.templated import Item, as_messages, closing_ids
from blockc.runtime.word_cache import WordCache, splits_at_spaces

_BATCH_SIZE = 64
# A byte-level vocabulary writes the bytes that do not print as the characters from 256 on.
_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], start=256))
OFFSETS, SEQUENCE_IDS = "offset_mapping", "sequence_ids"


@dataclass(slots=True)
class Encoded:
    """A `tokenizers.Encoding` without its record of the overflowing tokens."""

    ids: list[int]
    type_ids: Sequence[int] = ()
    """Empty if all are 0."""
    prompt_length: int = 0
    offsets: Sequence[tuple[int, int]] = ()
    """If they were asked for: where each token is in its text, and (0, 0) for one that is in neither."""
    sequence_ids: Sequence[int] = ()
    """With `offsets`: 0 for a token of the first text, 1 for one of the second, and otherwise -1."""
    word_ids: Sequence[int | None] = ()
    """With `offsets`: the number of each token's word, within its text."""

    def __len__(self) -> int:
        return len(self.ids)


class Tokenizer:
    """Immutable, so threads can share it."""

    def __init__(self, folder: Path, settings: Text, signature: Signature, chats: bool = False) -> None:
        self._folder = folder
        self._settings = settings
        self.signature = signature
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
        self._building = threading.Lock()
        self._json_vocabulary: JsonVocabulary | None = None
        self._chat = None
        if chats:
            source = (folder / CHAT_TEMPLATE).read_text(encoding="utf-8")
            self._chat = ChatTemplate(source, settings.special_tokens, settings.generation_prompt)

    def ids(self, name: str, text: str) -> list[int]:
        return list(self._tokenizer.encode(encodable(name, text)).ids)

    def chat_ids(
        self, name: str, messages: Sequence[Mapping[str, Any]], variables: Variables = None
    ) -> list[int]:
        if self._chat is None:
            cause = f"`{name}` is a conversation, and this model has no chat template"
            raise InputError(cause, "pass a string")
        return self._conversations.ids(name, messages, variables)

    def chat_closing(self, variables: Variables) -> list[int]:
        """What the chat template writes after a user's last message."""
        return closing_ids(self._conversations, "messages", "", "", variables)

    @cached_property
    def _conversations(self) -> ConversationEncoder:
        assert self._chat
        return ConversationEncoder(self._tokenizer, self._chat)

    def json_vocabulary(self, vocab: int) -> JsonVocabulary:
        """It is built on first use, which takes up to a second. `vocab` is the width of the logits."""
        with self._building:
            if self._json_vocabulary is None:
                self._json_vocabulary = JsonVocabulary(self._tokenizer, vocab)
            return self._json_vocabulary

    @cached_property
    def untruncated(self) -> tokenizers.Tokenizer:
        return self._shortener.untruncated

    def first_tokens(self, text: str, count: int) -> str:
        return text if len(text.encode()) < count else self._shortener.cut(text, count, keeps_the_end=False)

    def cutting_on(self, side: Literal["left", "right"]) -> "Tokenizer":
        """A tokenizer like this one that drops that side of a long text."""
        return self if self.keeps_the_end == (side == "left") else self._mirrored

    @cached_property
    def _mirrored(self) -> "Tokenizer":
        other = Tokenizer(self._folder, self._settings, self.signature, self._chat is not None)
        other._tokenizer.enable_truncation(
            self.longest_text, direction="right" if self.keeps_the_end else "left"
        )
        return other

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

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. That may be part of a character."""
        before = self._tokenizer.encode("a", add_special_tokens=False).ids
        text = self.decode([*before, token], special=True).removeprefix(self.decode(before, special=True))
        piece = self._tokenizer.id_to_token(token) or ""
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        return (
            bytes.fromhex(piece[3:5])
            if piece.startswith("<0x")
            else piece.translate(_BYTES).encode("latin-1")
        )

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not special))

    def encode(
        self, texts: object, prompt: str | None, truncate: bool, name: str = "texts", offsets: bool = False
    ) -> list[Encoded]:
        """Each item is a string or a pair. An overlong item is refused, unless `truncate` is set."""
        prefix = self.prefix(prompt)
        unchecked = enumerate(each(name, texts, '["a text"]'))
        if self._settings.templated:
            if offsets:
                raise InputError(
                    "this model's texts go through a template, so they have no offsets", "omit them"
                )
            return [self._templated(f"{name}[{row}]", item, prefix, truncate) for row, item in unchecked]
        items = [_item(f"{name}[{row}]", item, prefix) for row, item in unchecked]
        encode = self._truncating.encode_batch if offsets else self._truncating.encode_batch_fast
        prompt_length = self._prompt_length(prefix)
        encoded: list[Encoded] = []
        for start in range(0, len(items), _BATCH_SIZE):
            given = items[start : start + _BATCH_SIZE]
            short = list(map(self._shortener.shortened, given))
            if self._words and not offsets and tuple not in map(type, short):
                for item, ids in zip(given, self._words.ids(cast(list[str], short)), strict=True):
                    framed = self._framed(ids, truncate)
                    if framed is None:
                        raise self._too_long(f"{name}[{len(encoded)}]", item)
                    encoded.append(Encoded(framed, (), prompt_length))
                continue
            for item, kept, encoding in zip(given, short, encode(short), strict=True):
                if len(encoding) > self.limit or (encoding.overflowing and not truncate):
                    raise self._too_long(f"{name}[{len(encoded)}]", item)
                places = self._places(encoding, item, kept, prefix) if offsets else ()
                types = encoding.type_ids if self._settings.token_types else []
                encoded.append(Encoded(encoding.ids, types if any(types) else (), prompt_length, *places))
        return encoded

    @cached_property
    def _words(self) -> WordCache | None:
        plain = self._truncating.encode("a")
        is_framed_once = len(plain) == 1 + sum(map(len, self.frame)) and not any(plain.type_ids)
        return WordCache(self.untruncated) if splits_at_spaces(self._tokenizer) and is_framed_once else None

    def _framed(self, ids: list[int], truncate: bool) -> list[int] | None:
        """With the opening and closing tokens, or None if that is too long."""
        opening, closing = self.frame
        if (excess := len(opening) + len(ids) + len(closing) - self.longest_text) > 0:
            if not truncate or excess > len(ids):
                return None
            ids = ids[excess:] if self.keeps_the_end else ids[:-excess]
        return opening + ids + closing

    def _templated(self, name: str, unchecked: object, prompt: str, truncate: bool) -> Encoded:
        item, limit = _item(name, unchecked, ""), self.longest_text
        ids = self._conversations.ids(name, as_messages(self._shortener.shortened(item), prompt))
        if len(ids) > limit:
            if not truncate:
                raise self._too_long(name, item)
            closing = closing_ids(self._conversations, name, item, prompt)[-limit:]
            ids = ids[-limit:] if self.keeps_the_end else ids[: limit - len(closing)] + closing
        return Encoded(ids)

    def _too_long(self, name: str, item: Item) -> InputError:
        which = f"`{name}`" + ("" if isinstance(item, str) else ", as a pair,")
        return InputError(
            f"{which} is longer than the {self.longest_text} tokens that this model reads",
            "shorten or split it, or set `truncate` to true, which cuts it",
        )

    def _places(
        self, encoding: tokenizers.Encoding, item: Item, kept: Item, prefix: str
    ) -> tuple[list[tuple[int, int]], list[int], list[int | None]]:
        """The offsets and sequence ids in the caller's own texts, of which the tokenizer saw only `kept`."""
        texts, seen = ([each] if isinstance(each, str) else each for each in (item, kept))
        shifts = [len(a) - len(b) if self.keeps_the_end else 0 for a, b in zip(texts, seen, strict=True)]
        shifts[0] -= len(prefix)
        offsets, sequence_ids = [(0, 0)] * len(encoding), [-1] * len(encoding)
        for at, ((start, end), sequence) in enumerate(
            zip(encoding.offsets, encoding.sequence_ids, strict=True)
        ):
            is_prompt = prefix and sequence == 0 and end + shifts[0] <= 0
            if sequence is not None and not is_prompt:
                offsets[at] = max(0, start + shifts[sequence]), end + shifts[sequence]
                sequence_ids[at] = sequence
        return offsets, sequence_ids, encoding.word_ids

    def continues_a_word(self, text: str, token: int, start: int, end: int) -> bool:
        """transformers' rule: a word piece is longer than its text. Without them, a space starts a word."""
        model = self._tokenizer.model
        piece = self._tokenizer.id_to_token(token) or ""
        if piece == self._settings.special_tokens.get("unk_token"):
            return False
        if getattr(model, "continuing_subword_prefix", None):
            return len(piece) != end - start
        return start > 0 and " " not in text[start - 1 : start + 1]

    @cached_property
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

    @cached_property
    def limit(self) -> int:
        return self.signature.limit(self.signature.inputs["input_ids"].shape[1])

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

    def _prompt_length(self, prefix: str) -> int:
        """As sentence-transformers counts it: the prompt as a text of its own, less any closing token."""
        if not prefix or PROMPT_LENGTHS not in self.signature.inputs:
            return 0
        encoding = self._truncating.encode(prefix)
        return len(encoding) - sum(encoding.special_tokens_mask[-1:])

    def prefix(self, prompt: str | None) -> str:
        prompts = self._settings.prompts
        name = self._settings.default_prompt if prompt is None else prompt
        if name and not (isinstance(name, str) and name in prompts):
            remedy = suggest(str(name), prompts) if prompts else "it has none; put the prefix in each text"
            raise InputError(f"this model has no prompt named `{name}`", remedy)
        return prompts[name] if name else ""


def padded(signature: Signature, encodings: Sequence[Encoded]) -> dict[str, np.ndarray]:
    """An engine's inputs, padded on the right."""
    lengths = np.array([len(each.ids) for each in encodings], np.int64)
    is_real = np.arange(lengths.max(initial=1)) < lengths[:, None]
    inputs = {"input_ids": np.zeros(is_real.shape, np.int64), MASK: is_real.astype(np.int64)}
    inputs["input_ids"][is_real] = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int64)
    if "token_type_ids" in signature.inputs:
        inputs["token_type_ids"] = types = np.zeros(is_real.shape, np.int64)
        for row, encoding in enumerate(encodings):
            if encoding.type_ids:
                types[row, : len(encoding)] = encoding.type_ids
    if PROMPT_LENGTHS in signature.inputs:
        inputs[PROMPT_LENGTHS] = np.array([each.prompt_length for each in encodings], np.int64)
    return inputs


def padded_offsets(encodings: Sequence[Encoded], length: int) -> dict[str, np.ndarray]:
    offsets = np.zeros((len(encodings), length, 2), np.int64)
    sequence_ids = np.full((len(encodings), length), -1, np.int64)
    for row, encoding in enumerate(encodings):
        offsets[row, : len(encoding)] = np.reshape(encoding.offsets, (-1, 2))
        sequence_ids[row, : len(encoding)] = encoding.sequence_ids
    return {OFFSETS: offsets, SEQUENCE_IDS: sequence_ids}


def require_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        remedy = "pass token ids, or compile with `text: true` in the spec"
        raise InputError("this bundle has no tokenizer", remedy)
    return tokenizer


def _item(name: str, item: object, prefix: str) -> str | tuple[str, str]:
    if isinstance(item, list | tuple | np.ndarray) and len(item) != 2:
        raise InputError(f"`{name}` has {len(item)} items", "give a string, or a pair of strings")
    if isinstance(item, list | tuple | np.ndarray):
        return prefix + encodable(name, item[0]), encodable(name, item[1])
    return prefix + encodable(name, item)
