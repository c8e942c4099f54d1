"""From a conversation to token ids, in which only the chat template writes control tokens."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import tokenizers

from blockc.errors import InputError
from blockc.runtime.arguments import encodable
from blockc.runtime.chat import ChatTemplate

_SAMPLES = (("user", "assistant", "user"), ("system", "user"))


class ConversationEncoder:
    """A message that spells a control token, such as `<|im_start|>`, gets the ids of those characters.

    The template runs on the messages as they are, since it may look for such a spelling. A second run, with
    secret marks around each spelling in the messages, shows which of those in its result are its own. They
    become secret names, and a tokenizer that knows only the names does the rest.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, template: ChatTemplate) -> None:
        self._template = template
        # Digits survive a template that changes the case.
        self._opening, self._closing = (str(secrets.randbits(96)) for _ in range(2))
        added = tokenizer.get_added_tokens_decoder()
        written = _written_by(template)
        controls = {
            token.content: index
            for index, token in added.items()
            # Some tokenizers do not call their role tokens special.
            if len(token.content.strip()) > 1 and (token.special or token.content in written)
        }
        self._control_ids = set(controls.values())
        self._spellings = re.compile(
            "|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)"
        )
        self._names = {spelling: f"{secrets.token_hex(12)}z" for spelling in controls}
        self._beginnings = tuple({spelling[:end] for spelling in controls for end in range(1, len(spelling))})

        content = json.loads(tokenizer.to_str())
        for token in content["added_tokens"]:
            token["content"] = self._names.get(token["content"], token["content"])
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content | {"truncation": None}))
        self._unknown = content["model"].get(
            "unk_id", tokenizer.token_to_id(content["model"].get("unk_token") or "")
        )
        # The library numbers the added tokens anew.
        self._original_ids = {
            self._tokenizer.token_to_id(self._names.get(token.content, token.content)): index
            for index, token in added.items()
        }

    def ids(self, name: str, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        text, marked_messages = self._template.render(name, messages), self._marked(messages)
        marked = text if marked_messages == list(messages) else self._template.render(name, marked_messages)
        refusal = InputError(f"a message of `{name}` spells one of the model's control tokens", "remove it")
        spellings = list(self._spellings.finditer(marked))
        if [each[0] for each in spellings] != self._spellings.findall(text):
            raise refusal
        replacements = map(self._name_unless_marked, spellings)
        text = self._spellings.sub(lambda _: next(replacements), text)
        found = self._tokenizer.encode(encodable(name, text), add_special_tokens=False).ids
        # A vocabulary of whole words may hold the spelling itself, and then has no way to write it as text.
        if any(x in self._control_ids and x not in self._original_ids and x != self._unknown for x in found):
            raise refusal
        return [self._original_ids.get(each, each) for each in found]

    def _name_unless_marked(self, spelling: re.Match[str]) -> str:
        text, (start, end) = spelling.string, spelling.span()
        is_marked = text.endswith(self._opening, 0, start) and text.startswith(self._closing, end)
        return spelling[0] if is_marked else self._names[spelling[0]]

    def _marked(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(item) for item in value]
        if not isinstance(value, str):
            return value
        value = self._spellings.sub(lambda found: self._opening + found[0] + self._closing, value)
        # Where a template joins two messages, the next could complete a spelling. The runs then differ.
        kept = value.rstrip()
        return kept + self._opening + value[len(kept) :] if kept.endswith(self._beginnings) else value


def _written_by(template: ChatTemplate) -> str:
    text = ""
    for roles in _SAMPLES:
        with suppress(InputError):  # not every template takes a system message
            text += template.render("", [{"role": role, "content": ""} for role in roles])
    return text
