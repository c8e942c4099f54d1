"""The pool of threads: no result depends on it, and it shares a process and a machine."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockc
from blockc.backends.native import runner, thread_pool, waves, work_sharing
from blockc.backends.native.codegen import jit
from tests.support import DECODER, TOKENS, merged

LONG = {"width": 80, "limits": {"batch": 40, "sequence": 200}, "positions": {"kind": "rotary"}}
CLASSIFIER = merged(TOKENS | {"positions": {}}, LONG | {"head": {"pool": "last"}})
EXPERTS = {"block": {"ffn": {"experts": {"count": 4, "top_k": 2}}}}


def ragged(rows=40):
    random = np.random.default_rng(0)
    mask = np.arange(200) < random.choice([0, 1, 7, 60, 200], (rows, 1))
    return {"input_ids": random.integers(50, size=mask.shape), "attention_mask": mask.astype(int)}


@pytest.mark.parametrize(
    ("changes", "options"),
    [({}, {}), (EXPERTS, {}), ({}, {"dtype": "bf16"}), ({}, {"quantize": "int8"})],
    ids=["fp32", "experts", "bf16", "int8"],
)
def test_a_row_gives_the_same_bits_whatever_its_neighbours_and_the_threads(write_spec, changes, options):
    bundle = blockc.compile(write_spec(**merged(CLASSIFIER, changes)), **options)
    inputs = ragged()
    assert inputs["attention_mask"].sum() > 5 * waves.TOKENS_PER_THREAD
    alone = blockc.load(bundle, threads=1)
    rows = [alone.run(**{name: x[row, None] for name, x in inputs.items()}) for row in range(40)]
    expected = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    for threads in (1, 2, 3, 16):
        engine = blockc.load(bundle, threads=threads)
        np.testing.assert_equal(engine.run(**inputs), expected)
        pooled = engine.run(**inputs, outputs=["sentence_embedding"])["sentence_embedding"]
        np.testing.assert_equal(pooled, expected["sentence_embedding"])


@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "max_loss": 9}], ids=["fp32", "int4"])
def test_a_prompt_gives_the_same_bits_whole_and_a_token_at_a_time(build, options):
    engine = build(options, **merged(DECODER, LONG))
    ids = np.random.default_rng(0).integers(50, size=150).tolist()
    cache = engine.new_cache(3)
    for token in ids:
        stepped = cache.extend([[3], [token], [4]])
    np.testing.assert_equal(stepped[1], engine.new_cache().extend([ids])[0])


def test_what_an_earlier_call_left_in_memory_changes_nothing(build):
    engine = build({"dtype": "bf16"}, **merged(DECODER, LONG))
    cache = engine.new_cache(2)
    expected = cache.extend([[1, 5, 9], [7]])
    for row in (0, 1):
        cache.clear(row)
    (workspace,) = engine.decoder.runner._idle
    for memory in (*workspace._memory, workspace._scratch, *(each.buffer for each in cache._caches)):
        memory[...] = 0xFF  # NaN in every type
    np.testing.assert_equal(cache.extend([[1, 5, 9], [7]]), expected)


def test_a_cache_holds_no_memory_but_its_own(build):
    buffers = [each.buffer for each in build(**DECODER).new_cache(2, 8)._caches]
    block = buffers[0]
    while isinstance(block.base, np.ndarray):
        block = block.base
    assert block.nbytes <= sum(x.nbytes for x in buffers) + 1


def test_concurrent_calls_and_generations(build):
    encoder = build({"output": "encoder"}, **CLASSIFIER)
    decoder = build(**DECODER)
    calls = [
        lambda: encoder.run(**ragged(6)),
        lambda: decoder.generate([[1, 2], [3]], 20, temperature=1, seed=0),
    ]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_equal(list(threads.map(lambda call: call(), calls * 60)), expected * 60)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_threads_of_its_own(write_spec):
    engine = blockc.load(blockc.compile(write_spec(**CLASSIFIER)), threads=3)
    expected = engine.run(**ragged())["sentence_embedding"]
    if not (child := os.fork()):
        is_same = np.array_equal(engine.run(**ragged())["sentence_embedding"], expected)
        os._exit(0 if is_same and threading.active_count() == 3 else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_threads_end_with_their_engine(write_spec):
    bundle = blockc.compile(write_spec())
    before = set(threading.enumerate())
    engine = blockc.load(bundle, threads=5)
    workers = set(threading.enumerate()) - before
    assert len(workers) == 4
    engine.close()
    gc.collect()
    for worker in workers:
        worker.join(30)
        assert not worker.is_alive()


def test_ctrl_c_ends_a_call_between_two_kernels(write_spec, monkeypatch):
    bundle = blockc.compile(write_spec(**CLASSIFIER))
    expected = blockc.load(bundle).run(**ragged(2))
    monkeypatch.setattr(work_sharing, "_SLICE_CYCLES", 0)
    monkeypatch.setattr(
        thread_pool, "compiled", lambda key, *others: jit.compiled((key, "short slices"), *others)
    )
    engine = blockc.load(bundle, threads=2)
    own: runner.NativeRunner = engine.model.runner
    lead, reached = own.schedule._pool._lead, []

    def interrupted(*arguments):
        reached.append(lead(*arguments))
        if len(reached) == 3:
            signal.raise_signal(signal.SIGINT)
        return reached[-1]

    own.schedule._pool._lead = interrupted
    with pytest.raises(KeyboardInterrupt):
        engine.run(**ragged(2))
    assert reached == [1, 2, 3]
    assert not own.schedule._pool._boards[os.getpid()][work_sharing.HAS_LEADER]
    np.testing.assert_equal(engine.run(**ragged(2)), expected)
