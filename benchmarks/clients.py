"""HTTP clients that cost little, since they share the cores with the server that they time."""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvloop

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


@contextmanager
def serving(bundle: Path, *options: str) -> Iterator[tuple[int, int]]:
    """`blockc serve` on loopback. Yields its port and its process id."""
    command = [sys.executable, "-m", "blockc", "serve", bundle, "--port", "0", "--drain-delay", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(server.stdout.readline().rpartition(":")[2]), server.pid
        finally:
            server.terminate()


def request(path: str, body: object) -> bytes:
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: here\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


class _Client(asyncio.Protocol):
    """Sends the next of the shared requests as soon as it has an answer."""

    def __init__(self, requests: Iterator[bytes], answers: list[tuple[float, bytes]]) -> None:
        self._requests = requests
        self._answers = answers
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._send()

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank, body = self._received.partition(b"\r\n\r\n")
        if blank and len(body) == int(_LENGTH.search(head)[1]):
            if not head.startswith(b"HTTP/1.1 200"):
                self.done.set_exception(RuntimeError(body))
                return
            self._answers.append((time.perf_counter() - self._began, body))
            self._send()

    def _send(self) -> None:
        self._received, self._began = b"", time.perf_counter()
        if content := next(self._requests, None):
            self._transport.write(content)
        else:
            self._transport.close()
            self.done.set_result(None)


def send_all(port: int, requests: list[bytes], clients: int = 1) -> list[tuple[float, bytes]]:
    """The seconds and the body of each answer, in the order of their arrival."""
    remaining, answers = iter(requests), []

    async def client() -> None:
        connect = asyncio.get_running_loop().create_connection
        await (await connect(lambda: _Client(remaining, answers), "127.0.0.1", port))[1].done

    async def run() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    uvloop.run(run())
    return answers
