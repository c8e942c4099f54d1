"""What all routes share: the engine and its queues, and how a request is refused."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json
from starlette.responses import Response

from blockc.devices import CPU
from blockc.errors import listing
from blockc.runtime import Engine
from blockc.serving.batching import TensorBatcher, TextBatcher
from blockc.serving.decoding import DecodeScheduler
from blockc.serving.metrics import Metrics

T = TypeVar("T")
B = TypeVar("B", bound="Body")

MAX_ROWS, READERS = 2048, 4
# Up to this size, parsing takes under a millisecond, which is not worth a thread.
_QUICK_BYTES = 4096
_MAX_ERRORS = 100
# How pydantic names a union's member in an error's location.
_UNION_MEMBER = re.compile(r"(constrained-)?str|list\[.*|_[A-Z]\w+")


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Unreadable(Refusal):
    """The body is no JSON, or asks for nothing."""


class Body(BaseModel):
    """Unknown fields are refused, since the client may expect them to change the answer."""

    model_config = ConfigDict(strict=True, extra="forbid")


class Service:
    def __init__(
        self, engine: Engine, name: str, metrics: Metrics, truncate: bool = False, prefix_bytes: int = 0
    ) -> None:
        self.engine = engine
        self.signature = engine.signature
        self.name = name
        self.truncate_by_default = truncate
        # One call uses all the cores, so batches and decode steps take turns on one thread.
        self._thread = ThreadPoolExecutor(1, "blockc-engine")
        self.tensors = TensorBatcher(engine, self._thread, metrics)
        # Except for texts on a CPU: a second batch fills the cores while the first is packed or answered.
        streams = 2 if engine.bundle.manifest.device == CPU else 1
        self._text_threads = ThreadPoolExecutor(streams, "blockc-texts")
        self.texts = TextBatcher(engine, self._text_threads, metrics, streams)
        self.decoder = DecodeScheduler(engine, self._thread, metrics, prefix_bytes)
        self.readers = ThreadPoolExecutor(READERS, "blockc-reader")
        self.schema_readers = ThreadPoolExecutor(2, "blockc-schema")
        """For requests with a schema, which may take a second each to be refused."""

    def close(self) -> None:
        """Does not wait for a running engine call, since no request is left to take the result."""
        for threads in (self._thread, self._text_threads, self.readers, self.schema_readers):
            threads.shutdown(wait=False, cancel_futures=True)
        self.engine.close()

    def adapter_for(self, model: str | None) -> str | None:
        """Each switchable adapter is served as a model, under the adapter's name."""
        if model == self.name:
            return None
        if model in self.signature.adapters:
            return model
        if model not in (None, "dummy"):  # huggingface_hub sends this when it is given only an address
            known = listing([self.name, *self.signature.adapters])
            raise Refusal(404, f"there is no model `{model}`; this server has {known}")
        return None


class Call(NamedTuple):
    """One request, with its whole body."""

    service: Service
    headers: dict[bytes, bytes]
    path: dict[str, str]
    body: bytes
    cleanup: list[Callable[[], object]]
    """Called once the response is sent, or the client has gone."""
    max_queue: int

    async def offload(self, work: Callable[[], T], size: int | None = None) -> T:
        """Run `work` on another thread if the body, or `size`, is large, so the event loop stays free."""
        if (len(self.body) if size is None else size) <= _QUICK_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self.service.readers, work)


def parsed(kind: type[B], content: bytes) -> B:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        if error.error_count() > _MAX_ERRORS:
            cause = f"the body has {error.error_count():,} fields that are wrong or unknown"
            raise Refusal(400, cause) from None
        # Each member of a union reports an error. The deepest belongs to the member that the client meant.
        deepest = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        field = ".".join(str(part) for part in deepest["loc"] if not _UNION_MEMBER.fullmatch(str(part)))
        if deepest["type"] == "json_invalid":
            raise Unreadable(400, f"the body: {deepest['msg']}") from None
        cause = "this server does not support it" if deepest["type"] == "extra_forbidden" else deepest["msg"]
        raise Refusal(400, f"`{field}`: {cause}" if field else f"the body: {cause}") from None


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Refusal(413, f"{count:,} {what} are too many; the most is {limit:,}")


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def event(content: object) -> bytes:
    """A server-sent event."""
    return b"data: " + to_json(content) + b"\n\n"
