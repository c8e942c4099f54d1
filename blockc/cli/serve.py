"""`blockc serve`."""

import os
from typing import Annotated

import blockc
from blockc.cli.options import BundlePath, Name, Truncate, option


def command(
    bundle: BundlePath,
    host: Annotated[str, option("HOST", "The address to listen on.", "--host")] = "127.0.0.1",
    port: Annotated[int, option("N", "0 takes any free port.")] = 8000,
    name: Name = None,
    threads: Annotated[int | None, option("N", "Default: one for each core.")] = None,
    max_queue: Annotated[int, option("N", "The most requests that wait or run.")] = 256,
    max_body: Annotated[int, option("MIB", "The largest body of a request.")] = 16,
    prefix_cache: Annotated[int, option("MIB", "Memory for conversations' earlier turns.")] = 512,
    drain_delay: Annotated[int, option("S", "Seconds to go on accepting requests after SIGTERM.")] = 1,
    drain_timeout: Annotated[
        int, option("SECONDS", "The longest that a stop waits for running requests.")
    ] = 30,
    truncate: Truncate = False,
) -> None:
    """Serve a bundle over HTTP, to clients of OpenAI, text-embeddings-inference, Cohere and Triton.

    If the variable BLOCKC_API_KEY is set, requests must bring that key.
    """
    blockc.serve(
        bundle,
        host=host,
        port=port,
        name=name,
        threads=threads,
        max_queue=max_queue,
        max_body=max_body,
        prefix_cache=prefix_cache,
        drain_delay=drain_delay,
        drain_timeout=drain_timeout,
        truncate=truncate,
    )
    os._exit(0)  # a normal exit would wait for an engine call that the drain has abandoned
