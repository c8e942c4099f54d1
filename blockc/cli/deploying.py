"""The commands that put a bundle into service."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

import blockc
from blockc.cli.options import BundlePath
from blockc.errors import printable

Name = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The model's name. Default: the spec's.")
]


def serve(
    bundle: BundlePath,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any free port.")] = 8000,
    name: Name = None,
    threads: Annotated[int | None, typer.Option(metavar="N", help="Default: one for each core.")] = None,
    max_queue: Annotated[int, typer.Option(metavar="N", help="The most requests that wait or run.")] = 256,
    max_body: Annotated[int, typer.Option(metavar="MIB", help="The largest body of a request.")] = 16,
    drain_delay: Annotated[
        int, typer.Option(metavar="S", help="Seconds to go on accepting requests after SIGTERM.")
    ] = 1,
    drain_timeout: Annotated[
        int, typer.Option(metavar="SECONDS", help="The longest that a stop waits for running requests.")
    ] = 30,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut long texts. Without it, they are refused.")
    ] = False,
) -> None:
    """Serve a bundle over HTTP, with OpenAI's API and the Open Inference Protocol.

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
        drain_delay=drain_delay,
        drain_timeout=drain_timeout,
        truncate=truncate,
    )
    os._exit(0)  # a usual exit would wait for an engine's call that the drain has given up on


def triton(
    bundle: BundlePath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="REPO", help="The model repository.")],
    name: Name = None,
) -> None:
    """Add a bundle to a model repository of Triton Inference Server."""
    folder = blockc.export_triton(bundle, output, name=name)
    command = f"tritonserver --model-repository {shlex.quote(str(output.absolute()))}"
    print(printable(f"Wrote {folder}. Next, run: {command}"))
