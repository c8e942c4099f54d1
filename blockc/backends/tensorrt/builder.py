"""Builds a plan, with either TensorRT package."""

import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from blockc.backends.buckets import MIN_LENGTH
from blockc.backends.plans import SYSTEM, cache_folder
from blockc.backends.tensorrt.library import Library, library
from blockc.bundle.manifest import PlanInfo
from blockc.bundle.signature import BATCH, MEMORY, READS, SEQUENCE, TOKENS, token_axis
from blockc.errors import MachineError
from blockc.progress import Progress

# A TensorRT-RTX plan serves all of these. Turing needs one of its own.
_PORTABLE = ("SM80", "SM86", "SM89", "SM120", "SM121")
_TUNED = {
    BATCH: 8,
    SEQUENCE: 128,
    MEMORY: 128,
    token_axis(SEQUENCE): 1024,
    token_axis(MEMORY): 1024,
    READS: 8,
}
_TUNED_FOR_DECODING = {BATCH: 1, SEQUENCE: 1, MEMORY: 128, READS: 1}
_REMEDY = "lower `limits` if it is out of memory, or compile with --no-fuse if a kernel is missing"


def build_plan(
    target: str,
    graph: Path,
    plan: Path,
    limits: Mapping[str, int],
    tf32: bool,
    architecture: str | None,
    progress: Progress,
) -> PlanInfo:
    """`limits` bounds each named axis. `architecture` is the current GPU's, if there is one."""
    lib = library(target)
    trt = lib.trt
    with lib.building, _deferred_interruptions() as interruptions:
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
        config.add_optimization_profile(_profile(builder, network, limits))
        monitor = _monitor(trt, progress, interruptions)  # named, so that it outlives the build
        config.progress_monitor = monitor
        if lib.is_rtx:
            architectures = _choose_architectures(lib, config, architecture)
            built = builder.build_serialized_network(network, config)
        else:
            architectures = (str(architecture),)
            built = _build_with_timing_cache(lib, builder, network, config, architectures[0])
        lib.require(built, "build the plan", _REMEDY)
        if unused := [message for message in lib.messages() if "unused input" in message.lower()]:
            cause = f"{lib.name} would ignore an input of the graph: {' '.join(unused)}"
            raise MachineError(cause, "use another version of it, or compile with --no-fuse")
    plan.write_bytes(built)
    return PlanInfo(lib.name, SYSTEM, architectures)


def _profile(builder: Any, network: Any, limits: Mapping[str, int]) -> Any:
    profile = builder.create_optimization_profile()
    inputs = list(map(network.get_input, range(network.num_inputs)))
    tuned = _TUNED_FOR_DECODING if TOKENS in (tensor.name for tensor in inputs) else _TUNED

    def bounds(name: str) -> tuple[int, int, int]:
        # An axis that can only be 1 is dropped, and attention then finds no kernel.
        return 1, min(tuned[name], limits[name]), max(limits[name], MIN_LENGTH)

    for tensor in inputs:
        axes = [
            (size,) * 3 if size > 0 else bounds(tensor.get_dimension_name(at))
            for at, size in enumerate(tensor.shape)
        ]
        profile.set_shape(tensor.name, *zip(*axes, strict=True))
    return profile


def _choose_architectures(lib: Library, config: Any, current: str | None) -> tuple[str, ...]:
    chosen = _PORTABLE if current is None or current in _PORTABLE else (current,)
    config.num_compute_capabilities = len(chosen)
    for index, name in enumerate(chosen):
        lib.require(
            config.set_compute_capability(getattr(lib.trt.ComputeCapability, name), index), f"target {name}"
        )
    return chosen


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
