"""Runs a `cuda` bundle on ONNX Runtime's real CUDA provider, for a test that has no stand-ins itself."""

import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache

import pytest

from tests.stand_ins import libraries

_H100 = (9, 0)


def assert_cuda_provider_runs(bundle):
    """It places every node of every graph, and its host code accepts the bundle's probes."""
    if reason := libraries.why_unavailable():
        pytest.skip(reason)
    try:
        _process().submit(_run, bundle.path.absolute()).result()
    except BrokenExecutor:
        _process.cache_clear()  # so that later tests get a new one
        raise


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _start():
    libraries.load()
    from tests.stand_ins import machine

    machine.install()


def _run(path):
    from tests.stand_ins.driver import DRIVER
    from tests.stand_ins.machine import stand_in_machine, use_gpu

    with stand_in_machine():
        use_gpu(_H100)
        _replay_every_graph(path)
    DRIVER.verify()


def _replay_every_graph(path):
    import blockc
    from blockc.backends.onnxruntime import cuda_runner
    from blockc.bundle.signature import FORWARD
    from blockc.runtime.replay import replay

    bundle = blockc.load(path).bundle  # on a device that is new to it, this replays every probe
    export = cuda_runner.CudaRunner(bundle, bundle.manifest.exports[FORWARD])
    replay(lambda **inputs: export.run(inputs), bundle, everything=False)
