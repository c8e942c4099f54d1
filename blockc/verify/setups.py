"""The ways in which a bundle is run for its check."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir

from blockc.backends import backend_of
from blockc.backends.runner import DEVICE_PASSES, Runner, Tensors
from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import Manifest
from blockc.bundle.signature import ENCODE, FORWARD
from blockc.devices import CUDA
from blockc.errors import CheckError
from blockc.runtime.budget import rounds_activations
from blockc.runtime.engine import Engine
from blockc.runtime.loading import check_sampling, probing, start_engine
from blockc.verify.comparison import RunFailure, Setup
from blockc.verify.probes import STEPPED
from blockc.verify.runners import OnCpu
from blockc.verify.sublayers import judge_sublayers

_REPORT_IT = (
    "this is a fault in blockc or the runtime, not in the spec; --no-fuse or another --target may avoid it"
)


def precisions_of(manifest: Manifest) -> list[str]:
    """Those of the setups below."""
    target = backend_of(manifest.target).graphs_run_on
    graphs = manifest.for_graphs_on(target) if target else manifest
    return [graphs.graph_precision, manifest.precision]


def cpu_setups(bundle: Bundle, twins: Mapping[str, onnx_ir.Model]) -> Iterator[Setup]:
    """In fp32 and then in the graphs' own precision: first the export, and then the entries.

    Half precision hides wiring faults, so each such graph comes with a twin in fp32.
    """
    manifest = bundle.manifest
    if target := backend_of(manifest.target).graphs_run_on:
        yield from _kernel_setups(bundle)
        graphs = cpu_setups(Bundle(bundle.path, manifest.for_graphs_on(target)), twins)
        yield from (replace(each, is_engine=False) for each in graphs)
        return
    for precision in dict.fromkeys(["fp32", manifest.graph_precision]):
        exact = precision == "fp32"
        on_cpu = OnCpu(bundle, twins if exact else None, exact)
        exported = replace(on_cpu, bundle=Bundle(bundle.path, manifest.as_exported()))
        yield _setup(exported, precision, partial(on_cpu.runner, manifest.exports[FORWARD]))

        is_engine = _runs_its_graphs(bundle) and precision == manifest.graph_precision
        start = partial(start_engine, bundle) if is_engine else on_cpu.engine
        served = replace(_setup(on_cpu, precision, partial(_Served, start)), is_engine=is_engine)
        yield (
            replace(served, probes=STEPPED)
            if manifest.decoding
            else replace(served, variant="through the engine")
        )
        if manifest.head_alone:
            yield _head_alone(served, start)
        if ENCODE in manifest.exports:
            entries = manifest.entries | {ENCODE: manifest.exports[ENCODE]}
            other = replace(
                on_cpu, bundle=Bundle(bundle.path, manifest.model_copy(update={"entries": entries}))
            )
            setup = _setup(other, precision, partial(_Served, other.engine))
            yield replace(setup, probes=STEPPED, variant=f"after {entries[ENCODE].graph}")


def _kernel_setups(bundle: Bundle) -> Iterator[Setup]:
    """An engine that runs none of the graphs takes every probe itself: unrounded, and then as it is."""
    manifest = bundle.manifest
    for precision in dict.fromkeys(["fp32", manifest.precision]):
        on_cpu = OnCpu(bundle, exact=precision == "fp32")
        is_engine = precision == manifest.precision
        start = partial(start_engine, bundle) if is_engine else on_cpu.engine
        setup = _setup(on_cpu, precision, partial(_Served, start))
        yield (setup := replace(setup, is_engine=is_engine, variant=f"on `{manifest.target}`"))
        if manifest.head_alone:
            yield _head_alone(setup, start)


def device_setups(bundle: Bundle) -> Iterator[Setup]:
    """The real engine, unless `cpu_setups` has run it already."""
    manifest = bundle.manifest
    if _runs_its_graphs(bundle):
        return
    start = partial(start_engine, bundle)
    setup = Setup(
        manifest.precision,
        partial(_Served, start),
        on_cache=manifest.decoding is not None,
        passes=DEVICE_PASSES if manifest.device == CUDA else 1,
        is_engine=True,
        on_device=True,
        routers=manifest.routers,
        remedy=_REPORT_IT,
    )
    yield setup
    if manifest.head_alone:
        yield _head_alone(setup, start)


def best_engine(bundle: Bundle, can_run: bool) -> Engine:
    """The real engine if it can run here, and otherwise its graphs on the CPU."""
    return start_engine(bundle) if can_run else OnCpu(bundle).engine()


def _runs_its_graphs(bundle: Bundle) -> bool:
    """Whether the engine is the very runner that traces the saved graphs, with no plan to wait for."""
    backend = backend_of(bundle.manifest.target)
    return backend.can_trace and not backend.builds_plans


def _setup(on_cpu: OnCpu, precision: str, start: Callable[[], Runner]) -> Setup:
    manifest = on_cpu.bundle.manifest
    setup = Setup(
        precision, start, manifest.decoding is not None, routers=manifest.routers, remedy=_REPORT_IT
    )
    # Eight bits are too coarse to judge one stage by. The checks of the structure and the kernels decide.
    if rounds_activations(precision):
        return setup
    return replace(setup, sublayers=lambda expected, _: judge_sublayers(on_cpu, expected, precision))


def _head_alone(setup: Setup, start: Callable[[], Engine]) -> Setup:
    return replace(setup, start=partial(_Served, start, True), variant="for the head alone", sublayers=None)


class _Served:
    """An engine, called as a service calls it."""

    def __init__(self, start: Callable[[], Engine], head_alone: bool = False) -> None:
        engine = start()
        self.device = engine.device
        self._run = probing(engine, head_alone)
        self._unchecked: Engine | None = engine

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        try:
            results = dict(self._run(**inputs))
            if engine := self._unchecked:
                self._unchecked = None
                check_sampling(engine, in_steps=True)
            return results
        except CheckError as error:  # a result that is not finite, or a wrong token
            raise RunFailure(error.problems[0].cause) from None
