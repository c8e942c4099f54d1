"""OpenAI's routes for generation, whole or as server-sent events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from functools import cache
from itertools import accumulate
from typing import Any

from starlette.responses import Response, StreamingResponse

from blockc.runtime import Token
from blockc.serving.completion_requests import Chat, Order, read_chat, read_completion
from blockc.serving.failures import error_event
from blockc.serving.service import Call, event, json_response


async def completions(call: Call) -> Response:
    return await _respond(call, await _read(call, read_completion))


async def chat_completions(call: Call) -> Response:
    return await _respond(call, await _read(call, read_chat))


async def _read(call: Call, read: Callable[[Call], Order]) -> Order:
    """Never on the event loop: a chat template or a schema may take a second, however short the body."""
    threads = call.service.schema_readers if b'"response_format"' in call.body else call.service.readers
    return await asyncio.get_running_loop().run_in_executor(threads, read, call)


class _Reply:
    """Builds the JSON of a response, or of the chunks of a streamed response."""

    def __init__(self, call: Call, order: Order) -> None:
        request = order.request
        tokenizer = call.service.engine.tokenizer
        self._bytes_of = cache(tokenizer.token_bytes) if tokenizer else b"token_id:%d".__mod__
        self._rows = order.rows
        self._copies = request.n or 1
        self._is_chat = isinstance(request, Chat)
        self._streams = bool(request.stream)
        self._sent: dict[int, int] = {}
        """For each row that has begun, the characters of its text so far."""
        chat_kind = "chat.completion.chunk" if self._streams else "chat.completion"
        self.head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model or call.service.name,
        }

    def choice(self, tokens: list[Token]) -> dict[str, Any]:
        """For the next tokens of one row."""
        last = tokens[-1]
        text = "".join(token.text or "" for token in tokens)
        message = {"content": text} if last.row in self._sent else {"role": "assistant", "content": text}
        content = {"delta" if self._streams else "message": message} if self._is_chat else {"text": text}
        ids = {"token_ids": [token.id for token in tokens]} if last.text is None else {}
        logprobs = None
        if last.logprob is not None:
            logprobs = self._chat_logprobs(tokens) if self._is_chat else self._completion_logprobs(tokens)
        self._sent[last.row] = self._sent.get(last.row, 0) + len(text)
        return {"index": last.row, **content, **ids, "logprobs": logprobs, "finish_reason": last.end}

    def usage(self) -> dict[str, object]:
        firsts = self._rows[:: self._copies]
        prompt = sum(len(row.prompt) for row in firsts)
        generated = sum(len(row.answer) for row in self._rows)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(row.cached for row in firsts)},
        }

    def _chat_logprobs(self, tokens: list[Token]) -> dict[str, object]:
        def described(token: int, logprob: float | None) -> dict[str, object]:
            return {"token": self._spelling(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        content = [
            described(token.id, token.logprob) | {"top_logprobs": [described(*x) for x in token.top_logprobs]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, tokens: list[Token]) -> dict[str, object]:
        lengths = (len(token.text or "") for token in tokens[:-1])
        return {
            "tokens": [self._spelling(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {self._spelling(each): x for each, x in (*token.top_logprobs, (token.id, token.logprob))}
                for token in tokens
            ],
            "text_offset": list(accumulate(lengths, initial=self._sent.get(tokens[0].row, 0))),
        }

    def _spelling(self, token: int) -> str:
        """Part of a character is written in escapes, so that no two tokens look alike."""
        return self._bytes_of(token).decode(errors="backslashreplace")


async def _respond(call: Call, order: Order) -> Response:
    request, reply = order.request, _Reply(call, order)
    running = ExitStack()
    call.cleanup.append(running.close)
    tokens = running.enter_context(call.service.decoder.generating(order.rows, order.sharing))
    if request.stream:
        with_usage = bool(request.stream_options and request.stream_options.include_usage)
        events = _events(reply, tokens, with_usage)
        return StreamingResponse(events, 200, {"cache-control": "no-cache"}, "text/event-stream")
    by_row: list[list[Token]] = [[] for _ in order.rows]
    async for token in tokens:
        by_row[token.row].append(token)

    def answer() -> Response:
        return json_response(
            reply.head | {"choices": list(map(reply.choice, by_row)), "usage": reply.usage()}
        )

    return await call.offload(answer, sum(1 + 32 * len(x.top_logprobs) for own in by_row for x in own))


async def _events(reply: _Reply, tokens: AsyncIterator[Token], with_usage: bool) -> AsyncIterator[bytes]:
    try:
        async for token in tokens:
            if token.text != "" or token.end or token.logprob is not None:
                yield event(reply.head | {"choices": [reply.choice([token])]})
    except Exception as error:
        yield error_event(error)
        return
    if with_usage:
        yield event(reply.head | {"choices": [], "usage": reply.usage()})
    yield b"data: [DONE]\n\n"
