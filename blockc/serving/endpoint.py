"""What surrounds each handler: authorisation, admission, the body, errors and metrics."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from blockc.serving.exchange import CLIENT_TIMEOUT, STALL_SECONDS, Exchange, Interruption, Watchdog
from blockc.serving.failures import error_event, error_response
from blockc.serving.metrics import Metrics
from blockc.serving.service import Call, Refusal, Service

Handler = Callable[[Call], Awaitable[Response]]

_NEVER: Receive = asyncio.Future
"""Given to a response in place of `receive`, since the watchdog already listens for a disconnect."""
_CLIENT_LEFT = 499  # nginx's status for a client that closed the connection
_STOPPED = Refusal(503, "the server stopped before this request was finished; try again")
_STALLED = Refusal(408, f"the body stalled for {STALL_SECONDS} seconds, or took over {CLIENT_TIMEOUT} in all")


@dataclass
class State:
    key: bytes | None
    max_queue: int
    max_body: int
    """In bytes."""
    metrics: Metrics = field(default_factory=Metrics)
    service: Service | None = None
    """None until the bundle has loaded and passed its probe."""
    is_draining: bool = False
    admitted: int = 0
    body_bytes: int = 0
    """The size of all open requests' bodies, including bodies that are still arriving."""
    accepted: int = 0
    unanswered: int = 0
    """Accepted requests with no complete response: they are still running, or their clients have left."""
    watchdog: Watchdog = field(default_factory=Watchdog)

    @property
    def is_ready(self) -> bool:
        return self.service is not None and not self.is_draining

    def authorise(self, headers: Mapping[bytes, bytes]) -> None:
        if self.key is None:
            if (
                b"origin" in headers
            ):  # any page that a browser opens could otherwise call a server on loopback
                raise Refusal(403, "a request from a web page needs an API key, and this server has none set")
            return
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self.key):
            raise Refusal(401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`")

    def require_room(self) -> None:
        if self.admitted >= self.max_queue:
            raise Refusal(429, f"the queue is full, with {self.admitted} requests; try again")

    def release(self) -> None:
        self.admitted -= 1


class Endpoint:
    """A handler as an ASGI application."""

    def __init__(self, state: State, handler: Handler, needs_readiness: bool = False) -> None:
        self._state = state
        self._handler = handler
        self._needs_readiness = needs_readiness
        self._requests = cache(partial(state.metrics.requests.labels, handler.__name__))
        self._seconds = cache(partial(state.metrics.seconds.labels, handler.__name__))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self._state
        exchange = Exchange(receive, send)
        response = None
        status = _CLIENT_LEFT
        state.accepted += 1
        state.unanswered += 1
        state.watchdog.watch(exchange)
        try:
            try:
                response = await self._handler(await self._accept(scope, exchange))
            except Exception as error:
                response = error_response(scope["path"], error)
            await response(scope, _NEVER, exchange.send)
            status = response.status_code
            state.unanswered -= 1
        except asyncio.CancelledError:
            if not exchange.interruption:
                raise
            exchange.resume()
            status = await self._say_why(scope, send, exchange, response)
        finally:
            state.watchdog.open.discard(exchange)
            state.body_bytes -= exchange.body_bytes
            for action in exchange.cleanup:
                action()
            self._requests(status).inc()
            self._seconds().observe(time.monotonic() - exchange.began)

    async def _say_why(self, scope: Scope, send: Send, exchange: Exchange, response: Response | None) -> int:
        """Tells a client that can still be told why its request was interrupted. Returns the status."""
        has_stopped = exchange.interruption is Interruption.SERVER_STOPPED
        if exchange.interruption is not Interruption.CLIENT_LEFT and not exchange.status:
            refusal = _STOPPED if has_stopped else _STALLED
            await error_response(scope["path"], refusal)(scope, _NEVER, send)
            self._state.unanswered -= not has_stopped
            return refusal.status
        if has_stopped and isinstance(response, StreamingResponse):
            await send({"type": "http.response.body", "body": error_event(_STOPPED)})
            return _STOPPED.status
        return _CLIENT_LEFT

    async def _accept(self, scope: Scope, exchange: Exchange) -> Call:
        state = self._state
        headers = dict(scope["headers"])
        state.authorise(headers)
        if state.service is None or (state.is_draining and self._needs_readiness):
            cause = "the server is stopping" if state.is_draining else "the model is still loading"
            raise Refusal(503, cause)
        body = b""
        if scope["method"] == "POST":
            state.require_room()  # at once, so that a refused client need not send its body
            body = await self._read_body(headers, exchange)
            # Only a whole request is admitted, or clients that stall could fill the queue.
            state.require_room()
            state.admitted += 1
            exchange.cleanup.append(state.release)
        path = scope.get("path_params", {})
        return Call(state.service, headers, path, body, exchange.cleanup, state.max_queue)

    async def _read_body(self, headers: Mapping[bytes, bytes], exchange: Exchange) -> bytes:
        state = self._state
        if (encoding := headers.get(b"content-encoding", b"identity")) != b"identity":
            raise Refusal(
                415, f"the body has the encoding `{encoding.decode('latin-1')}`; send it uncompressed"
            )
        size = int(headers.get(b"content-length", 0))
        body = bytearray()
        while max(size, len(body)) <= state.max_body:
            if exchange.has_its_body:
                return bytes(body)
            chunk = await exchange.next_chunk()
            body += chunk
            state.body_bytes += len(chunk)
            if state.body_bytes > state.max_queue * state.max_body and len(body) <= state.max_body:
                raise Refusal(429, "too many large bodies are arriving at once; try again")
        raise Refusal(413, f"the body is over {state.max_body:,} bytes, which is this server's --max-body")
