"""Runs a plan. On a GPU, a shape that recurs is replayed as one CUDA graph, from upload to chosen token."""

import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blockc.backends.cores import usable_cores
from blockc.backends.cuda.graph_cache import cache_key
from blockc.backends.cuda.sampler import Addresses, GpuSampler, load_sampler, scratch_shape
from blockc.backends.cuda.staging import Staging, step_outputs
from blockc.backends.inductor import grouped  # noqa: F401 (packages call its operator)
from blockc.backends.inductor.cuda_graphs import CudaGraphCache, MemoryMeter
from blockc.backends.inductor.machine import LIBRARY
from blockc.backends.inductor.plan_format import Plan, StoredWeight
from blockc.backends.inductor.transfer import Blocks, Transfer
from blockc.backends.runner import CHOSEN, DRAWS, BoundCache, EntryRunner, Step, Tensors
from blockc.backends.torch_precision import PRECISIONS
from blockc.bundle.folder import WEIGHTS, Bundle
from blockc.bundle.signature import TOKENS, Entry
from blockc.devices import CPU, CUDA
from blockc.errors import LESS_MEMORY, MachineError, is_lack_of_memory


class InductorRunner(EntryRunner):
    """Calls take turns: each uses the whole device."""

    sampler: GpuSampler | None

    def __init__(self, bundle: Bundle, entry: Entry, threads: int | None) -> None:
        manifest = bundle.manifest
        device = manifest.device
        path = bundle.path / entry.plan
        self._plan = plan = Plan.model_validate_json(path.read_bytes())
        self._entry = entry
        self._decoding = manifest.decoding
        self._tf32 = manifest.tf32
        self._turn = threading.Lock()
        self._threads = threads or min(torch.get_num_threads(), usable_cores() or torch.get_num_threads())
        self._process = os.getpid()
        on_gpu = device == CUDA
        self._device = torch.device(device, 0) if on_gpu else torch.device(device)
        self._stream = torch.cuda.Stream(self._device) if on_gpu else None  # type: ignore[no-untyped-call]
        self.device = f"{torch.cuda.get_device_name(0) if on_gpu else device} (AOTInductor, {LIBRARY})"
        self.sampler = load_sampler(bundle, entry) if on_gpu else None
        self._graphs = CudaGraphCache(self._device) if on_gpu and not plan.waits_for_the_device else None
        # A value is freed after its last use, so that memory does not grow with depth.
        last_uses = {name: call for call in plan.calls for name in (*call.outputs, *call.inputs)}
        self._spent = [
            [name for name in {*call.inputs, *call.outputs} - {*plan.outputs} if last_uses[name] is call]
            for call in plan.calls
        ]
        packages = {name for call in plan.calls for name in (call.package, call.step_package) if name}
        weights = bundle.path / WEIGHTS
        with self._using_the_device():
            self._packages = {name: _load(path.with_name(name)) for name in packages}
            self._weights = {name: _read(weights, x).to(self._device) for name, x in plan.weights.items()}

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        return self._run(inputs, self._plan.outputs, {})

    def run_for(self, inputs: Tensors, outputs: Collection[str]) -> dict[str, np.ndarray]:
        return self._run(inputs, outputs, {})

    def zeros(self, name: str, shape: tuple[int, ...]) -> Tensor:
        with self._using_the_device():
            return torch.zeros(shape, dtype=getattr(torch, self._plan.inputs[name]), device=self._device)

    def copy_caches(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        with self._using_the_device():
            super().copy_caches(targets, sources)

    def hold(self, name: str, values: np.ndarray) -> Tensor:
        with self._using_the_device():
            return torch.tensor(values, dtype=getattr(torch, self._plan.inputs[name]), device=self._device)

    def bind(self, caches: Sequence[BoundCache]) -> Step:
        held = {cache.past: cache.buffer for cache in caches}
        places = cache_key((x.data_ptr(), x.shape) for x in held.values())
        return lambda inputs: self._run(
            inputs, step_outputs(self._entry, self._decoding, inputs), held, places
        )

    def _run(
        self, inputs: Tensors, wanted: Collection[str], caches: dict[str, Tensor], places: str = ""
    ) -> dict[str, np.ndarray]:
        key = places, *wanted, *((name, x.shape) for name, x in inputs.items())
        graphs = self._graphs
        with self._turn:
            # A replay depends on neither precision nor threads, and setting those is slow.
            if graphs and self._stream and (captured := graphs.get(key)):
                captured.transfer.write(inputs)
                with torch.cuda.stream(self._stream), torch.inference_mode():
                    captured.graph.replay()
                self._stream.synchronize()
                return captured.transfer.copy_of_results()
        with self._using_the_device():
            if self._stream is None:  # pragma: no cover (it needs real packages, and is no GPU's path)
                values = self._compute(
                    {name: torch.tensor(x, device=CPU) for name, x in inputs.items()} | caches
                )
                return {name: values[name].numpy() for name in wanted}
            staging = Staging(self._entry, inputs, wanted)
            transfer = Transfer(
                staging, Blocks.allocate(staging.host_bytes, staging.upload_bytes, self._device)
            )
            transfer.write(inputs)
            meter = MemoryMeter() if graphs and graphs.wants(key) else None
            self._enqueue(transfer, caches, meter)
            self._stream.synchronize()
            if graphs and meter:
                graphs.capture(key, staging, lambda shared: self._enqueue(shared, caches), meter.peak)
            return transfer.copy_of_results()

    def _enqueue(
        self, transfer: Transfer, caches: dict[str, Tensor], meter: MemoryMeter | None = None
    ) -> None:
        transfer.upload()
        values = self._compute(transfer.inputs | caches, meter)
        if self.sampler and DRAWS in values:
            logits = values["logits"].contiguous()
            weights = torch.empty(scratch_shape(*logits.shape), dtype=torch.int64, device=self._device)
            values[CHOSEN] = torch.empty(len(logits), dtype=torch.int64, device=self._device)
            addresses = Addresses(*(x.data_ptr() for x in (logits, values[DRAWS], weights, values[CHOSEN])))
            self.sampler.enqueue(torch.cuda.current_stream().cuda_stream, addresses, *logits.shape)
        if meter:
            meter.mark()
        transfer.download(values)

    def _compute(self, inputs: dict[str, Tensor], meter: MemoryMeter | None = None) -> dict[str, Tensor]:
        is_step = TOKENS in inputs and inputs[TOKENS].shape[1] == 1
        values = self._weights | inputs
        for call, spent in zip(self._plan.calls, self._spent, strict=True):
            package = self._packages[call.step_package if is_step and call.step_package else call.package]
            values.update(zip(call.outputs, package.run([values[name] for name in call.inputs]), strict=True))
            for name in spent:
                del values[name]
            if meter:
                meter.mark()
        return values

    @contextmanager
    def _using_the_device(self) -> Iterator[None]:
        """The process's own settings for PyTorch must not change the results, and are put back."""
        kind = self._device.type
        with self._turn, PRECISIONS[kind].using(self._tf32), ExitStack() as stack:
            # OpenMP would wait for ever for the threads that a forked child lacks.
            wanted = self._threads if os.getpid() == self._process else 1
            if wanted != (threads := torch.get_num_threads()):
                stack.callback(torch.set_num_threads, threads)
                torch.set_num_threads(wanted)
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if self._stream:
                stack.enter_context(torch.cuda.stream(self._stream))
            stack.enter_context(torch.inference_mode())
            try:
                yield
            except RuntimeError as error:
                _raise_if_out_of_memory(error)
                raise


def _raise_if_out_of_memory(error: RuntimeError) -> None:
    """An exception loses its type on the way out of a package, and in PyTorch 2.11 its message too."""
    message = str(error).partition("\n")[0]  # a C++ backtrace follows
    if is_lack_of_memory(error):
        raise MachineError(message, LESS_MEMORY) from None
    if message.startswith("run_func_(") and "API call failed" in message:
        cause = f"a compiled package failed, and {LIBRARY} has written the cause to stderr"
        raise MachineError(cause, f"if that is a lack of memory, {LESS_MEMORY}") from error


def _load(path: Path) -> Any:
    try:
        # For one thread, as only then can a CUDA graph record it.
        return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1)
    except RuntimeError as error:
        raise MachineError(
            f"{LIBRARY} cannot load {path}: {str(error).splitlines()[0]}",
            "run `blockc build` on this machine; the folder for temporary files must allow programs to run",
        ) from None


def _read(path: Path, weight: StoredWeight) -> Tensor:
    tensor = torch.empty(weight.shape, dtype=getattr(torch, weight.dtype), device="cpu")
    with path.open("rb") as file:
        file.seek(weight.offset)
        file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor
