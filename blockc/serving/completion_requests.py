"""Reads a request to one of OpenAI's routes for generation."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from blockc.errors import InputError
from blockc.runtime.generation import Continuation, Generation, Interface
from blockc.runtime.sampling import Sampling
from blockc.runtime.text import require_tokenizer
from blockc.serving.prefix_cache import Sharing
from blockc.serving.service import Body, Call, Refusal, parsed, require_at_most
from blockc.serving.texts import MAX_TEXT, TextRequest, texts_or_ids

_MAX_CHOICES = 128
_Count = Annotated[int, Field(ge=1)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(max_length=256)]
# Unsupported fields that clients send anyway, with the values that leave the answer unchanged.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "modalities": (["text"],),
    "store": (False,),
    "top_logprobs": (0,),
    "stop_token_ids": ([],),
    "add_generation_prompt": (True,),
    "typical_p": (1,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "use_beam_search": (False,),
    "skip_special_tokens": (True,),
}


class _StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: Literal[False] | None = None
    include_obfuscation: Literal[False] | None = None


class Request(TextRequest, extra="allow"):
    max_tokens: _Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] | None = None
    response_format: dict[str, Any] | None = None
    n: _Count | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16, fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    prompt_cache_key: Annotated[str, Field(max_length=256)] | None = None
    safety_identifier: str | None = None


class _Completion(Request):
    prompt: Any
    logprobs: _Alternatives | Literal[False] | None = None


class _Part(Body):
    type: Literal["text"]
    text: str


class _Message(Body, extra="allow"):
    role: str
    content: str | Annotated[list[_Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    parsed: Any = None
    """OpenAI's client adds it to an answer. It repeats `content`."""

    def as_dict(self) -> dict[str, str | None]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {"role": self.role, "content": text} | ({"name": self.name} if self.name else {})


class Chat(Request):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=2048, fail_fast=True)]
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Order(NamedTuple):
    """A request that has passed all checks."""

    request: Request
    rows: list[Continuation]
    sharing: Sharing


def read_completion(call: Call) -> Order:
    request = parsed(_Completion, call.body)
    prompts = texts_or_ids("prompt", request.prompt)
    logprobs = None if request.logprobs is False else request.logprobs
    rows = _rows(call, request, prompts, request.max_tokens or 16, logprobs)
    return Order(request, rows, Sharing(request.prompt_cache_key))


def read_chat(call: Call) -> Order:
    request = parsed(Chat, call.body)
    for at, message in enumerate(request.messages):
        if used := [name for name, value in (message.model_extra or {}).items() if value]:
            raise Refusal(400, f"`messages.{at}.{used[0]}`: this server does not support it")
    if request.top_logprobs and not request.logprobs:
        raise Refusal(400, "`top_logprobs` needs `logprobs` to be true")
    messages = [message.as_dict() for message in request.messages]
    characters = sum(len(message["content"] or "") for message in messages)
    require_at_most(characters, MAX_TEXT, "characters in `messages`")
    logprobs = (request.top_logprobs or 0) if request.logprobs else None
    rows = _rows(call, request, [messages], request.max_completion_tokens or request.max_tokens, logprobs)
    closing = []
    with suppress(InputError):  # a template may refuse a user's message by itself
        closing = require_tokenizer(call.service.engine.tokenizer).chat_closing(request.chat_template_kwargs)
    return Order(request, rows, Sharing(request.prompt_cache_key, len(closing)))


def _rows(
    call: Call, request: Request, prompts: Sequence[Any], limit: int | None, logprobs: int | None
) -> list[Continuation]:
    engine = call.service.engine
    if not engine.bundle.manifest.decoding:
        raise Refusal(400, f"`{call.service.name}` does not generate; that takes `head.kind: language_model`")
    for name, value in (request.model_extra or {}).items():
        if value is not None and value not in _NEUTRAL.get(name, ()):
            raise Refusal(400, f"`{name}`: this server does not support it")
    copies = request.n or 1
    require_at_most(len(prompts) * copies, _MAX_CHOICES, "choices")
    require_at_most(len(call.body) * copies, 4 * MAX_TEXT, "bytes of prompts in all choices")

    def name_of(row: int) -> str:
        return "messages" if isinstance(request, Chat) else f"prompt[{row // copies}]"

    return Generation(
        engine.bundle.manifest,
        engine.tokenizer,
        [prompt for prompt in prompts for _ in range(copies)],
        limit,
        _sampling(request, logprobs),
        [request.stop] if isinstance(request.stop, str) else request.stop or [],
        bool(request.ignore_eos),
        call.service.adapter_for(request.model),
        request.chat_template_kwargs if isinstance(request, Chat) else None,
        Interface(name_of, "max_tokens", as_text=bool(engine.tokenizer), truncate=request.may_truncate(call)),
    ).rows


def _sampling(request: Request, logprobs: int | None) -> Sampling:
    names = {"temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"}
    if request.temperature != 0:  # OpenAI's clients send filters with greedy decoding too
        names |= {"top_k", "top_p", "min_p"}
    given: dict[str, Any] = {"temperature": 1.0} | request.model_dump(include=names, exclude_none=True)
    return Sampling(
        **given,
        seed=None if request.seed is None else request.seed % 2**64,
        logit_bias={int(token): bias for token, bias in (request.logit_bias or {}).items()},
        response_format=request.response_format,
        logprobs=logprobs,
    )
