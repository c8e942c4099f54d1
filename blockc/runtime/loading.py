"""From a bundle's folder to an engine that has been seen to work here."""

import os
from collections.abc import Callable
from pathlib import Path

from blockc.backends.runner import GraphRunner, Tensors
from blockc.bundle.folder import MANIFEST, open_bundle
from blockc.bundle.manifest import Ownership
from blockc.devices import CUDA
from blockc.errors import BlockcError, reporting_lack_of_memory
from blockc.runtime.arguments import whole_number
from blockc.runtime.cache import Stepped
from blockc.runtime.engine import Engine
from blockc.runtime.replay import replay
from blockc.runtime.start import start_runner


@reporting_lack_of_memory
def load(bundle: str | os.PathLike[str], *, threads: int | None = None, spin: bool = True) -> Engine:
    """Verify a bundle's files, start its engine, and replay one of its probes.

    If a GPU engine was not checked on this model of GPU with this library, all of them are replayed.

    Args:
        bundle: The folder that `blockc compile` wrote.
        threads: The CPU threads that one call may use. Default: one for each core that the process may use.
        spin: If False, ONNX Runtime's idle threads sleep at once, which leaves their cores to other work.

    Raises:
        InputError: The folder is not a whole, unchanged bundle.
        MachineError: This machine cannot run it.
        CheckError: The engine gives wrong numbers here.
    """
    threads = None if threads is None else whole_number("threads", threads)
    folder = Path(bundle)
    # A compile or a copy may replace the files meanwhile, and files of two bundles must never be mixed.
    while True:
        before = _identity(folder)
        try:
            engine = _load(folder, threads, spin)
        except (BlockcError, OSError):
            if _identity(folder) == before:
                raise
        else:
            if _identity(folder) == before:
                return engine


def _identity(folder: Path) -> list[tuple[int, int, int]] | None:
    """It changes with any file of the bundle. Other files there, such as a log, may change freely."""
    try:
        files = Ownership.model_validate_json((folder / MANIFEST).read_bytes()).files
        statuses = [path.stat() for name in (MANIFEST, *files) if (path := folder / name).exists()]
    except (OSError, ValueError):
        return None
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]


def _load(folder: Path, threads: int | None, spin: bool) -> Engine:
    bundle = open_bundle(folder)
    check = bundle.passed_check()
    runner = start_runner(bundle, threads, spin)
    engine = Engine(bundle, runner)
    is_new_here = bundle.manifest.device_kind == CUDA and runner.device != check.device
    replay(probing(engine, runner), bundle, everything=is_new_here)
    return engine


def probing(engine: Engine, runner: GraphRunner) -> Callable[..., Tensors]:
    """Like `engine.run`, but a decoder takes each row in pieces, so that its cache is tested too."""
    if not engine.bundle.manifest.decoding:
        return engine.run
    stepped = Stepped(runner, engine.bundle.manifest, in_pieces=True)
    return lambda **inputs: stepped.run(inputs)
