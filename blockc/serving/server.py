"""The server's life cycle: bind, load, become ready, drain."""

import asyncio
import errno
import ipaddress
import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import uvicorn

from blockc.errors import InputError, MachineError, one_line
from blockc.runtime import load
from blockc.runtime.arguments import whole_number
from blockc.serving.app import create_app
from blockc.serving.endpoint import State
from blockc.serving.exchange import CLIENT_TIMEOUT
from blockc.serving.service import Service

_KEY_VARIABLE = "BLOCKC_API_KEY"
_SECONDS_TO_SEND_THE_ERRORS = 1


def serve(
    bundle: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str | None = None,
    threads: int | None = None,
    max_queue: int = 256,
    max_body: int = 16,
    prefix_cache: int = 512,
    drain_delay: int = 1,
    drain_timeout: int = 30,
    truncate: bool = False,
) -> None:
    """Answer requests until SIGTERM or SIGINT, and then finish those that were accepted.

    Args:
        port: 0 takes any that is free.
        name: The model's name in requests. Default: the spec's.
        threads: The CPU threads that the engine may use. Default: one for each core that it may use.
        max_queue: The most requests that wait or run. One more gets the status 429.
        max_body: The largest body of a request, in MiB.
        prefix_cache: The MiB that may hold finished conversations for their next turn. 0 keeps none.
        drain_delay: The seconds for which a server that is no longer ready still accepts requests.
        drain_timeout: The seconds after the signal at which open requests get an error.
        truncate: Cut what is too long, unless a request says otherwise. Without it, that is refused.
    """
    state = State(_key(), whole_number("max_queue", max_queue), whole_number("max_body", max_body) << 20)
    prefix_bytes = whole_number("prefix_cache", prefix_cache, least=0) << 20
    drain_timeout = whole_number("drain_timeout", drain_timeout, least=0)
    config = uvicorn.Config(
        create_app(state),
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than a load balancer's, so that the balancer closes first
        timeout_lame_duck=min(whole_number("drain_delay", drain_delay, least=0), drain_timeout),
    )
    if name is not None and not (isinstance(name, str) and name.strip("/") and name.isprintable()):
        raise InputError(f"{name!r} cannot be a model's name", "give another --name")

    def start() -> Service:
        # Threads that spin would take the cores from reading and answering requests.
        engine = load(Path(bundle), threads=threads, spin=False)
        engine.warm_up()
        return Service(engine, name or engine.bundle.manifest.name, state.metrics, truncate, prefix_bytes)

    with _listen(host, port) as listener, asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(_run(_Server(config, state, drain_timeout), listener, state, start))


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, state: State, drain_timeout: int) -> None:
        super().__init__(config)
        self._state = state
        self._drain_timeout = drain_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The delay before the port closes counts toward the timeout."""
        left = self._drain_timeout - (self.config.timeout_lame_duck or 0)
        self.config.timeout_graceful_shutdown = int(left) + _SECONDS_TO_SEND_THE_ERRORS
        timer = asyncio.get_running_loop().call_later(self._drain_timeout, self._state.watchdog.abandon_all)
        await super().shutdown(sockets)
        timer.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A drain is a success, so the signal is not raised again. A second Ctrl-C stops at once."""
        if self.should_exit and sig == signal.SIGINT:
            os._exit(128 + sig)  # a normal exit would wait for the engine's call
        self.should_exit = self._state.is_draining = True


async def _run(server: _Server, listener: socket.socket, state: State, start: Callable[[], Service]) -> None:
    host, port = listener.getsockname()[:2]
    serving = asyncio.create_task(server.serve([listener]))
    try:
        state.service = service = await asyncio.to_thread(start)
    except Exception:
        server.config.timeout_lame_duck = 0
        server.should_exit = True
        await serving
        raise
    if not (state.key or ipaddress.ip_address(host).is_loopback):
        warning = f"warning: anyone who reaches this port may use the model; set {_KEY_VARIABLE}"
        print(warning, file=sys.stderr)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if state.is_ready:
        print(one_line(f"Serving {service.name} on {service.engine.device} at {address}"), flush=True)
    await serving
    service.close()
    summary = f"Stopped after {state.accepted:,} requests, of which {state.unanswered:,} went unanswered"
    print(summary, flush=True)


def _key() -> bytes | None:
    if (key := os.environ.get(_KEY_VARIABLE)) is None:
        return None
    if not key.strip():  # probably a secret that failed to arrive
        remedy = "give it a key, or unset it to serve without one"
        raise InputError(f"{_KEY_VARIABLE} is set and empty", remedy)
    return os.fsencode(key.strip())


def _listen(host: str, port: int) -> socket.socket:
    if not host or whole_number("port", port, least=0) > 65535:
        raise InputError(f"`{host}:{port}` is no address", "give a --host, and a --port up to 65535")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        kind = MachineError if getattr(error, "errno", 0) in (errno.EADDRINUSE, errno.EACCES) else InputError
        raise kind(f"cannot listen on {host}:{port}: {error}", "choose another --host or --port") from None
    # asyncio sets TCP_NODELAY only on its own sockets. Without it, a response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a client that stops reading could keep a drain from ending
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * CLIENT_TIMEOUT)
    return listener
