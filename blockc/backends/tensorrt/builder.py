"""Builds a plan, with either TensorRT package."""

import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from blockc.backends.plans import cache_folder
from blockc.backends.tensorrt.library import Library
from blockc.backends.tensorrt.profiles import Profile
from blockc.errors import MachineError
from blockc.progress import Progress

_REMEDY = "lower `limits` if it is out of memory, or compile with --no-fuse if a kernel is missing"


def build_plan(
    lib: Library,
    graph: Path,
    plan: Path,
    profiles: Iterable[Profile],
    architectures: tuple[str, ...],
    tf32: bool,
    progress: Progress,
    may_allocate: bool = False,
) -> str:
    """Returns the builder's log. Only TensorRT-RTX can build for another GPU than the current one.

    Unless it `may_allocate`, a TensorRT-RTX plan uses only the memory that it is given, which graphs need.
    """
    trt = lib.trt
    with lib.building, lib.logging() as log, _deferred_interruptions() as interruptions:
        lib.messages()  # discards those of earlier builds
        progress("Parsing the graph", 0, 1)
        builder = trt.Builder(lib.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, lib.logger)
        if not parser.parse_from_file(str(graph)):
            errors = " ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
            raise MachineError(
                f"{lib.name} could not parse the graph: {errors}", "upgrade it, or use --no-fuse"
            )

        config = builder.create_builder_config()
        (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # the log then lists the kernels
        for profile in profiles:
            config.add_optimization_profile(_optimization_profile(builder, network, profile))
        monitor = _monitor(trt, progress, interruptions)  # named, so that it outlives the build
        config.progress_monitor = monitor
        if lib.is_rtx:
            _set_architectures(lib, config, architectures)
            if not may_allocate:
                config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            built = builder.build_serialized_network(network, config)
        else:
            built = _build_with_timing_cache(lib, builder, network, config, architectures[0])
        lib.require(built, "build the plan", _REMEDY)
        if unused := [message for message in lib.messages() if "unused input" in message.lower()]:
            cause = f"{lib.name} would ignore an input of the graph: {' '.join(unused)}"
            raise MachineError(cause, "use another version of it, or compile with --no-fuse")
    plan.write_bytes(built)
    return "\n".join(log)


def _optimization_profile(builder: Any, network: Any, bounds: Profile) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        axes = [
            (size,) * 3 if size > 0 else bounds[tensor.get_dimension_name(at)]
            for at, size in enumerate(tensor.shape)
        ]
        profile.set_shape(tensor.name, *zip(*axes, strict=True))
    return profile


def _set_architectures(lib: Library, config: Any, names: tuple[str, ...]) -> None:
    config.num_compute_capabilities = len(names)
    for index, name in enumerate(names):
        lib.require(
            config.set_compute_capability(getattr(lib.trt.ComputeCapability, name), index), f"target {name}"
        )


def _build_with_timing_cache(lib: Library, builder: Any, network: Any, config: Any, architecture: str) -> Any:
    """The cache only saves time, so one that cannot be read, used or written is no error."""
    folder = cache_folder()
    path = folder / f"{lib.name.replace(' ', '-')}-{architecture}.timing"
    stored = b""
    with suppress(OSError):
        stored = path.read_bytes()
    cache = config.create_timing_cache(stored)
    if cache is None or not config.set_timing_cache(cache, False):
        cache = config.create_timing_cache(b"")
        lib.require(config.set_timing_cache(cache, False), "start a timing cache")
    built = builder.build_serialized_network(network, config)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(config.get_timing_cache().serialize())
        Path(file.name).replace(path)
    return built


@contextmanager
def _deferred_interruptions() -> Iterator[list[BaseException]]:
    """TensorRT swallows an exception that arises in its callbacks, Ctrl-C included. Raise it afterwards."""
    interruptions: list[BaseException] = []

    def defer(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            interruptions.append(error)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {n: signal.signal(n, defer) for n in numbers if callable(signal.getsignal(n))}
    try:
        yield interruptions
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if interruptions:
            raise interruptions[0] from None


def _monitor(trt: Any, progress: Progress, interruptions: list[BaseException]) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps
            self.step_complete(phase, -1)

        def step_complete(self, phase: str, step: int) -> bool:
            try:
                progress(f"TensorRT: {phase}", step + 1, self.steps[phase])
            except BaseException as error:
                interruptions.append(error)
            return not interruptions

        def phase_finish(self, phase: str) -> None:
            self.steps.pop(phase, None)

    return Monitor()
