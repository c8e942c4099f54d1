"""`blockc bench`."""

from pathlib import Path
from typing import Annotated

import blockc
from blockc.cli.files import require_writable, write
from blockc.cli.options import BundlePath, flag, option


def command(
    bundle: BundlePath,
    batch: Annotated[int, option("N", "The rows in a call.")] = 1,
    length: Annotated[int | None, option("N", "The tokens in a row. Default: 128.")] = None,
    threads: Annotated[int | None, option("N", "Default: one for each physical core.")] = None,
    seconds: Annotated[float, option("S", "How long to time each workload.")] = 3.0,
    profile: Annotated[bool, flag("--profile", "Also give the time of each sublayer.")] = False,
    json: Annotated[Path | None, option("FILE", "Write the results as JSON.")] = None,
) -> None:
    """Time a bundle, beside the PyTorch reference and this machine's limits."""
    require_writable([json] if json else [], [bundle])
    # No progress bar: its thread would take time from the engine's.
    timing = blockc.bench(
        bundle, batch=batch, length=length, threads=threads, seconds=seconds, profile=profile
    )
    print(timing.summary())
    if json:
        write(json, timing.model_dump_json(indent=1) + "\n")
