"""What all routes share: the engine and its queues, and how a request is refused."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.responses import Response

from blockc.errors import listing
from blockc.runtime import Engine
from blockc.serving.batching import Batcher
from blockc.serving.decoding import Decoder
from blockc.serving.metrics import Metrics

T = TypeVar("T")
B = TypeVar("B", bound="Body")

MAX_ROWS, MAX_RESULT_BYTES, LONGEST_TEXT = 2048, 2**28, 2**20
# Less is read in under a millisecond, which is not worth a thread.
_QUICK_BYTES = 4096
_MAX_FAULTS, _NAMES_A_FORM = 100, re.compile(r"(constrained-)?str|list\[.*|_[A-Z]\w+")


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Body(BaseModel):
    """A field that is not known may be meant to change the answer, so it is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")


class Service:
    def __init__(self, engine: Engine, name: str, metrics: Metrics, truncates: bool = False) -> None:
        self.truncates = truncates
        """For a request that does not say."""
        self.engine, self.name, self.signature = engine, name, engine.signature
        # One call uses all the cores, so batches and steps take turns.
        self._thread = thread = ThreadPoolExecutor(1, "blockc-engine")
        self.batcher, self.decoder = Batcher(engine, thread, metrics), Decoder(engine, thread, metrics)
        self.reading = ThreadPoolExecutor(4, "blockc-reader")

    def close(self) -> None:
        """It does not wait for a call that still runs, since no request is left to take its result."""
        for threads in (self._thread, self.reading):
            threads.shutdown(wait=False, cancel_futures=True)
        self.engine.close()

    def adapter_for(self, model: str | None) -> str | None:
        """Each switchable adapter is a model of its own name."""
        if model not in (None, self.name, *self.signature.adapters):
            known = listing([self.name, *self.signature.adapters])
            raise Refusal(404, f"there is no model `{model}`; this server has {known}")
        return None if model == self.name else model


@dataclass(frozen=True)
class Call:
    """One request, with its whole body."""

    service: Service
    headers: Headers
    path: dict[str, str]
    body: bytes
    cleanup: ExitStack
    """It is closed once the answer is sent, or the client has gone."""

    async def aside(self, work: Callable[[], T], size: int | None = None) -> T:
        """Work on a large body or result goes to another thread, so that the server keeps answering."""
        if (len(self.body) if size is None else size) <= _QUICK_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self.service.reading, work)


def parsed(kind: type[B], content: bytes) -> B:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        if error.error_count() > _MAX_FAULTS:
            raise Refusal(
                400, f"the body has {error.error_count():,} fields that are wrong or unknown"
            ) from None
        # Of a field's several forms, the one that came furthest is the one that was meant.
        first = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        place = ".".join(str(part) for part in first["loc"] if not _NAMES_A_FORM.fullmatch(str(part)))
        cause = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        raise Refusal(400, f"`{place}`: {cause}" if place else f"the body: {cause}") from None


def require_at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise Refusal(413, f"{count:,} {what} are too many; the most is {most:,}")


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
