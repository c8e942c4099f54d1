"""OpenAI's routes for generation, whole or as server-sent events."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from blockc.runtime import Token
from blockc.runtime.generation import Continuation, Front, Generation
from blockc.runtime.sampling import Sampling
from blockc.serving.failures import error_body, explain
from blockc.serving.service import LONGEST_TEXT, Body, Call, Refusal, json_response, parsed, require_at_most
from blockc.serving.texts import TextRequest, texts_or_ids

_MAX_CHOICES = 128
_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(max_length=256)]
# Clients send these whether or not they are used. Any other value would change the answer.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "parallel_tool_calls": (False, True),
}


class _StreamOptions(Body):
    include_usage: bool = False


class _Request(TextRequest, extra="allow"):
    max_tokens: _Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: _Count | None = None
    seed: int | None = None
    n: _Count | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16, fail_fast=True)] | None = None
    ignore_eos: bool = False
    metadata: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class _Completion(_Request):
    prompt: Any


class _Part(Body):
    type: Literal["text"]
    text: str


class _Message(Body, extra="allow"):
    role: str
    content: str | Annotated[list[_Part], Field(fail_fast=True)]
    name: str | None = None

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": self.role, "content": text} | ({"name": self.name} if self.name else {})


class _Chat(_Request):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=2048, fail_fast=True)]
    max_completion_tokens: _Count | None = None


async def completions(call: Call) -> Response:
    def read() -> tuple[_Request, list[Continuation]]:
        request = parsed(_Completion, call.body)
        return request, _rows(call, request, texts_or_ids("prompt", request.prompt), request.max_tokens or 16)

    return await _answer(call, *await call.aside(read))


async def chat_completions(call: Call) -> Response:
    def read() -> tuple[_Request, list[Continuation]]:
        request = parsed(_Chat, call.body)
        for at, message in enumerate(request.messages):
            if used := [name for name, value in (message.model_extra or {}).items() if value]:
                raise Refusal(400, f"`messages.{at}.{used[0]}`: this server does not support it")
        messages = [message.plain() for message in request.messages]
        require_at_most(
            sum(len(each["content"]) for each in messages), LONGEST_TEXT, "characters in `messages`"
        )
        return request, _rows(call, request, [messages], request.max_completion_tokens or request.max_tokens)

    # A chat template may take seconds, however short the body.
    return await _answer(call, *await call.aside(read, LONGEST_TEXT))


def _rows(call: Call, request: _Request, prompts: Sequence[Any], most: int | None) -> list[Continuation]:
    engine, copies = call.service.engine, request.n or 1
    if not engine.bundle.manifest.decoding:
        raise Refusal(400, f"`{call.service.name}` does not generate; that takes `head.kind: language_model`")
    for name, value in (request.model_extra or {}).items():
        if value is not None and value not in _NEUTRAL.get(name, ()):
            raise Refusal(400, f"`{name}`: this server does not support it")
    if (
        request.model_extra and type(request.model_extra.get("logprobs")) is int
    ):  # 0 equals False, and asks for some
        raise Refusal(400, "`logprobs`: this server does not support it")
    require_at_most(len(prompts) * copies, _MAX_CHOICES, "choices")
    require_at_most(len(call.body) * copies, 4 * LONGEST_TEXT, "bytes of prompts in all choices")
    temperature = 1.0 if request.temperature is None else request.temperature
    filters = (request.top_k, request.top_p) if temperature else (None, None)

    def name_of(row: int) -> str:
        return "messages" if isinstance(request, _Chat) else f"prompt[{row // copies}]"

    return Generation(
        engine.bundle.manifest,
        engine.tokenizer,
        [prompt for prompt in prompts for _ in range(copies)],
        most,
        Sampling(temperature, *filters, None if request.seed is None else request.seed % 2**64),
        [request.stop] if isinstance(request.stop, str) else request.stop or [],
        request.ignore_eos,
        call.service.adapter_for(request.model),
        Front(
            name_of, "max_tokens", as_text=engine.tokenizer is not None, truncate=request.may_truncate(call)
        ),
    ).rows


class _Reply:
    """The shapes that an answer and its chunks take."""

    def __init__(self, call: Call, request: _Request, rows: list[Continuation]) -> None:
        self._rows, self._copies, self.is_chat = rows, request.n or 1, isinstance(request, _Chat)
        self._streams = bool(request.stream)
        kind = "chat.completion" + ".chunk" * self._streams if self.is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model or call.service.name,
        }

    def choice(self, tokens: list[Token], is_first: bool) -> dict[str, Any]:
        text, last = "".join(token.text or "" for token in tokens), tokens[-1]
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        content: dict[str, Any] = (
            {"delta" if self._streams else "message": message} if self.is_chat else {"text": text}
        )
        ids = {"token_ids": [token.id for token in tokens]} if last.text is None else {}
        return {"index": last.row, **content, **ids, "logprobs": None, "finish_reason": last.end}

    def of(self, choices: list[dict[str, Any]], with_usage: bool) -> dict[str, Any]:
        read, made = (
            sum(len(row.prompt) for row in self._rows[:: self._copies]),
            sum(row.made for row in self._rows),
        )
        usage = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        return self._head | {"choices": choices} | ({"usage": usage} if with_usage else {})


async def _answer(call: Call, request: _Request, rows: list[Continuation]) -> Response:
    reply, tokens = (
        _Reply(call, request, rows),
        call.cleanup.enter_context(call.service.decoder.generating(rows)),
    )
    if request.stream:
        with_usage = bool(request.stream_options and request.stream_options.include_usage)
        events = _events(reply, tokens, with_usage)
        return StreamingResponse(
            events, media_type="text/event-stream", headers={"cache-control": "no-cache"}
        )
    by_row: list[list[Token]] = [[] for _ in rows]
    async for token in tokens:
        by_row[token.row].append(token)
    return json_response(reply.of([reply.choice(own, is_first=True) for own in by_row], with_usage=True))


def _event(content: object) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def error_event(error: Exception) -> bytes:
    """Once the status has been sent, a client can learn of an error only in this way."""
    return _event(error_body("/v1", *explain(error)))


async def _events(reply: _Reply, tokens: AsyncIterator[Token], with_usage: bool) -> AsyncIterator[bytes]:
    begun: set[int] = set()
    try:
        async for token in tokens:
            if token.text != "" or token.end:
                yield _event(reply.of([reply.choice([token], token.row not in begun)], with_usage=False))
                begun.add(token.row)
    except Exception as error:
        yield error_event(error)
        return
    if with_usage:
        yield _event(reply.of([], with_usage=True))
    yield b"data: [DONE]\n\n"
