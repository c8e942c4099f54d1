"""The ways in which a bundle is run for its check."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import onnx_ir

from blockc.check.hosts import host_for
from blockc.check.judge import Run, Setup
from blockc.check.probes import STEPPED
from blockc.check.sublayers import judge_sublayers
from blockc.engines import DEVICE_PASSES, GraphRunner, Runner
from blockc.runtime.bundle import Bundle
from blockc.runtime.cache import Stepped
from blockc.runtime.engine import Engine
from blockc.runtime.start import start_runner

_REPORT_IT = (
    "this is a fault in blockc or the runtime, not in the spec; --no-fuse or another --target may avoid it"
)


def graph_setups(bundle: Bundle, twins: Mapping[str, onnx_ir.Model]) -> list[Setup]:
    """On the CPU: any twins in fp32 and then the saved graphs, each whole and then on a cache."""
    manifest = bundle.manifest

    def setup(precision: str, stepped: bool) -> Setup:
        host = host_for(bundle, stepped, twins if precision == "fp32" else None)
        return Setup(
            precision,
            partial(host, []),
            on_cache=stepped,
            probes=STEPPED if stepped else None,
            ways=partial(_ways, bundle, stepped),
            sublayers=lambda expected, _: judge_sublayers(host, manifest, stepped, expected, precision),
            routers=manifest.routers,
            remedy=_REPORT_IT,
        )

    return [
        setup(precision, stepped)
        for precision in dict.fromkeys(["fp32", manifest.dtype])
        for stepped in ((False, True) if manifest.decoding else (False,))
    ]


def device_setup(bundle: Bundle) -> Setup:
    stepped = bundle.manifest.decoding is not None
    return Setup(
        bundle.manifest.precision,
        partial(start_runner, bundle),
        on_cache=stepped,
        ways=lambda runner: _ways(bundle, stepped, runner) * DEVICE_PASSES,
        on_device=True,
        routers=bundle.manifest.routers,
        remedy=_REPORT_IT,
    )


def _ways(bundle: Bundle, stepped: bool, runner: Runner) -> list[Run]:
    graph = cast(GraphRunner, runner)
    if stepped:
        return [Stepped(graph, bundle.manifest, in_pieces=True).run]
    if bundle.manifest.decoding or not runner.groups_rows:
        return [runner.run]
    # Users run the graph both bare and through `Engine`, which regroups rows.
    engine = Engine(bundle, graph)
    return [runner.run, lambda inputs: engine.run(**inputs)]
