"""OpenAI's routes for generation, whole or as server-sent events."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from blockc.runtime import Token
from blockc.runtime.generation import Continuation, Generation, Interface
from blockc.runtime.sampling import Sampling
from blockc.serving.failures import error_body, explain
from blockc.serving.service import Body, Call, Refusal, json_response, parsed, require_at_most
from blockc.serving.texts import MAX_TEXT, TextRequest, texts_or_ids

_MAX_CHOICES = 128
_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(max_length=256)]
# Unsupported fields that clients send anyway, with the values that leave the answer unchanged.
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

    def as_dict(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": self.role, "content": text} | ({"name": self.name} if self.name else {})


class _Chat(_Request):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=2048, fail_fast=True)]
    max_completion_tokens: _Count | None = None


async def completions(call: Call) -> Response:
    def read() -> tuple[_Request, list[Continuation]]:
        request = parsed(_Completion, call.body)
        return request, _rows(call, request, texts_or_ids("prompt", request.prompt), request.max_tokens or 16)

    return await _respond(call, *await call.offload(read))


async def chat_completions(call: Call) -> Response:
    def read() -> tuple[_Request, list[Continuation]]:
        request = parsed(_Chat, call.body)
        for at, message in enumerate(request.messages):
            if used := [name for name, value in (message.model_extra or {}).items() if value]:
                raise Refusal(400, f"`messages.{at}.{used[0]}`: this server does not support it")
        messages = [message.as_dict() for message in request.messages]
        characters = sum(len(message["content"]) for message in messages)
        require_at_most(characters, MAX_TEXT, "characters in `messages`")
        return request, _rows(call, request, [messages], request.max_completion_tokens or request.max_tokens)

    # A chat template may take seconds, however short the body.
    return await _respond(call, *await call.offload(read, MAX_TEXT))


def _rows(call: Call, request: _Request, prompts: Sequence[Any], limit: int | None) -> list[Continuation]:
    engine = call.service.engine
    if not engine.bundle.manifest.decoding:
        raise Refusal(400, f"`{call.service.name}` does not generate; that takes `head.kind: language_model`")
    extras = request.model_extra or {}
    for name, value in extras.items():
        if value is not None and value not in _NEUTRAL.get(name, ()):
            raise Refusal(400, f"`{name}`: this server does not support it")
    if type(extras.get("logprobs")) is int:  # 0 equals False, yet asks for log probabilities
        raise Refusal(400, "`logprobs`: this server does not support it")
    copies = request.n or 1
    require_at_most(len(prompts) * copies, _MAX_CHOICES, "choices")
    require_at_most(len(call.body) * copies, 4 * MAX_TEXT, "bytes of prompts in all choices")
    temperature = 1.0 if request.temperature is None else request.temperature
    filters = (request.top_k, request.top_p) if temperature else (None, None)

    def name_of(row: int) -> str:
        return "messages" if isinstance(request, _Chat) else f"prompt[{row // copies}]"

    return Generation(
        engine.bundle.manifest,
        engine.tokenizer,
        [prompt for prompt in prompts for _ in range(copies)],
        limit,
        Sampling(temperature, *filters, None if request.seed is None else request.seed % 2**64),
        [request.stop] if isinstance(request.stop, str) else request.stop or [],
        request.ignore_eos,
        call.service.adapter_for(request.model),
        Interface(name_of, "max_tokens", as_text=bool(engine.tokenizer), truncate=request.may_truncate(call)),
    ).rows


class _Reply:
    """Builds the JSON of a response, or of the chunks of a streamed response."""

    def __init__(self, call: Call, request: _Request, rows: list[Continuation]) -> None:
        self._rows = rows
        self._copies = request.n or 1
        self._is_chat = isinstance(request, _Chat)
        self._streams = bool(request.stream)
        chat_kind = "chat.completion.chunk" if self._streams else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model or call.service.name,
        }

    def choice(self, tokens: list[Token], is_first: bool) -> dict[str, Any]:
        text = "".join(token.text or "" for token in tokens)
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        content = {"delta" if self._streams else "message": message} if self._is_chat else {"text": text}
        last = tokens[-1]
        ids = {"token_ids": [token.id for token in tokens]} if last.text is None else {}
        return {"index": last.row, **content, **ids, "logprobs": None, "finish_reason": last.end}

    def body(self, choices: list[dict[str, Any]], with_usage: bool) -> dict[str, Any]:
        prompt = sum(len(row.prompt) for row in self._rows[:: self._copies])
        generated = sum(row.generated for row in self._rows)
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return self._head | {"choices": choices} | ({"usage": usage} if with_usage else {})


async def _respond(call: Call, request: _Request, rows: list[Continuation]) -> Response:
    reply = _Reply(call, request, rows)
    tokens = call.cleanup.enter_context(call.service.decoder.generating(rows))
    if request.stream:
        with_usage = bool(request.stream_options and request.stream_options.include_usage)
        events = _events(reply, tokens, with_usage)
        return StreamingResponse(events, 200, {"cache-control": "no-cache"}, "text/event-stream")
    by_row: list[list[Token]] = [[] for _ in rows]
    async for token in tokens:
        by_row[token.row].append(token)
    return json_response(reply.body([reply.choice(own, is_first=True) for own in by_row], with_usage=True))


def _event(content: object) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def error_event(error: Exception) -> bytes:
    """Once the status has been sent, only an event can tell the client of an error."""
    return _event(error_body("/v1", *explain(error)))


async def _events(reply: _Reply, tokens: AsyncIterator[Token], with_usage: bool) -> AsyncIterator[bytes]:
    begun: set[int] = set()
    try:
        async for token in tokens:
            if token.text != "" or token.end:
                yield _event(reply.body([reply.choice([token], token.row not in begun)], with_usage=False))
                begun.add(token.row)
    except Exception as error:
        yield error_event(error)
        return
    if with_usage:
        yield _event(reply.body([], with_usage=True))
    yield b"data: [DONE]\n\n"
