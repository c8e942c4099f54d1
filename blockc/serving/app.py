"""The routes, and what surrounds each handler: authorisation, admission, the body, disconnects, metrics."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from blockc.serving import completions, inference, texts
from blockc.serving.failures import error_body, explain
from blockc.serving.metrics import Metrics
from blockc.serving.service import Call, Refusal, Service, json_response

Handler = Callable[[Call], Awaitable[Response]]

# The seconds that a whole body may take to arrive, or a client to read one chunk of its response.
CLIENT_TIMEOUT = 60
# The seconds that the next chunk of a body may take to arrive.
_STALL_SECONDS = 10
_CLIENT_LEFT = 499  # nginx's status for a client that closed the connection
_STOPPED = Refusal(503, "the server stopped before this request was finished; try again")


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
    deadlines: set[asyncio.Timeout] = field(default_factory=set)
    """One for each open request."""
    has_abandoned: bool = False

    def abandon_open_requests(self) -> None:
        self.has_abandoned = True
        for deadline in self.deadlines:
            _expire(deadline)

    @property
    def is_ready(self) -> bool:
        return self.service is not None and not self.is_draining


def create_app(state: State) -> Starlette:
    async def live(_: Request) -> Response:
        return json_response({"live": True})

    async def ready(_: Request) -> Response:
        return json_response({"ready": state.is_ready}, 200 if state.is_ready else 503)

    async def metrics(request: Request) -> Response:
        _authorise(state, request.headers)
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refused(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
        return _error_response(request.scope, error)

    def route(method: str, path: str, handler: Handler) -> Route:
        return Route(path, _Endpoint(state, handler), methods=[method])

    state.metrics.ready.set_function(lambda: state.is_ready)
    state.metrics.admitted.set_function(lambda: state.admitted)
    routes = [
        route("POST", "/v1/embeddings", texts.embeddings),
        route("POST", "/v1/rerank", texts.rerank),
        route("POST", "/v1/completions", completions.completions),
        route("POST", "/v1/chat/completions", completions.chat_completions),
        route("GET", "/v1/models", models),
        route("GET", "/v1/models/{model:path}", models),
        route("GET", "/v2", inference.server_metadata),
        Route("/v2/health/live", live),
        Route("/v2/health/ready", ready),
        Route("/metrics", metrics),
    ]
    # A name may hold slashes, as a Hugging Face id does, so the longer patterns go first.
    for model in ("/v2/models/{model:path}/versions/{version}", "/v2/models/{model:path}"):
        routes += [
            route("POST", f"{model}/infer", inference.infer),
            route("GET", f"{model}/ready", inference.model_ready),
            route("GET", model, inference.model_metadata),
        ]
    return Starlette(routes=routes, exception_handlers={HTTPException: refused, Refusal: refused})


async def models(call: Call) -> Response:
    def described(name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": 0, "owned_by": "blockc"}

    service = call.service
    if name := call.path.get("model"):
        service.adapter_for(name)
        return json_response(described(name))
    names = [service.name, *service.signature.adapters]
    return json_response({"object": "list", "data": [described(name) for name in names]})


def _authorise(state: State, headers: Headers) -> None:
    if state.key is None:
        if "origin" in headers:  # any page that a browser opens could otherwise call a server on loopback
            raise Refusal(403, "a request from a web page needs an API key, and this server has none set")
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), state.key):
        raise Refusal(401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`")


def _error_response(scope: Scope, error: Exception) -> Response:
    status, message = explain(error)
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
    return json_response(error_body(scope["path"], status, message), status, headers.get(status))


class _Endpoint:
    def __init__(self, state: State, handler: Handler) -> None:
        self._state = state
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self._state
        began = time.perf_counter()
        status = _CLIENT_LEFT
        response_started = False
        state.accepted += 1
        state.unanswered += 1

        async def send_with_timeout(message: Message) -> None:
            nonlocal status, response_started
            response_started = True
            async with asyncio.timeout(CLIENT_TIMEOUT):
                await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                status = response.status_code
                state.unanswered -= 1

        try:
            # The deadline expires only when the client leaves or a drain ends, and cancels the request.
            async with asyncio.timeout(None) as deadline:
                with ExitStack() as cleanup:
                    state.deadlines.add(deadline)
                    cleanup.callback(state.deadlines.discard, deadline)
                    try:
                        call = await self._accept(Request(scope, receive), cleanup)
                        cleanup.callback(asyncio.create_task(_expire_on_disconnect(receive, deadline)).cancel)
                        response = await self._handler(call)
                    except ClientDisconnect:
                        return
                    except Exception as error:
                        response = _error_response(scope, error)
                    await response(scope, asyncio.Future, send_with_timeout)
        except TimeoutError:
            if state.has_abandoned and not response_started:
                status = _STOPPED.status
                await _error_response(scope, _STOPPED)(scope, asyncio.Future, send)
            elif state.has_abandoned and isinstance(response, StreamingResponse):
                status = _STOPPED.status
                await send({"type": "http.response.body", "body": completions.error_event(_STOPPED)})
        finally:
            state.metrics.requests.labels(self._handler.__name__, status).inc()
            state.metrics.seconds.labels(self._handler.__name__).observe(time.perf_counter() - began)

    async def _accept(self, request: Request, cleanup: ExitStack) -> Call:
        state = self._state
        _authorise(state, request.headers)
        if state.service is None or (state.is_draining and self._handler is inference.model_ready):
            cause = "the server is stopping" if state.is_draining else "the model is still loading"
            raise Refusal(503, cause)
        body = b""
        if request.method == "POST":
            _require_room(state)  # at once, so that a refused client need not send its body
            body = await _read_body(request, state, cleanup)
            # Only a whole request is admitted, or clients that stall could fill the queue.
            _require_room(state)
            state.admitted += 1
            cleanup.callback(lambda: setattr(state, "admitted", state.admitted - 1))
        return Call(state.service, request.headers, request.path_params, body, cleanup)


async def _expire_on_disconnect(receive: Receive, deadline: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    _expire(deadline)


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


def _require_room(state: State) -> None:
    if state.admitted >= state.max_queue:
        raise Refusal(429, f"the queue is full, with {state.admitted} requests; try again")


async def _read_body(request: Request, state: State, cleanup: ExitStack) -> bytes:
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise Refusal(415, f"the body has the encoding `{encoding}`; send it uncompressed")
    too_large = Refusal(413, f"the body is over {state.max_body:,} bytes, which is this server's --max-body")
    if int(request.headers.get("content-length", 0)) > state.max_body:
        raise too_large
    clock = asyncio.get_running_loop().time
    latest = clock() + CLIENT_TIMEOUT
    body = bytearray()
    size = 0  # a separate count, so that `cleanup` does not keep the buffer alive
    cleanup.callback(lambda: setattr(state, "body_bytes", state.body_bytes - size))
    try:
        async with asyncio.timeout_at(min(latest, clock() + _STALL_SECONDS)) as stall:
            async for chunk in request.stream():
                body += chunk
                size += len(chunk)
                state.body_bytes += len(chunk)
                if size > state.max_body:
                    raise too_large
                if state.body_bytes > state.max_queue * state.max_body:
                    raise Refusal(429, "too many large bodies are arriving at once; try again")
                stall.reschedule(min(latest, clock() + _STALL_SECONDS))
    except TimeoutError:
        cause = f"the body stalled for {_STALL_SECONDS} seconds, or did not arrive within {CLIENT_TIMEOUT}"
        raise Refusal(408, cause) from None
    return bytes(body)
