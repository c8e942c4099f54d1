"""One request on the wire: its body, its response, and the deadlines for both.

A timer and a task for each request would cost more than a short query does. So one watchdog looks at all
open requests a few times a second, and most requests have ended before it sees them.
"""

import asyncio
import math
import time
from collections.abc import Callable
from enum import Enum, auto

from starlette.types import Message, Receive, Send

# The seconds that a whole body may take to arrive, or a client to read one chunk of its response.
CLIENT_TIMEOUT = 60
# The seconds that the next chunk of a body may take to arrive.
STALL_SECONDS = 10
_WATCHDOG_SECONDS = 0.02


class Interruption(Enum):
    CLIENT_LEFT = auto()
    CLIENT_IS_SLOW = auto()
    SERVER_STOPPED = auto()


class Exchange:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._task = asyncio.current_task()
        self._listener: asyncio.Task[None] | None = None
        self._deadline = math.inf
        self.began = time.monotonic()
        self.has_its_body = False
        self.body_bytes = 0
        self.status: int | None = None
        """The response's, once it has begun."""
        self.is_answered = False
        self.interruption: Interruption | None = None
        """Why the request's task was cancelled."""
        self.cleanup: list[Callable[[], object]] = []

    async def next_chunk(self) -> bytes:
        self._deadline = min(self.began + CLIENT_TIMEOUT, time.monotonic() + STALL_SECONDS)
        message = await self._receive()
        self._deadline = math.inf
        if message["type"] == "http.disconnect":
            self.interrupt(Interruption.CLIENT_LEFT)
            await asyncio.Future()  # the cancellation arrives here
        self.has_its_body = not message.get("more_body")
        chunk: bytes = message.get("body", b"")
        self.body_bytes += len(chunk)
        return chunk

    async def send(self, message: Message) -> None:
        self.status = self.status or message["status"]
        self._deadline = time.monotonic() + CLIENT_TIMEOUT
        await self._send(message)
        self._deadline = math.inf
        self.is_answered = message["type"] == "http.response.body" and not message.get("more_body")

    def inspect(self, now: float) -> None:
        if now > self._deadline:
            self.interrupt(Interruption.CLIENT_IS_SLOW)
        elif self.has_its_body and not self._listener and now - self.began > _WATCHDOG_SECONDS:
            self._listener = asyncio.create_task(self._wait_for_a_disconnect())
            self.cleanup.append(self._listener.cancel)

    def interrupt(self, reason: Interruption) -> None:
        if self._task and not self.interruption:
            self.interruption = reason
            self._task.cancel()

    def resume(self) -> None:
        """After an interruption, so that a last message can be sent."""
        if self._task:
            self._task.uncancel()

    async def _wait_for_a_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self.is_answered:
            self.interrupt(Interruption.CLIENT_LEFT)


class Watchdog:
    def __init__(self) -> None:
        self.open: set[Exchange] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        """The event loop on which the next round is due, if one is."""

    def watch(self, exchange: Exchange) -> None:
        self.open.add(exchange)
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop = loop
            loop.call_later(_WATCHDOG_SECONDS, self._look)

    def abandon_all(self) -> None:
        for exchange in self.open:
            exchange.interrupt(Interruption.SERVER_STOPPED)

    def _look(self) -> None:
        now = time.monotonic()
        for exchange in self.open:
            exchange.inspect(now)
        if self.open and self._loop:
            self._loop.call_later(_WATCHDOG_SECONDS, self._look)
        else:
            self._loop = None
