"""Tokenizes a conversation so that only the chat template, never a message, can write a control token."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import tokenizers

from blockc.errors import InputError
from blockc.runtime.arguments import encodable
from blockc.runtime.chat import ChatTemplate, Variables

_SAMPLE_ROLES = (("user", "assistant", "user"), ("system", "user"), ("query", "document"))


class ConversationEncoder:
    """A control token's text in a message, such as `<|im_start|>`, is tokenized as ordinary characters.

    The template is rendered on the unchanged messages, since it may search them for such text. A second
    rendering, with secret marks around each control token in the messages, shows which ones the template
    wrote. Those are replaced by secret aliases, for a tokenizer that knows control tokens only by alias.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, template: ChatTemplate) -> None:
        self._template = template
        # The marks are digits, which survive a template that changes the case.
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
        longest_first = sorted(controls, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._aliases = {control: f"{secrets.token_hex(12)}z" for control in controls}
        self._prefixes = tuple({control[:end] for control in controls for end in range(1, len(control))})

        content = json.loads(tokenizer.to_str())
        for token in content["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content | {"truncation": None}))
        model = content["model"]
        self._unknown = model.get("unk_id", tokenizer.token_to_id(model.get("unk_token") or ""))
        # The library numbers the added tokens anew.
        self._original_ids = {
            self._tokenizer.token_to_id(self._aliases.get(token.content, token.content)): index
            for index, token in added.items()
        }

    def ids(self, name: str, messages: Sequence[Mapping[str, Any]], variables: Variables = None) -> list[int]:
        given: list[Any] = [list(map(self._normalized, messages)), variables]
        text = self._template.render(name, *given)
        with_marks = self._marked(given)
        marked = text if with_marks == given else self._template.render(name, *with_marks)
        refusal = InputError(f"a message of `{name}` spells one of the model's control tokens", "remove it")
        matches = list(self._pattern.finditer(marked))
        if [each[0] for each in matches] != self._pattern.findall(text):
            raise refusal
        replacements = map(self._alias_unless_marked, matches)
        text = self._pattern.sub(lambda _: next(replacements), text)
        ids = self._tokenizer.encode(encodable(name, text), add_special_tokens=False).ids
        # A vocabulary of whole words may hold the control token itself, and cannot write it as text.
        if any(x in self._control_ids and x not in self._original_ids and x != self._unknown for x in ids):
            raise refusal
        return [self._original_ids.get(each, each) for each in ids]

    def _normalized(self, message: Any) -> Any:
        """OpenAI's clients write null for an empty answer, and `developer` for the role `system`."""
        role = message.get("role") if isinstance(message, Mapping) else None
        if role == "assistant" and message.get("content") is None:
            return {**message, "content": ""}
        if role == "developer" and not self._template.knows_developers:
            return {**message, "role": "system"}
        return message

    def _alias_unless_marked(self, match: re.Match[str]) -> str:
        text = match.string
        start, end = match.span()
        is_marked = text.endswith(self._opening, 0, start) and text.startswith(self._closing, end)
        return match[0] if is_marked else self._aliases[match[0]]

    def _marked(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(item) for item in value]
        if not isinstance(value, str):
            return value
        value = self._pattern.sub(lambda match: self._opening + match[0] + self._closing, value)
        # If a template joins two messages, the second could complete a control token that the first begins.
        # A mark between them makes the two renderings differ, so the conversation is refused.
        kept = value.rstrip()
        return kept + self._opening + value[len(kept) :] if kept.endswith(self._prefixes) else value


def _written_by(template: ChatTemplate) -> str:
    text = ""
    for roles in _SAMPLE_ROLES:
        with suppress(InputError):  # not every template takes a system message
            text += template.render("", [{"role": role, "content": ""} for role in roles])
    return text
