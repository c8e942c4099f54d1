"""From a bundle's folder to an engine that has been seen to work here."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from blockc.backends import backend_of
from blockc.backends.runner import Tensors
from blockc.bundle.folder import MANIFEST, Bundle
from blockc.bundle.manifest import Measure, Ownership
from blockc.bundle.opening import open_bundle
from blockc.devices import CUDA
from blockc.errors import BlockcError, MachineError, reporting_lack_of_memory
from blockc.runtime.arguments import whole_number
from blockc.runtime.engine import Engine
from blockc.runtime.replay import replay
from blockc.runtime.sampler_check import check_sampler, check_sampling_steps


@reporting_lack_of_memory
def load(bundle: str | os.PathLike[str], *, threads: int | None = None, spin: bool = True) -> Engine:
    """Verify a bundle's files, start its engine, and replay one of its probes.

    All of them are replayed on another model of GPU, another GPU library, or for `native` another
    instruction set, than the bundle was checked on.

    Args:
        bundle: The folder that `blockc compile` wrote.
        threads: The CPU threads that one call may use. Default: one for each core that the process may use.
        spin: If False, idle threads sleep at once, which leaves their cores to other work.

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
    """Changes whenever a file of the bundle does. Other files there, such as a log, may change freely."""
    try:
        files = Ownership.model_validate_json((folder / MANIFEST).read_bytes()).files
        statuses = [path.stat() for name in (MANIFEST, *files) if (path := folder / name).exists()]
    except (OSError, ValueError):
        return None
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]


def _load(folder: Path, threads: int | None, spin: bool) -> Engine:
    bundle = open_bundle(folder)
    check = bundle.passed_check()
    engine = start_engine(_runnable(bundle), threads, spin)
    varies_by_device = bundle.manifest.device == CUDA or backend_of(bundle.manifest.target).runs_the_ir
    replay_probes(engine, everything=varies_by_device and engine.device != check.device)
    return engine


def _runnable(bundle: Bundle) -> Bundle:
    """A bundle of the default target must load on any CPU. Where its kernels cannot run, its graphs do."""
    manifest = bundle.manifest
    backend = backend_of(manifest.target)
    if not (backend.graphs_run_on and manifest.is_default_target):
        return bundle
    try:
        backend.require_device(manifest.device)
    except MachineError as error:
        target = backend.graphs_run_on
        logging.getLogger("blockc").warning(
            "%s runs on `%s`: %s", bundle.path, target, error.problems[0].cause
        )
        return Bundle(bundle.path, manifest.for_graphs_on(target))
    return bundle


def start_engine(bundle: Bundle, threads: int | None = None, spin: bool = True) -> Engine:
    """On the backend that the bundle was compiled for, and no other. Nothing is verified or replayed."""
    backend = backend_of(bundle.manifest.target)
    entries = bundle.manifest.entries
    return Engine(
        bundle, {name: backend.load(bundle, entry, threads, spin) for name, entry in entries.items()}
    )


def replay_probes(engine: Engine, everything: bool) -> dict[str, Measure]:
    """The bundle's stored probes, in each way that a service can call the engine."""
    check_sampling(engine, everything)
    if engine.bundle.manifest.head_alone:
        replay(probing(engine, head_alone=True), engine.bundle, everything)
    return replay(probing(engine), engine.bundle, everything)


def check_sampling(engine: Engine, in_steps: bool) -> None:
    if engine.bundle.manifest.decoding and (sampler := engine.decoder.runner.sampler):
        vocab = int(engine.signature.outputs["logits"].shape[-1])
        check_sampler(sampler, vocab)
        if in_steps:
            check_sampling_steps(engine.decoder, vocab)


def probing(engine: Engine, head_alone: bool = False) -> Callable[..., Tensors]:
    """Like `engine.run`, but a decoder takes each row in pieces, so that its cache is tested too.

    With `head_alone`, the head's output comes from a call that reads only the tokens that it pools.
    """
    manifest = engine.bundle.manifest
    if manifest.decoding:
        return lambda **inputs: engine.decoder.run(inputs, in_pieces=True)
    if head_alone and (head := manifest.head_alone):
        return lambda **inputs: engine.run(**inputs) | engine.run(outputs=[head], **inputs)
    return engine.run
