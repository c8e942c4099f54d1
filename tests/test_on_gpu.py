"""Every GPU target in every dtype, on real engines. A test skips only for want of the device or a library."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import yaml

import blockc
from blockc import InputError, MachineError
from blockc.engines import GPU_TARGETS, INDUCTOR, PLAN_TARGETS, TENSORRT_TARGETS
from blockc.engines.availability import require_builder, require_gpu
from blockc.engines.repeats import Repeats
from tests.random_specs import random_spec
from tests.support import (
    DECODER,
    MASK,
    ROOT,
    TOKENS,
    assert_cache_matches,
    cli,
    imported,
    merged,
    only_norms,
    published,
    saved,
    states,
    torch_encoder,
)

pytestmark = pytest.mark.gpu

TOLERANCES = {"fp32": 1e-5, "fp16": 4e-3, "bf16": 3e-2}


def available(target):
    try:
        require_builder(target, "cuda")
    except MachineError as error:
        pytest.skip("; ".join(problem.cause for problem in error.problems))
    return target


@pytest.fixture(params=GPU_TARGETS)
def target(request):
    return available(request.param)


@pytest.fixture(params=TENSORRT_TARGETS)
def plan_target(request):
    return available(request.param)


@pytest.fixture(params=TOLERANCES)
def options(request, target):
    return {"target": target, "dtype": request.param, "require_device": True}


def assert_near(found, expected, dtype):
    assert np.linalg.norm(found - expected) <= TOLERANCES[dtype] * np.linalg.norm(expected)


@pytest.mark.parametrize("spec", sorted(ROOT.glob("specs/*.yaml")), ids=lambda path: path.stem)
def test_shipped_specs(spec, options):
    assert blockc.load(blockc.compile(spec, **options)).bundle.manifest.check.engine_has_run


@pytest.mark.parametrize("seed", range(24))
def test_random_specs(write_spec, options, seed):
    spec = write_spec(yaml.safe_dump(random_spec(seed)))
    assert blockc.compile(spec, fuse=seed != 0, **options).manifest.check.engine_has_run


def test_torchs_encoder_under_the_padding_rule(build, options):
    model, x, real = torch_encoder(), states(*MASK.shape, 32), MASK == 1
    engine = build(options, weights={"source": saved(model)})
    found = engine.run(hidden_states=np.where(real[..., None], x, np.nan), attention_mask=MASK)[
        "last_hidden_state"
    ]
    assert not found[~real].any()
    for row in range(5):
        expected = model(torch.from_numpy(x[None, row, real[row]]))[0].detach().numpy()
        assert_near(found[row, real[row]], expected, options["dtype"])


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norms_on_zero_tiny_and_outlying_rows(build, options, kind):
    changes, x, expected = only_norms(kind, 1e-12)
    for found, row in zip(
        build(options, **changes).run(hidden_states=x)["last_hidden_state"], expected, strict=True
    ):
        assert_near(found, row, options["dtype"])


def test_threads_with_repeated_and_growing_shapes(build, target):
    """Repeats reach the CUDA graphs, and growth replaces the buffers under them."""
    engine, random = build({"target": target, "dtype": "fp32"}, **TOKENS), np.random.default_rng(0)
    oracle = build({"target": "cpu", "output": "oracle"}, **TOKENS)
    shapes = [(1, 4), (2, 9)] * 40 + [(20, 48), (1, 4), (2, 9)] * 40
    calls = [{"input_ids": random.integers(50, size=shape)} for shape in shapes]
    for threads in (1, 8):
        with ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(lambda call: engine.run(**call), calls))
        for found, call in zip(results, calls, strict=True):
            assert_near(found["last_hidden_state"], oracle.run(**call)["last_hidden_state"], "fp32")


def test_a_bad_id_raises_and_the_next_call_works(build, target):
    engine = build({"target": target}, **TOKENS)
    for ids in ([[-1]], [[50]], [[1] * 49]):
        with pytest.raises(InputError):
            engine.run(input_ids=ids)
    assert np.linalg.norm(engine.run(input_ids=[[1]])["sentence_embedding"]) == pytest.approx(1, abs=1e-5)


def test_a_ragged_batch_on_the_cache_matches_transformers(options):
    model = published("mistral", intermediate_size=40, num_key_value_heads=2, head_dim=16, sliding_window=5)
    assert_cache_matches(imported(**options), model, steps=12)


def test_threads_generate_what_the_cpu_does(build, target):
    engine = build({"target": target, "dtype": "fp32"}, **DECODER)
    oracle = build({"target": "cpu", "output": "oracle"}, **DECODER)
    requests = [[[1, 5, 9], [7]][: 1 + number % 2] for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompts: engine.generate(prompts, 24), requests))
    assert found == [oracle.generate(prompts, 24) for prompts in requests]


def test_tf32(write_spec, target):
    assert blockc.compile(
        write_spec(width=256), target=target, dtype="fp32", tf32=True
    ).manifest.check.engine_has_run


@pytest.mark.parametrize("name", PLAN_TARGETS)
def test_graph_only_then_build(write_spec, name):
    bundle = blockc.compile(write_spec(), target=available(name), graph_only=True)
    assert cli("build", bundle.path, gpu=True).returncode == 0
    manifest = blockc.load(bundle).bundle.manifest
    assert manifest.check.engine_has_run
    assert require_gpu(name) in manifest.plan.architectures


def test_outputs_feed_the_next_call_without_leaving_the_device(build, plan_target):
    engine, x = build({"target": plan_target, "dtype": "fp32"}), states(11, 5, 32)
    on_device = engine.run_on_device(hidden_states=x)["last_hidden_state"]
    twice = engine.run(hidden_states=engine.run(hidden_states=x)["last_hidden_state"])
    assert_near(engine.run(hidden_states=on_device)["last_hidden_state"], twice["last_hidden_state"], "fp32")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")
def test_dlpack_with_pytorch(build, plan_target):
    engine, x = build({"target": plan_target, "dtype": "fp32"}), states(*MASK.shape, 32)
    outputs = engine.run_on_device(
        hidden_states=torch.from_numpy(x).cuda(), attention_mask=torch.from_numpy(MASK).cuda()
    )
    found = torch.from_dlpack(outputs["last_hidden_state"])
    assert found.is_cuda
    assert_near(
        found.cpu().numpy(), engine.run(hidden_states=x, attention_mask=MASK)["last_hidden_state"], "fp32"
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")
def test_an_input_still_being_written_on_a_side_stream(build, plan_target):
    engine, x = build({"target": plan_target, "dtype": "fp32"}), states(2, 5, 32)
    with torch.cuda.stream(torch.cuda.Stream()):
        source, late = torch.from_numpy(x).cuda(), torch.zeros(x.shape, device="cuda")
        torch.cuda._sleep(10**9)
        found = engine.run(hidden_states=late.copy_(source))["last_hidden_state"]
    assert_near(found, engine.run(hidden_states=x)["last_hidden_state"], "fp32")


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("ffn", [{}, {"experts": {"count": 4, "top_k": 2}}], ids=["dense", "experts"])
def test_cuda_graphs_replay_what_the_packages_compute(build, dtype, ffn):
    """The first calls of a shape launch each kernel, and later ones replay them on another cache."""
    engine = build(
        {"target": available(INDUCTOR), "dtype": dtype}, **merged(DECODER, {"block": {"ffn": ffn}})
    )
    for sampling in ({}, {"temperature": 1.0}, {"temperature": 0.8, "top_k": 9, "top_p": 0.9}):
        first, *later = (engine.generate([[1, 5, 9], [7]], 20, seed=3, **sampling) for _ in range(5))
        assert later == [first] * 4
    has_graphs = not any("no CUDA graphs" in note for note in engine.bundle.manifest.plan.notes)
    assert has_graphs == (engine.runner._recorded.any() is not None)
    assert has_graphs or ffn


def test_cuda_graphs_outlive_those_that_are_dropped(build):
    engine, x = build({"target": available(INDUCTOR), "dtype": "fp32"}), states(8, 48, 32)
    engine.runner._graph._recorded = Repeats(2)
    expected = engine.run(hidden_states=x)["last_hidden_state"]
    for rows in [*range(1, 8)] * 2:
        for part in [x[:rows], x] * 20:
            assert_near(engine.run(hidden_states=part)["last_hidden_state"], expected[: len(part)], "fp32")


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", [name for name in GPU_TARGETS if name != INDUCTOR])
def test_quantised_weights(write_spec, name, dtype, kind):
    options = {"target": available(name), "dtype": dtype, "require_device": True}
    spec = write_spec(**DECODER | {"width": 128, "head": {"kind": "language_model", "tied": True}})
    bundle = blockc.compile(spec, quantize=kind, **options)
    assert bundle.manifest.check.engine_has_run
    assert len(blockc.load(bundle).generate([[1, 2, 3]], 8)[0]) == 8
    blockc.assert_valid(bundle, require_device=True)
