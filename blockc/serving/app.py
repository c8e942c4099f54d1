"""The routes."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from blockc.serving import completions, embeddings, inference, reranking, tei
from blockc.serving.endpoint import Endpoint, Handler, State
from blockc.serving.failures import error_response
from blockc.serving.service import Call, Refusal, json_response

_POSTS: dict[str, Handler] = {
    "/v1/embeddings": embeddings.embeddings,
    "/v1/completions": completions.completions,
    "/v1/chat/completions": completions.chat_completions,
    "/v1/rerank": reranking.rerank,
    "/v2/rerank": reranking.cohere_rerank,
    "/": tei.main_task,
    "/embed": tei.embed,
    "/embed_sparse": tei.embed_sparse,
    "/predict": tei.predict,
    "/rerank": tei.rerank_texts,
    "/tokenize": tei.tokenize,
}


def create_app(state: State) -> ASGIApp:
    async def live(_: Request) -> Response:
        return json_response({"live": True})

    async def ready(_: Request) -> Response:
        return json_response({"ready": state.is_ready}, 200 if state.is_ready else 503)

    async def health(_: Request) -> Response:
        if not state.is_ready:
            raise Refusal(503, "the server is loading its model, or stopping")
        return Response()

    async def metrics(request: Request) -> Response:
        state.authorise(dict(request.headers.raw))
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refused(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
        return error_response(request.scope["path"], error)

    def route(method: str, path: str, handler: Handler) -> Route:
        return Route(path, Endpoint(state, handler, handler is inference.model_ready), methods=[method])

    state.metrics.ready.set_function(lambda: state.is_ready)
    state.metrics.admitted.set_function(lambda: state.admitted)
    posts = {path: route("POST", path, handler) for path, handler in _POSTS.items()}
    routes = [
        *posts.values(),
        route("GET", "/v1/models", models),
        route("GET", "/v1/models/{model:path}", models),
        route("GET", "/info", tei.info),
        route("GET", "/v2", inference.server_metadata),
        Route("/health", health),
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
    router = Starlette(routes=routes, exception_handlers={HTTPException: refused, Refusal: refused})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        """The busy routes pass the router by, since it and its middleware cost as much as their own work."""
        direct = posts.get(scope["path"]) if scope.get("method") == "POST" else None
        await (direct.app if direct else router)(scope, receive, send)

    return app


async def models(call: Call) -> Response:
    def described(name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": 0, "owned_by": "blockc"}

    service = call.service
    if name := call.path.get("model"):
        service.adapter_for(name)
        return json_response(described(name))
    names = [service.name, *service.signature.adapters]
    return json_response({"object": "list", "data": [described(name) for name in names]})
