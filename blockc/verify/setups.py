"""The ways in which a bundle is run for its check."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import cast

import onnx_ir

from blockc.backends.runner import DEVICE_PASSES, GraphRunner, Runner, Tensors
from blockc.bundle.folder import GRAPH, Bundle
from blockc.devices import CUDA
from blockc.runtime.cache import Stepped
from blockc.runtime.engine import Engine
from blockc.runtime.start import start_runner
from blockc.verify.comparison import Run, Setup
from blockc.verify.expectation import Expectation
from blockc.verify.probes import STEPPED
from blockc.verify.runners import host_for
from blockc.verify.sublayers import Judged, judge_sublayers

_REPORT_IT = (
    "this is a fault in blockc or the runtime, not in the spec; --no-fuse or another --target may avoid it"
)


def graph_setups(bundle: Bundle, twins: Mapping[str, onnx_ir.Model]) -> list[Setup]:
    """On the CPU: any twins in fp32 and then the saved graphs, each whole and then on a cache."""
    manifest = bundle.manifest

    def setup(precision: str, is_served: bool) -> Setup:
        exact, stepped = precision == "fp32", is_served and manifest.decoding is not None
        host = host_for(bundle, is_served, twins if exact else None, exact)

        def sublayers(expected: Expectation, _: object) -> Iterator[Judged]:
            return judge_sublayers(host, manifest, stepped, expected, precision)

        return Setup(
            precision,
            partial(host, []),
            on_cache=stepped,
            variant=("for the head alone" if manifest.head_alone else "packed") if is_served else "",
            probes=STEPPED if stepped else None,
            ways=partial(_ways, bundle, is_served),
            # Rounding to int8 is too coarse to judge a stage by. The structure and the kernels decide.
            sublayers=None if precision == "int8" or (is_served and not stepped) else sublayers,
            routers=manifest.routers,
            remedy=_REPORT_IT,
        )

    return [
        setup(precision, is_served)
        for precision in dict.fromkeys(["fp32", manifest.graph_precision])
        for is_served in ((False,) if GRAPH in bundle.served_graphs else (False, True))
    ]


def device_setup(bundle: Bundle) -> Setup:
    stepped = bundle.manifest.decoding is not None
    passes = DEVICE_PASSES if bundle.manifest.device_kind == CUDA else 1
    return Setup(
        bundle.manifest.precision,
        partial(start_runner, bundle),
        on_cache=stepped,
        ways=lambda runner: _ways(bundle, stepped, runner) * passes,
        on_device=True,
        routers=bundle.manifest.routers,
        remedy=_REPORT_IT,
    )


def _ways(bundle: Bundle, is_served: bool, runner: Runner) -> list[Run]:
    graph, manifest = cast(GraphRunner, runner), bundle.manifest
    if is_served and manifest.decoding:
        return [Stepped(graph, manifest, in_pieces=True).run]
    if not is_served and (GRAPH not in bundle.served_graphs or not runner.groups_rows):
        return [runner.run]
    engine = Engine(bundle, graph)

    def whole(inputs: Tensors) -> Tensors:
        return engine.run(outputs=None, **inputs)

    if head := manifest.head_alone:
        return [whole, lambda inputs: {**whole(inputs), **engine.run(outputs=[head], **inputs)}]
    return [runner.run, whole]  # users run the graph both bare and through `Engine`, which regroups rows
