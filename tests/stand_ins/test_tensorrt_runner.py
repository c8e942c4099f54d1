"""The real TensorRT runner and driver, on stand-ins. These test the host's logic, and no GPU's numbers."""

import gc
import inspect
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockc
from blockc import InputError, MachineError
from blockc.backends.cuda import driver
from blockc.backends.cuda.dlpack import DL_CUDA, DeviceArray
from blockc.backends.cuda.graph_cache import GraphCache
from blockc.backends.runner import DEVICE_PASSES
from blockc.backends.tensorrt import runner as trt_runner
from blockc.backends.tensorrt.runner import LoadedPlan
from blockc.runtime.loading import start_engine
from tests.stand_ins.driver import Status, Violation
from tests.stand_ins.machine import use_gpu
from tests.support import DECODER, MASK, TOKENS, contents, merged, on_this_cpu, states

real = pytest.importorskip("tensorrt_rtx_bindings", reason="tensorrt-rtx is not installed")
from tests.stand_ins import tensorrt  # noqa: E402

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("gpu")]

TENSORRT = {"target": "tensorrt", "dtype": "fp32"}
# A row of its cache is 47 * 6 * 4 bytes, so no row but the first is aligned.
ODD_DECODER = merged(
    DECODER,
    {"layers": 1, "limits": {"sequence": 47}, "block": {"attention": {"kv_heads": 1, "head_size": 6}}},
)
PATCHES = {"patches": {"image": 8, "size": 2}, "limits": {"sequence": None}}
PROMPTS = [[1, 5, 9], [7], [3, 3]]


def assert_runs_like_the_interpreter(engine):
    """A shape recurs until it is replayed. Then others outgrow its scratch memory, and all its buffers."""
    oracle, random = on_this_cpu(engine.bundle), np.random.default_rng(0)
    recurring = [[12] * 4] * 5
    for lengths in [[48], [16] * 8, *recurring, [48, 16, *[8] * 6], *recurring, [48] * 8, *recurring]:
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(int)
        inputs = {"input_ids": random.integers(50, size=mask.shape), "attention_mask": mask}
        np.testing.assert_equal(engine.run(**inputs), oracle.run(**inputs))


def assert_generates_like_the_interpreter(engine):
    """Two caches of one shape take turns, and the first row ends early."""
    oracle = on_this_cpu(engine.bundle)
    pairs = [(engine.new_cache(3), oracle.new_cache(3)) for _ in range(2)]
    for step, tokens in enumerate([PROMPTS, *[[[4], [5], [6]]] * 5, *[[[], [2], [8]]] * 5]):
        for number, (ours, theirs) in enumerate(pairs):
            shifted = [[token + number + step for token in row] for row in tokens]
            np.testing.assert_equal(ours.extend(shifted), theirs.extend(shifted))


def on_device(array):
    return driver.find_gpu().upload(array)


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt-rtx"])
def test_replayed_and_growing_shapes(build, gpu, target):
    engine = build(TENSORRT | {"target": target}, **TOKENS)
    gpu.calls.clear()
    assert_runs_like_the_interpreter(engine)
    assert gpu.calls["cuGraphLaunch"]


def test_ragged_batches_of_one_bucket_replay_one_graph(build, gpu):
    engine = build(TENSORRT, **TOKENS, layers=1)
    for short in range(1, 12):
        gpu.calls.clear()
        mask = (np.arange(48) < np.array([[48], [48], [48], [48], [short]])).astype(int)
        engine.run(input_ids=mask, attention_mask=mask)
    assert gpu.calls["cuGraphLaunch"] == 1


def test_cache_rows_of_any_size_are_aligned(build):
    assert_generates_like_the_interpreter(build(TENSORRT, **ODD_DECODER))


def test_an_aligned_cache_is_never_copied(build, gpu):
    cache = build(TENSORRT, **DECODER, layers=4).new_cache(2)
    cache.extend([[1], [2]])
    for _ in range(DEVICE_PASSES):
        gpu.calls.clear()
        cache.extend([[], [3]])
    assert gpu.calls == {
        "cuCtxPushCurrent": 1,
        "cuGraphLaunch": 1,
        "cuStreamSynchronize": 1,
        "cuCtxPopCurrent": 1,
    }


def plant_an_unbound_cache(patch):
    bind = trt_runner.TensorRTRunner.bind
    patch.setattr(
        trt_runner.TensorRTRunner,
        "bind",
        lambda self, caches: bind(self, [caches[0]._replace(present=None), *caches[1:]]),
    )


def plant_a_cache_that_is_not_updated_in_place(patch):
    def crossed(self, caches):
        key, value, *others = caches
        return bind(self, [key._replace(present=value.present), value._replace(present=key.present), *others])

    bind = trt_runner.TensorRTRunner.bind
    patch.setattr(trt_runner.TensorRTRunner, "bind", crossed)


def plant_a_forgotten_cache(patch):
    bind = trt_runner.TensorRTRunner.bind
    patch.setattr(trt_runner.TensorRTRunner, "bind", lambda self, caches: bind(self, caches[1:]))


def plant_a_misaligned_row(patch):
    patch.setattr(trt_runner.TensorRTRunner, "cache_alignment", 1)


def plant_graphs_that_outlive_their_buffers(patch):
    patch.setattr(GraphCache, "clear", lambda self: None)


def plant_graphs_that_ignore_addresses(patch):
    def by_shape(method):
        return lambda self, key, *rest: method(self, tuple(x for x in key if isinstance(x, tuple)), *rest)

    for name in ("get", "is_worth_keeping", "keep"):
        patch.setattr(GraphCache, name, by_shape(getattr(GraphCache, name)))


def plant_a_context_for_all_graphs(patch):
    prepare = trt_runner.TensorRTWorker.prepare
    patch.setattr(
        trt_runner.TensorRTWorker, "prepare", lambda self, bindings, _: prepare(self, bindings, False)
    )


def plant_a_prompt_in_the_steps_profile(patch):
    patch.setattr(LoadedPlan, "profile_for", lambda *_: 1)


@pytest.mark.parametrize(
    ("plant_fault", "spec", "message"),
    [
        (plant_a_forgotten_cache, DECODER, "has no shape"),
        (plant_an_unbound_cache, DECODER, "no address is bound"),
        (plant_a_cache_that_is_not_updated_in_place, DECODER, "must lie where"),
        (plant_a_misaligned_row, ODD_DECODER, "not aligned to 256 bytes"),
        (plant_graphs_that_outlive_their_buffers, TOKENS, "used after it was freed"),
        (plant_graphs_that_ignore_addresses, DECODER, "Arrays are not equal"),
        (plant_a_prompt_in_the_steps_profile, DECODER, "outside the profile"),
        (plant_a_context_for_all_graphs, DECODER, "a context changed after a graph captured it"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_in_the_runner_is_caught(write_spec, gpu, monkeypatch, plant_fault, spec, message):
    bundle = blockc.compile(write_spec(**spec), **TENSORRT)
    scenario = assert_runs_like_the_interpreter if spec is TOKENS else assert_generates_like_the_interpreter
    plant_fault(monkeypatch)
    with pytest.raises((AssertionError, MachineError)) as caught:
        scenario(start_engine(bundle))
    assert message in "\n".join([str(caught.value), *gpu.violations])
    gpu.violations.clear()


def test_a_leak_is_caught(gpu, monkeypatch):
    monkeypatch.setattr(driver.Gpu, "release_with", lambda *_: None)
    address = driver.find_gpu().empty((4,)).address
    with pytest.raises(Violation, match=r"leaked: {'memory': 1}"):
        gpu.verify()
    gpu.free(address)


def test_work_that_is_not_waited_for_has_not_run(gpu):
    source, found = on_device(np.ones(4, np.float32)), np.zeros(4, np.float32)
    with driver.find_gpu().current():
        stream = driver.Stream(driver.find_gpu())
        stream.copy(found.ctypes.data, source.address, found.nbytes)
        assert not found.any()
        stream.wait()
    assert found.all()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda context: context.set_input_shape("input_ids", (999,)), "outside the profile"),
        (lambda context: context.execute_async_v3(1), "no address is bound"),
        (lambda context: context.set_tensor_address("logits", 0), "neither an input nor an output"),
        (
            lambda context: ThreadPoolExecutor(1).submit(context.set_input_shape, "input_ids", (4,)).result(),
            "two threads use one context",
        ),
    ],
    ids=["profile", "binding", "name", "threads"],
)
def test_the_stand_in_refuses_what_tensorrt_forbids(write_spec, gpu, misuse, message):
    runner = start_engine(blockc.compile(write_spec(**TOKENS, layers=1), **TENSORRT)).model.runner
    with driver.find_gpu().current():
        context = runner.plan.engine.create_execution_context(runner.plan._configurations[False])
        assert context.set_input_shape("input_ids", (4,))
        assert misuse(context) is False
    assert message in gpu.violations.pop()


@pytest.mark.parametrize("name", ["Runtime", "IRuntimeConfig", "ICudaEngine", "IExecutionContext"])
def test_the_stand_in_has_only_what_the_real_bindings_have(name):
    for attribute, member in vars(getattr(tensorrt, name)).items():
        if not attribute.startswith("_"):
            documented = getattr(getattr(real, name), attribute).__doc__
            parameters = list(inspect.signature(member).parameters)[1:] if callable(member) else []
            assert all(f", {parameter}: " in documented for parameter in parameters), documented


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt-rtx", "cuda", "inductor"])
def test_no_stand_in_marks_a_bundle_as_run(write_spec, target):
    bundle = blockc.compile(write_spec(layers=1), target=target, require_device=True)
    for each in (bundle, blockc.build(bundle)):
        assert not each.manifest.check.engine_has_run
        assert "THE ENGINE HAS NOT RUN ON A GPU: only a stand-in has run it" in each.summary()


def test_an_invalidated_capture_costs_only_the_graphs(build, gpu, monkeypatch, caplog):
    bundle = build(TENSORRT, **TOKENS).bundle
    monkeypatch.setattr(tensorrt.IExecutionContext, "_can_be_captured", False)
    gpu.calls.clear()
    assert_runs_like_the_interpreter(blockc.load(bundle))
    assert (gpu.calls["cuStreamBeginCapture"], gpu.calls["cuGraphLaunch"]) == (1, 0)
    assert "CUDA graphs are off for one stream" in caplog.text
    caplog.clear()  # its record holds the error, and through that the engine


def test_running_out_of_memory_is_named_and_the_next_call_works(write_spec, gpu):
    engine = blockc.load(blockc.compile(write_spec(**TOKENS), **TENSORRT))
    gpu.failures["cuMemAlloc"] = Status.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(MachineError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        engine.run(input_ids=np.ones((8, 48), int))
    gpu.failures.clear()
    assert_runs_like_the_interpreter(engine)


def test_closing_an_engine_frees_the_device(build, gpu):
    engine = build(TENSORRT, **DECODER)
    gc.disable()  # so that a reference cycle would show
    try:
        gpu.calls.clear()
        engine.close()
        assert gpu.calls["cuStreamDestroy"] == 1
    finally:
        gc.enable()
    gpu.verify()


def test_inputs_and_outputs_on_the_device(build):
    engine, x = build(TENSORRT), states(*MASK.shape, 32)
    found = engine.run_on_device(hidden_states=on_device(x), attention_mask=on_device(MASK))
    result = driver.find_gpu().download(found["last_hidden_state"])
    np.testing.assert_equal(result, engine.run(hidden_states=x, attention_mask=MASK)["last_hidden_state"])
    assert repr(found["last_hidden_state"]) == "DeviceArray([6, 9, 32], float32)"


@pytest.mark.parametrize(
    "changes", [{"head": {"kind": "pooling", "pool": "last"}, "limits": {"batch": 4}}, PATCHES]
)
def test_a_batch_on_the_device_is_split_and_gathered_there(build, changes):
    engine = build(TENSORRT, layers=1, **changes)
    name, spec = next(iter(engine.signature.inputs.items()))
    x, mask = states(*spec.sized(*MASK.shape)), {} if "patches" in changes else {"attention_mask": MASK}
    expected = engine.run(**{name: x}, **mask)
    for output, array in engine.run_on_device(**{name: on_device(x)}, **mask).items():
        np.testing.assert_equal(driver.find_gpu().download(array), expected[output])


def test_triton_gets_a_plan_of_the_masked_graph(write_spec, gpu):
    bundle = blockc.compile(write_spec(**TOKENS, layers=1), **TENSORRT)
    folder = blockc.export_triton(bundle, "repo")
    assert set(contents(folder)) == {"config.pbtxt", "1/model.plan"}
    assert 'backend: "tensorrt"' in (folder / "config.pbtxt").read_text()
    with driver.find_gpu().current():
        plan = tensorrt.Runtime(None).deserialize_cuda_engine((folder / "1/model.plan").read_bytes())
    with pytest.raises(InputError, match="no two builds of a plan are alike"):
        blockc.export_triton(bundle, "repo")
    signature = bundle.manifest.signature
    assert set(map(plan.get_tensor_name, range(plan.num_io_tensors))) == {
        *signature.inputs,
        *signature.outputs,
    }


def test_device_tensors_that_cannot_be_used_are_named(build):
    class NeedsDetaching:
        def __dlpack_device__(self):
            return DL_CUDA, 0

        def __dlpack__(self, stream):
            raise BufferError("it requires a gradient")

    engine, x = build(TENSORRT, layers=1), on_device(states(4, 5, 32))
    for tensor, message in [
        (NeedsDetaching(), "cannot be read through DLPack: it requires a gradient"),
        (x[::2], "not a contiguous tensor on GPU 0"),
        (DeviceArray.over(x.address, x, x.shape, (DL_CUDA, 1)), "not a contiguous tensor on GPU 0"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.run(hidden_states=tensor)
    with pytest.raises(TypeError, match="only a slice of rows"):
        x[0]
    with pytest.raises(BufferError, match="not copied or moved"):
        x.__dlpack__(copy=True)


def test_a_plan_that_does_not_load_gives_tensorrts_reason(write_spec):
    bundle = blockc.compile(write_spec(layers=1), **TENSORRT)
    (bundle.path / "model.plan").write_bytes(b"of another version")
    with pytest.raises(
        MachineError, match=r"(?s)could not load .*this is not a stand-in's plan.*blockc build"
    ):
        start_engine(bundle)


def test_a_plan_is_refused_on_another_architecture(write_spec):
    bundle = blockc.compile(write_spec(layers=1), **TENSORRT)
    use_gpu((9, 0))
    with pytest.raises(MachineError, match=r"(?s)built for SM89, and this GPU is SM90.*blockc build"):
        blockc.load(bundle)
    assert blockc.load(blockc.build(bundle)).bundle.manifest.plan.architectures == ("SM90",)
    with pytest.raises(MachineError, match="does not support this GPU"):
        blockc.compile(write_spec(), target="tensorrt-rtx", require_device=True)


def test_a_missing_driver_or_binding_is_named(monkeypatch):
    def fail_to_load(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(driver.cu, "cuInit", fail_to_load)
    with pytest.raises(MachineError, match="this machine has no NVIDIA driver"):
        driver.find_gpu()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(MachineError, match="pip install cuda-bindings"):
        runpy.run_path(driver.__file__)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_encoders_memory_of_any_size_is_aligned(build, dtype):
    block = {"attention": {"heads": 1, "head_size": 6}}
    encoder = {"layers": 1, "block": block, "embeddings": DECODER["embeddings"]}
    changes = {"encoder": encoder, "embeddings": {"start": [1]}, "limits": {"memory": 9}}
    changes["block"] = {"cross_attention": block["attention"]}
    engine = build(TENSORRT | {"dtype": dtype}, **merged(ODD_DECODER, changes))
    caches = [each.new_cache(3, sources=PROMPTS) for each in (engine, on_this_cpu(engine.bundle))]
    for tokens in ([[1], [1, 4], [1]], *[[[], [2], [3]]] * DEVICE_PASSES):
        np.testing.assert_equal(*(cache.extend(tokens) for cache in caches))


def test_a_driver_that_finds_no_gpu_is_named(write_spec, gpu):
    gpu.failures["cuInit"] = Status.CUDA_ERROR_NO_DEVICE
    with pytest.raises(MachineError, match=r"no NVIDIA GPU is usable: .*CUDA_ERROR_NO_DEVICE"):
        blockc.compile(write_spec(), target="tensorrt")


def test_prompts_and_steps_run_in_their_own_profiles(write_spec, gpu):
    cache = start_engine(blockc.compile(write_spec(**DECODER, layers=1), **TENSORRT)).new_cache(2)
    for tokens, profile in (([[1, 2], [3, 4]], 0), ([[5], [6]], 1)):
        gpu.calls.clear()
        cache.extend(tokens)
        assert [name for name in gpu.calls if name.startswith("profile")] == [f"profile {profile}"]


def test_fp8_is_refused_on_a_gpu_without_it(write_spec):
    bundle = blockc.compile(write_spec(layers=1), target="tensorrt", quantize="fp8")
    use_gpu((8, 6))
    with pytest.raises(InputError, match="from SM89 on, and this GPU is SM86"):
        blockc.compile(write_spec(), target="tensorrt", quantize="fp8")
    with pytest.raises(InputError, match="from SM89 on, and this GPU is SM86"):
        blockc.build(bundle)


def test_a_plan_for_other_architectures_does_not_count_as_run_and_builds_again(write_spec):
    bundle = blockc.compile(write_spec(layers=1), target="tensorrt-rtx", arch=120, optimize_for="2x8")
    assert "--arch names SM120, and this GPU is SM89" in bundle.summary()
    with pytest.raises(MachineError, match="built for SM120"):
        blockc.load(bundle)
    with pytest.raises(MachineError, match="this GPU is SM89"):
        blockc.build(bundle, arch=86)
    assert "for SM120, SM89, tuned for 2x8" in blockc.build(bundle).summary()
    assert "for SM89, tuned for 1x4" in blockc.build(bundle, arch=89, optimize_for="1x4").summary()
