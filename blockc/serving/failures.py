"""Turns an exception into an HTTP status and an error body in the route's protocol."""

import logging
from http import HTTPStatus

from starlette.responses import Response

from blockc.errors import BlockcError, CheckError, InputError, is_lack_of_memory, one_line
from blockc.serving.service import Refusal, Unreadable, event, json_response

_MAX_MESSAGE = 600
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
# text-embeddings-inference has other statuses for a wrong request, and for a model that fails on one.
_TEI_STATUSES = {400: 422, 422: 424}
_TEI_ERRORS = {400: "Empty", 424: "Backend", 429: "Overloaded", 500: "Backend", 503: "Unhealthy"}


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, Refusal):
        return error.status, str(error)
    if isinstance(error, InputError | CheckError):
        problem = error.problems[0]
        return 400 if isinstance(error, InputError) else 422, f"{problem.cause}; {problem.remedy}"
    logging.getLogger("blockc").error("a request failed", exc_info=error)
    if isinstance(error, BlockcError) or is_lack_of_memory(error):
        return 503, "the machine could not run the request; the server's log has the cause"
    return 500, "this is a fault in blockc; the server's log has the details"


def error_response(path: str, error: Exception) -> Response:
    status, body = _in_the_protocol_of(path, error)
    return json_response(body, status, _HEADERS.get(status))


def error_event(error: Exception) -> bytes:
    """Once a stream's status has been sent, only an event can tell the client of an error."""
    return event(_in_the_protocol_of("/v1", error)[1])


def _in_the_protocol_of(path: str, error: Exception) -> tuple[int, dict[str, object]]:
    status, message = _explain(error)
    if len(message) > _MAX_MESSAGE:  # it may quote the request
        message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}"
    message = one_line(message)
    if path.startswith("/v1"):
        kind = "invalid_request_error" if status < 500 else "server_error"
        code = HTTPStatus(status).name.lower()
        return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
    if path == "/v2/rerank":
        return status, {"message": message}
    if path.startswith("/v2"):
        return status, {"error": message}
    status = status if isinstance(error, Unreadable) else _TEI_STATUSES.get(status, status)
    return status, {"error": message, "error_type": _TEI_ERRORS.get(status, "Validation")}
