"""Turns an exception into an HTTP status and an error body in the route's protocol."""

import logging
from http import HTTPStatus

from blockc.errors import BlockcError, CheckError, InputError, is_lack_of_memory, one_line
from blockc.serving.service import Refusal

_MAX_MESSAGE = 600


def explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, Refusal):
        return error.status, str(error)
    if isinstance(error, InputError | CheckError):
        problem = error.problems[0]
        return 400 if isinstance(error, InputError) else 422, f"{problem.cause}; {problem.remedy}"
    logging.getLogger("blockc").error("a request failed", exc_info=error)
    if isinstance(error, BlockcError) or is_lack_of_memory(error):
        return 503, "the machine could not run the request; the server's log has the cause"
    return 500, "this is a fault in blockc; the server's log has the details"


def error_body(path: str, status: int, message: str) -> dict[str, object]:
    """A long message is truncated, since it may quote the request."""
    if len(message) > _MAX_MESSAGE:
        message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}"
    if not path.startswith("/v1"):
        return {"error": one_line(message)}
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = HTTPStatus(status).name.lower()
    return {"error": {"message": one_line(message), "type": kind, "param": None, "code": code}}
