"""What a call costs each GPU runner once it has warmed up, counted on stand-ins. Nothing is timed."""

import gc

import numpy as np
import pytest

import blockc
from blockc import CheckError, MachineError
from blockc.backends.cuda import driver, sampler_compiler
from blockc.backends.cuda.graph_cache import GraphCache
from blockc.backends.cuda.sampler import GpuSampler
from blockc.backends.runner import DEVICE_PASSES
from blockc.backends.tensorrt import lowering, profiles
from blockc.runtime import cache_pool
from blockc.runtime.sampling import Draw
from tests.stand_ins.attention import splits_keys
from tests.stand_ins.driver import Status
from tests.support import DECODER, TOKENS, merged, needs_rtx, on_this_cpu

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("gpu")]

TARGETS = [
    pytest.param("tensorrt", marks=needs_rtx),
    pytest.param("tensorrt-rtx", marks=needs_rtx),
    "cuda",
    "inductor",
]
SMALL_DECODER = merged(DECODER, {"layers": 1})
PROMPTS = [[1, 5, 9], [7]]


@pytest.fixture
def costs(gpu, torch_cuda):
    """Calls a function, and gives all that it asked of the device."""

    def count(function):
        for counter in (gpu.calls, gpu.copied, torch_cuda.calls):
            counter.clear()
        function()
        found = gpu.calls + torch_cuda.calls
        names = {
            "allocations": ("cuMemAlloc", "cuMemHostAlloc", "cuMemFree", "cuMemsetD8", "allocate"),
            "launches": ("cuGraphLaunch", "replay"),
            "waits": ("cuStreamSynchronize", "synchronize"),
            "captures": ("cuStreamBeginCapture", "capture"),
        }
        totals = {name: sum(found.pop(x, 0) for x in own) for name, own in names.items()}
        others = {name for name in found if not name.startswith("cuCtx")}
        return totals | {"others": others, "down": gpu.copied["down"], "pageable": gpu.copied["pageable"]}

    return count


@pytest.mark.parametrize("target", TARGETS)
def test_a_step_is_one_graph_and_brings_back_only_ids(build, costs, target):
    spec = merged(SMALL_DECODER, {"embeddings": {"vocab": 1500}, "limits": {"batch": 32}})
    cache = build({"target": target, "device": "cuda"}, **spec).new_cache(32)
    for _ in range(DEVICE_PASSES):
        cache.choose([[3]] * 32, [Draw()] * 32)
    steady = {"allocations": 0, "launches": 1, "waits": 1, "captures": 0, "others": set(), "pageable": 0}
    for draw in (Draw(), Draw(0.8, 0, 0.9, 0.4)):
        assert costs(lambda draw=draw: cache.choose([[4]] * 32, [draw] * 32)) == steady | {"down": 32 * 8}


@pytest.mark.parametrize("target", TARGETS)
def test_only_the_outputs_that_are_asked_for_come_back(build, costs, target):
    engine = build({"target": target, "device": "cuda"}, **TOKENS, layers=1)
    ids = np.ones((8, 48), int)
    for _ in range(DEVICE_PASSES):
        found = costs(lambda: engine.run(input_ids=ids, outputs=["sentence_embedding"]))
        assert (found["down"], found["pageable"], found["waits"]) == (8 * 32 * 4, 0, 1)


@pytest.mark.parametrize("target", [TARGETS[0], *TARGETS[2:]])
def test_a_later_generation_finds_its_cache_and_its_graphs(build, costs, target):
    engine = build({"target": target, "device": "cuda"}, **SMALL_DECODER)
    for _ in range(DEVICE_PASSES):
        engine.generate(PROMPTS, 5)
    found = costs(lambda: engine.generate([[4, 4, 2], [8]], 9))
    assert (found["allocations"], found["captures"]) == (0, 0)
    assert found["launches"] >= 8


@pytest.mark.parametrize("target", [TARGETS[0], *TARGETS[2:]])
def test_seeded_sampling_gives_the_hosts_tokens(build, target):
    engine = build({"target": target, "device": "cuda", "dtype": "fp32"}, **SMALL_DECODER)
    oracle = build({"target": "cpu", "output": "oracle"}, **SMALL_DECODER)
    for sampling in ({"temperature": 1.0}, {"temperature": 0.8, "top_k": 9, "top_p": 0.9}):
        assert engine.generate(PROMPTS, 8, seed=3, **sampling) == oracle.generate(
            PROMPTS, 8, seed=3, **sampling
        )


def test_a_wrong_sampler_fails_the_check_and_the_load(write_spec, monkeypatch):
    bundle = blockc.compile(write_spec(**SMALL_DECODER), target="cuda")
    enqueue = GpuSampler.enqueue
    monkeypatch.setattr(GpuSampler, "enqueue", lambda *x: enqueue(*x[:-1], x[-1] - 1))
    for action in (
        lambda: blockc.load(bundle),
        lambda: blockc.compile(write_spec(**SMALL_DECODER), target="cuda"),
    ):
        with pytest.raises(CheckError, match="where the host chooses"):
            action()


def test_without_triton_the_host_chooses_and_says_so(write_spec, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(sampler_compiler, "find_spec", lambda name: None)
        bundle = blockc.compile(write_spec(**SMALL_DECODER), target="cuda")
    assert "tokens are chosen on the host" in bundle.summary()
    caplog.clear()
    on_the_host = blockc.load(bundle).generate(PROMPTS, 6, temperature=1, seed=0)
    assert "tokens are chosen on the host" in caplog.text
    built = blockc.build(bundle)
    assert "on the host" not in built.summary()
    assert blockc.load(built).generate(PROMPTS, 6, temperature=1, seed=0) == on_the_host


def test_what_an_earlier_user_left_in_a_cache_changes_nothing(build):
    engine = build({"target": "cuda"}, **SMALL_DECODER)
    expected = on_this_cpu(engine.bundle).new_cache(2).extend(PROMPTS)
    engine.generate([[9] * 40] * 8, 8)
    np.testing.assert_equal(engine.new_cache(2).extend(PROMPTS), expected)


@pytest.mark.parametrize("call", [lambda x: x.generate(PROMPTS, 2), lambda x: x.run(input_ids=[[1, 5]])])
def test_a_cache_that_holds_nan_is_not_used_again(build, gpu, call):
    engine = blockc.load(build({"target": "cuda"}, **SMALL_DECODER).bundle)
    cache = engine.new_cache(8)
    for each in cache._caches:
        memory = gpu.memory(each.buffer.address, each.buffer.nbytes, "a cache")
        memory[:] = b"\xff" * len(memory)
    del cache
    with pytest.raises(CheckError):
        call(engine)
    gc.collect()
    assert engine.generate(PROMPTS, 4) == on_this_cpu(engine.bundle).generate(PROMPTS, 4)


def test_idle_caches_are_few_and_give_way_when_memory_is_short(build, gpu, monkeypatch):
    engine = build({"target": "cuda"}, **SMALL_DECODER)
    caches = [engine.new_cache(1) for _ in range(10)]
    gpu.calls.clear()
    del caches
    assert gpu.calls["cuMemFree"] == 2 * (10 - cache_pool.MAX_IDLE)
    monkeypatch.setattr(cache_pool, "_MIN_CAPACITY", 1)
    gpu.calls.clear()
    gpu.failures["cuMemAlloc"] = Status.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(MachineError, match="OUT_OF_MEMORY"):
        engine.new_cache(1, capacity=4)
    assert gpu.calls["cuMemFree"] == 2 * cache_pool.MAX_IDLE


@pytest.mark.parametrize("attention", [{"kv_heads": 4}, {"kv_heads": 1}, {"kv_heads": 4, "window": 5}])
def test_flash_attention_splits_the_cache_of_every_head_layout(build, attention):
    spec = merged(SMALL_DECODER, {"block": {"attention": attention}})
    cache = build({"target": "inductor", "device": "cuda"}, **spec).new_cache(2)
    cache.extend([[1] * 9, [2]])
    splits_keys.clear()
    cache.extend([[1], [2]])
    assert list(splits_keys) == [True]


@needs_rtx
def test_a_row_that_outgrows_the_steps_profile_goes_on(build, gpu, monkeypatch):
    for module in (lowering, profiles):
        monkeypatch.setattr(module, "MAX_STEP_KEYS", 512)
    spec = merged(SMALL_DECODER, {"limits": {"sequence": 600, "batch": 2}})
    engine = build({"target": "tensorrt", "dtype": "fp32"}, **spec)
    oracle = build({"target": "cpu", "output": "oracle"}, **spec)
    gpu.calls.clear()
    prompts = [list(range(34)) * 15]
    assert engine.generate(prompts, 8) == oracle.generate(prompts, 8)
    assert gpu.calls["profile 1"]
    assert gpu.calls["profile 0"] > 1


def test_steps_keep_their_graph_as_rows_end(build, costs):
    cache = build({"target": "cuda"}, **SMALL_DECODER).new_cache(4)
    for _ in range(DEVICE_PASSES):
        cache.choose([[3]] * 4, [Draw()] * 4)
    for row in (0, 3):
        cache.clear(row)
    assert costs(lambda: cache.choose([[], [3], [3], []], [Draw()] * 4))["launches"] == 1
    assert cache.lengths == [0, DEVICE_PASSES + 1, DEVICE_PASSES + 1, 0]


def test_a_step_that_never_samples_fails_the_check(write_spec, monkeypatch):
    enqueue = GpuSampler.enqueue

    def only_outside_steps(sampler, stream, *others):
        if stream == int(driver._DEFAULT_STREAM):
            enqueue(sampler, stream, *others)

    monkeypatch.setattr(GpuSampler, "enqueue", only_outside_steps)
    with pytest.raises(CheckError, match="a step chooses the token"):
        blockc.compile(write_spec(**SMALL_DECODER), target="cuda")


def test_a_step_that_lacks_memory_takes_that_of_idle_caches(build):
    engine = build({"target": "cuda"}, **SMALL_DECODER)
    cache, idle = engine.new_cache(1), engine.new_cache(1)
    del idle
    step = engine.decoder.runner.bind

    def bind(caches):
        def short_of_memory(inputs):
            if engine.decoder._pool._idle:
                raise MachineError("out of memory")
            return step(caches)(inputs)

        return short_of_memory

    engine.decoder.runner.bind = bind
    assert cache.extend([[1, 2]]).any()
    del engine.decoder.runner.bind


def test_graphs_that_are_no_longer_used_make_room():
    graphs = GraphCache(capacity=1, repeats=1)
    graphs.keep("old", 1)
    for _ in range(20):
        graphs.get("new")
    assert graphs.is_worth_keeping("new")


def test_build_says_where_older_figures_were_measured(write_spec):
    bundle = blockc.compile(
        write_spec(**TOKENS, layers=1), target="inductor", device="cuda", quantize="int8", graph_only=True
    )
    assert "measured at compile time" not in bundle.summary()
    assert f"measured at compile time, on {bundle.manifest.check.device}" in blockc.build(bundle).summary()
