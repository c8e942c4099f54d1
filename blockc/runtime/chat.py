"""Chat templates, in the dialect that Hugging Face models are published with."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser

from blockc.errors import InputError
from blockc.sandbox import BoundedSandbox, time_limit

Variables = Mapping[str, Any] | None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own `tojson`, which escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], generation_prompt: bool = True
    ) -> None:
        """With `generation_prompt`, a conversation ends where the assistant's answer starts."""
        self._generation_prompt = generation_prompt
        self.knows_developers = "developer" in source
        environment = BoundedSandbox(
            {"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.globals |= {
            **special_tokens,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            with time_limit():
                self._template: jinja2.Template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            cause = f"the chat template is not valid Jinja: {error}"
            raise InputError(cause, "repair or remove it") from None

    def render(self, name: str, messages: Sequence[Mapping[str, Any]], variables: Variables = None) -> str:
        """`variables` are the caller's own, such as Qwen3's `enable_thinking`."""
        remedy = 'write each message as {"role": "user", "content": "..."}'
        for at, message in enumerate(messages):
            fields = message if isinstance(message, Mapping) else {}
            if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
                raise InputError(f"`{name}[{at}]` lacks a `role` or `content` that is a string", remedy)
        own = {"messages": messages, "add_generation_prompt": self._generation_prompt}
        if not isinstance(variables, Mapping | None):
            raise InputError("`chat_template_kwargs` is no dict", 'write {"enable_thinking": False}')
        for key in variables or ():
            if key in own or key in self._template.globals:
                raise InputError(f"`chat_template_kwargs` cannot replace `{key}`", "remove it")
        try:
            with time_limit():
                return self._template.render({"tools": None, "documents": None, **(variables or {}), **own})
        except Exception as error:  # a template's expressions may raise anything
            cause = f"the chat template refuses `{name}`: {error}"
            raise InputError(cause, "check the roles and their order") from None
