"""The `inductor` runner's CUDA path, on a stand-in for `torch.cuda`. No package is compiled."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import blockc
from blockc import MachineError
from blockc.backends.inductor import cuda_graphs, grouped
from blockc.backends.inductor import runner as session
from blockc.backends.runner import DEVICE_PASSES
from blockc.runtime.loading import start_engine
from tests.stand_ins.machine import use_gpu
from tests.support import assert_close, states

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("gpu")]

INDUCTOR = {"target": "inductor", "device": "cuda", "dtype": "fp32"}


@pytest.fixture
def bundle(write_spec):
    return blockc.compile(write_spec(layers=1), **INDUCTOR)


def unused_engine(bundle):
    return start_engine(bundle)


def is_replayed(engine, torch_cuda, rows, length):
    x = states(rows, length, 32)
    first = engine.run(hidden_states=x)
    for _ in range(DEVICE_PASSES):
        torch_cuda.calls.clear()
        np.testing.assert_equal(engine.run(hidden_states=x), first)
    return torch_cuda.calls == {"replay": 1, "synchronize": 1}


def test_the_graphs_pool_has_a_bound(bundle, torch_cuda):
    limit = 2**15
    torch_cuda.total_memory = limit / cuda_graphs.POOL_SHARE
    torch_cuda.pool_bytes.clear()
    engine = unused_engine(bundle)
    assert not is_replayed(engine, torch_cuda, 8, 48)  # its activations alone are over the limit
    replayed = [is_replayed(engine, torch_cuda, rows, 16) for rows in range(1, 9)]
    assert (replayed[0], replayed[-1]) == (True, False)
    assert len(torch_cuda.pool_bytes) == 1
    assert limit / 2 < torch_cuda.pool_bytes.total() <= limit


def test_a_large_transfer_gets_no_graph(bundle, torch_cuda, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_TRANSFER_BYTES", 2**14)
    engine = unused_engine(bundle)
    assert is_replayed(engine, torch_cuda, 1, 16)
    assert not is_replayed(engine, torch_cuda, 8, 48)
    monkeypatch.setattr(session, "MemoryMeter", lambda: pytest.fail("a refused shape was measured again"))
    assert not is_replayed(engine, torch_cuda, 8, 48)


def wait_for_the_device(capture):
    capture.invalidate()


def run_out_of_memory(capture):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("mishap", [wait_for_the_device, run_out_of_memory])
def test_a_failed_capture_leaves_pytorch_usable(bundle, torch_cuda, caplog, mishap):
    engine = unused_engine(bundle)
    assert is_replayed(engine, torch_cuda, 1, 16)
    torch_cuda.before_each_package = lambda: torch_cuda.capture and mishap(torch_cuda.capture)
    assert not is_replayed(engine, torch_cuda, 4, 16)
    assert not torch_cuda.pools_in_capture_mode
    assert not torch_cuda.generator_is_in_capture_mode
    assert caplog.text.count("no more CUDA graphs") == 1
    assert is_replayed(engine, torch_cuda, 1, 16)
    engine.close()
    gc.collect()
    assert not any(torch_cuda.pool_users.values())
    assert all(graph() for graph in torch_cuda.failed_graphs)


def test_tf32_never_reaches_another_engine(bundle, write_spec, torch_cuda):
    coarse = blockc.compile(write_spec(layers=1), "coarse", tf32=True, **INDUCTOR)
    engines = {"exact": unused_engine(bundle), "tf32": unused_engine(coarse)}
    products, thread, seen = torch.backends.cuda.matmul, threading.local(), set()
    before = products.fp32_precision

    def note_the_precision():
        time.sleep(0.002)  # lets the other thread in
        seen.add((thread.name, products.fp32_precision == "tf32"))

    def work(name):
        thread.name = name
        for _ in range(30):
            engines[name].run(hidden_states=states(1, 4, 32))

    torch_cuda.before_each_package = note_the_precision
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, engines))
    assert seen == {("exact", False), ("tf32", True)}
    assert products.fp32_precision == before


def test_engines_of_one_precision_do_not_wait_for_each_other(bundle, torch_cuda):
    engines, both = [unused_engine(bundle) for _ in range(2)], threading.Barrier(2)
    torch_cuda.before_each_package = lambda: both.wait(timeout=60)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda engine: engine.run(hidden_states=states(1, 4, 32)), engines)
    np.testing.assert_equal(first, second)


def test_the_processes_own_settings_do_not_apply_and_are_put_back(bundle, torch_cuda):
    products, threads, seen = torch.backends.cuda.matmul, torch.get_num_threads(), set()
    engine = start_engine(bundle, threads + 1)

    def settings():
        return products.fp32_precision, torch.get_num_threads(), torch.is_autocast_enabled("cuda")

    torch_cuda.before_each_package = lambda: seen.add(settings())
    before, products.fp32_precision = products.fp32_precision, "tf32"
    torch.set_autocast_enabled("cuda", True)
    try:
        engine.run(hidden_states=states(1, 4, 32))
        assert settings() == ("tf32", threads, True)
    finally:
        torch.set_autocast_enabled("cuda", False)
        products.fp32_precision = before
    assert seen == {("ieee", threads + 1, False)}


@pytest.mark.parametrize(
    ("message", "kind", "reported"),
    [
        ("CUDA out of memory. Tried to allocate 5.00 GiB.\nframe #0", MachineError, r"5.00 GiB.\n += help"),
        ("run_func_( container_handle_, ...) API call failed at x.cpp", MachineError, "lack of memory"),
        ("index out of bounds", RuntimeError, "index out of bounds"),
    ],
    ids=["torch 2.13", "torch 2.11", "another fault"],
)
def test_a_package_that_runs_out_of_memory_is_no_fault_in_blockc(bundle, torch_cuda, message, kind, reported):
    def fail():
        raise RuntimeError(message)

    engine, torch_cuda.before_each_package = unused_engine(bundle), fail
    with pytest.raises(kind, match=reported):
        engine.run(hidden_states=states(1, 4, 32))


def test_a_package_that_does_not_load_is_named(bundle, monkeypatch):
    monkeypatch.setattr(session, "torch", torch)
    package = next(bundle.path.glob("*.pt2"))
    with pytest.raises(MachineError, match=r"(?s)cannot load .*blockc build"):
        session._load(package)


def test_bf16_before_sm80_is_refused_by_name(write_spec):
    bundle = blockc.compile(write_spec(layers=1), target="inductor", dtype="bf16", graph_only=True)
    use_gpu((7, 5))
    with pytest.raises(MachineError, match=r"(?s)from SM80 on, and this one is SM75.*--dtype fp16"):
        blockc.compile(write_spec(), **INDUCTOR | {"dtype": "bf16"})
    with pytest.raises(MachineError, match="from SM80 on"):
        blockc.build(bundle)
    older = blockc.compile(write_spec(layers=1), **INDUCTOR | {"dtype": "fp16"})
    assert "no flash attention" in older.summary()


def test_the_grouped_kernel_gets_the_arguments_that_the_loop_does(monkeypatch):
    """PyTorch has that operator for the CPU too."""
    x, matrices = torch.randn(9, 16), torch.randn(3, 8, 16)
    ends = torch.tensor([4, 4, 9], dtype=torch.int32)
    expected = torch.cat([x[:4] @ matrices[0].T, x[4:] @ matrices[2].T])
    assert_close(grouped.grouped_product(x, matrices, ends), expected)
    monkeypatch.setattr(grouped, "has_grouped_kernel", lambda *_: True)
    assert_close(grouped.grouped_product(x, matrices, ends), expected)
