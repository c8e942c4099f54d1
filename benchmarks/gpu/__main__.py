"""Builds every engine, checks its outputs against transformers in fp32, and times them in turn."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.gpu.contenders import COMPILED, EAGER, EXPORTED, ORACLE
from benchmarks.gpu.measuring import Worker, limits
from benchmarks.gpu.workloads import DTYPES, Workload, config_of, least_work, save_model, workloads
from blockc import MachineError
from blockc.backends import BACKENDS
from blockc.runtime.budget import allowance

# Of the time allowed, what building may take. Timing needs the rest.
_SHARE_FOR_BUILDING = 0.8

GPU_TARGETS = [name for name, backend in BACKENDS.items() if "cuda" in backend.devices]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument(
        "--engines", nargs="+", choices=[*GPU_TARGETS, COMPILED, *EXPORTED], help="Eager always runs."
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="Tiny sizes, which show only that it works.")
    parser.add_argument("--minutes", type=float, default=7.5, help="What is not ready by then is left out.")
    return parser.parse_args()


def engines(named: list[str] | None, device: str) -> Iterator[str]:
    every = [
        name for name in (*GPU_TARGETS, *EXPORTED) if device in BACKENDS[EXPORTED.get(name, name)].devices
    ]
    for name in named or [*every, COMPILED]:
        try:
            if name != COMPILED:
                BACKENDS[EXPORTED.get(name, name)].require_builder(device)
            yield name
        except MachineError as error:
            if named:
                raise SystemExit(f"{name}: {error}") from None
            print(f"{name} cannot run here: {error.problems[0].cause}")


def shares(name: str, loads: list[Workload]) -> list[list[Workload]]:
    """The workloads of each process. A peer that is built anew for each gets a process for each."""
    if name in EXPORTED:
        return [[each] for each in loads if not each.steps]
    return [[each] for each in loads] if name == COMPILED else [loads]


def error_of(found: np.ndarray, truth: np.ndarray) -> float:
    """Of the worst row."""
    return float((np.linalg.norm(found - truth, axis=1) / np.linalg.norm(truth, axis=1)).max())


def report(
    workload: Workload, seconds: dict[str, float], errors: dict[str, float], least: tuple[float, float]
) -> None:
    """`least` is the seconds that the call's FLOPs, and that its bytes, take at the measured rates."""
    columns = f"{'ms':>9}{'x eager':>9}{'x compile':>11}{'compute':>9}{'bandwidth':>11}{'error':>9}"
    print(f"\n{workload.name:<22}{columns}")
    for name, own in seconds.items():
        eager, compiled = (
            f"{seconds[peer] / own:.2f}" if peer in seconds else "-" for peer in (EAGER, COMPILED)
        )
        shares = f"{least[0] / own:>9.0%}{least[1] / own:>11.0%}"
        print(
            f"  {name:<20}{own * 1e3:>9.3f}{eager:>9}{compiled:>11}{shares}{errors[name]:>9.1e}", flush=True
        )


def main() -> None:
    began, options = time.monotonic(), arguments()
    device, small, allowed = options.device, options.small, 60 * options.minutes
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU. To see that the benchmark works, add: --device cpu --small")
    transformers.logging.disable_progress_bar()
    names, (flops, bandwidth) = [ORACLE, EAGER, *engines(options.engines, device)], limits(device, small)
    if not options.engines and not set(names) & set(GPU_TARGETS):
        raise SystemExit("none of blockc's targets can run here")
    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(
        f"{card}, torch {torch.__version__}: {flops / 1e12:.3g} TFLOP/s, {bandwidth / 1e9:.0f} GB/s",
        flush=True,
    )
    chosen, faults = [each for each in workloads(small) if each.model in options.models], list[str]()

    def fault(message: str) -> None:
        """At once, so that a run which is cut off has said it."""
        faults.append(message.partition("\n")[0])
        print(message, flush=True)

    turns = multiprocessing.get_context("spawn").Semaphore(os.cpu_count() or 1)
    with ExitStack() as stack:
        folder, workers = Path(stack.enter_context(tempfile.TemporaryDirectory())), list[Worker]()
        for model in options.models:
            save_model(model, small, device, folder / model)
            loads = [each for each in chosen if each.model == model]
            for name in names:
                for own in shares(name, loads):
                    workers.append(Worker(name, own, folder / model, device, turns))
                    stack.callback(workers[-1].stop)
        results: dict[str, dict[str, tuple[Worker, np.ndarray]]] = {each.name: {} for each in chosen}
        for worker in workers:
            try:
                for label, found in worker.receive(began + _SHARE_FOR_BUILDING * allowed).items():
                    results[label][worker.name] = worker, found
            except RuntimeError as error:
                worker.stop()
                fault(f"{worker.name} did not run {', '.join(x.name for x in worker.loads)}: {error}")
        for workload in (each for each in chosen if {ORACLE, EAGER} <= results[each.name].keys()):
            truth, ready = results[workload.name].pop(ORACLE)[1], results[workload.name]
            errors = {name: error_of(found, truth) for name, (_, found) in ready.items()}
            # As in blockc's own check, a multiple of what rounding costs a plain implementation.
            wrong = [name for name, error in errors.items() if not error <= allowance(errors[EAGER])]
            for name in wrong:
                fault(f"{name} is WRONG on {workload.name}: its error is {errors[name]:.1e}")
            seconds = {}
            for name in (name for name in ready if name not in wrong):
                try:
                    seconds[name] = ready[name][0].time(workload, began + allowed)
                except (RuntimeError, OSError) as error:
                    ready[name][0].stop()
                    fault(f"{name} was not timed on {workload.name}: {error}")
            work = least_work(workload, config_of(workload.model, small))
            report(workload, seconds, errors, (work[0] / flops, work[1] / bandwidth))
    print(f"\n{time.monotonic() - began:.0f} s in all")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
