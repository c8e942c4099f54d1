"""Every GPU target in every dtype. A test skips only for want of the device, a library or the Hub.

They import nothing but blockc's dependencies, transformers and pytest. The essential ones come first.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml

import blockc
from blockc import InputError, MachineError
from blockc.backends import BACKENDS
from blockc.backends.inductor import cuda_graphs
from blockc.backends.inductor import runner as session
from blockc.backends.plans import has_fp8
from blockc.backends.runner import DEVICE_PASSES
from blockc.dtypes import DType
from blockc.frontend.hub.repository import find_repository
from blockc.runtime.sampling import Draw
from tests.support import (
    DECODER,
    GPU_TARGETS,
    MASK,
    ROOT,
    TEXTS,
    TOKENS,
    assert_cache_matches,
    assert_within_budget,
    cli,
    imported,
    merged,
    only_norms,
    published,
    saved,
    states,
    torch_encoder,
)
from tests.support.random_specs import random_spec

INDUCTOR = "inductor"
TENSORRT_TARGETS = ["tensorrt", "tensorrt-rtx"]
PLAN_TARGETS = [*TENSORRT_TARGETS, INDUCTOR]

pytestmark = pytest.mark.gpu
needs_torch_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")

TOLERANCES = {"fp16": 4e-3, "bf16": 3e-2, "fp32": 1e-5}


def available(target, device="cuda", dtype="fp32"):
    """The options that compile for it."""
    if device == "cpu" and target != INDUCTOR:
        pytest.skip(f"`{target}` needs a GPU")
    try:
        BACKENDS[target].require_dtype(DType(dtype), BACKENDS[target].require_builder(device))
    except MachineError as error:
        pytest.skip("; ".join(problem.cause for problem in error.problems))
    return {"target": target, "device": device, "require_device": device == "cuda"}


def on_the_hub(name):
    try:
        find_repository(name, None, Path()).file("model.safetensors")
    except MachineError:
        pytest.skip(f"it needs {name} from the Hugging Face Hub, which cannot be reached")
    return name


@pytest.fixture(params=GPU_TARGETS)
def placement(request):
    return available(request.param, request.config.getoption("device"))


@pytest.fixture(params=TENSORRT_TARGETS)
def on_tensorrt(request):
    return available(request.param)


@pytest.fixture(params=TOLERANCES)
def options(request, placement):
    return available(placement["target"], placement["device"], request.param) | {"dtype": request.param}


def assert_has_run(bundle):
    """A stand-in leaves its name, and never the claim that the engine has run."""
    check = bundle.manifest.check
    assert check.device == blockc.load(bundle).device
    assert check.engine_has_run != ("stand-in" in check.device)


def assert_generates_when_quantised(write_spec, kind, options):
    spec = write_spec(**merged(DECODER, {"width": 128, "layers": 1, "head": {"tied": True}}))
    bundle = blockc.compile(spec, quantize=kind, **options)
    assert_has_run(bundle)
    assert len(blockc.load(bundle).generate([[1, 2, 3]], 8)[0]) == 8
    blockc.assert_valid(bundle, require_device=options["require_device"])


def assert_near(found, expected, dtype):
    assert np.linalg.norm(found - expected) <= TOLERANCES[dtype] * np.linalg.norm(expected)


@pytest.mark.essential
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


@pytest.mark.essential
def test_a_ragged_batch_on_the_cache_matches_transformers(options):
    model = published("mistral", intermediate_size=40, num_key_value_heads=2, head_dim=16, sliding_window=5)
    assert_cache_matches(imported(**options), model, steps=12)


@pytest.mark.essential
def test_a_mixture_of_experts_matches_transformers(options):
    model = published(
        "mixtral", intermediate_size=40, num_local_experts=4, num_key_value_heads=2, num_hidden_layers=1
    )
    engine, ids = imported(**options), [[3, 9, 27, 31, 43, 29]]
    assert_within_budget(
        engine, engine.run(input_ids=ids)["logits"], model(torch.tensor(ids)).logits.detach().numpy()
    )


@pytest.mark.essential
def test_threads_with_repeated_and_growing_shapes(build, placement):
    """Repeats reach the CUDA graphs, and growth replaces the buffers under them."""
    engine, random = build(placement | {"dtype": "fp32"}, **TOKENS), np.random.default_rng(0)
    oracle = build({"target": "cpu", "output": "oracle"}, **TOKENS)
    shapes = [(1, 4), (2, 9)] * 40 + [(20, 48), (1, 4), (2, 9)] * 40
    calls = [{"input_ids": random.integers(50, size=shape)} for shape in shapes]
    for threads in (1, 8):
        with ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(lambda call: engine.run(**call), calls))
        for found, call in zip(results, calls, strict=True):
            assert_near(found["last_hidden_state"], oracle.run(**call)["last_hidden_state"], "fp32")


@pytest.mark.essential
def test_threads_generate_what_the_cpu_does(build, placement):
    engine = build(placement | {"dtype": "fp32"}, **DECODER)
    oracle = build({"target": "cpu", "output": "oracle"}, **DECODER)
    requests = [[[1, 5, 9], [7]][: 1 + number % 2] for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompts: engine.generate(prompts, 24), requests))
    assert found == [oracle.generate(prompts, 24) for prompts in requests]


@pytest.mark.essential
def test_a_step_is_replayed_and_samples_the_hosts_token(build, placement, caplog):
    """From a vocabulary of several tiles, on a long cache with a key for each head."""
    changes = {
        "embeddings": {"vocab": 9000},
        "limits": {"sequence": 600},
        "block": {"attention": {"kv_heads": 4}},
    }
    engine = build(placement, **merged(DECODER, changes | {"layers": 1}))
    chooses, extends = engine.new_cache(2), engine.new_cache(2)
    tokens, random = [[7] * 500, [3]], np.random.default_rng(0)
    for _ in range(2 * DEVICE_PASSES):
        draws = [Draw(0.9, 0, 0.9, random.random()), Draw(1.2, 50, 1.0, random.random())]
        expected = list(map(Draw.choose, draws, extends.extend(tokens)))
        assert chooses.choose(tokens, draws) == expected
        tokens = [[token] for token in expected]
    assert "CUDA graphs" not in caplog.text


@pytest.mark.essential
def test_a_saved_row_goes_on_in_another_cache_and_biases_reach_the_sampler(build, placement):
    engine = build(placement, **DECODER)
    ids, first, second = list(range(30)), engine.new_cache(2), engine.new_cache(3, 40)
    first.extend([[3], ids])
    second.restore(2, first.save(1), 21)
    expected = engine.new_cache(1).extend([[*ids[:21], 7, 8]])[0]
    assert_near(second.extend([[], [], [7, 8]])[2], expected, engine.bundle.manifest.dtype)
    options = {"temperature": 1.0, "min_p": 0.1, "logit_bias": {9: 100}}
    assert engine.generate([[1, 2], [3]], 8, **options) == [[9] * 8] * 2


@pytest.mark.essential
def test_int4_weights(write_spec, placement):
    assert_generates_when_quantised(write_spec, "int4", placement)


@pytest.mark.essential
@pytest.mark.parametrize("placement", TENSORRT_TARGETS, indirect=True)
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_narrow_activations(write_spec, placement, kind):
    if kind == "fp8" and not has_fp8(BACKENDS[placement["target"]].require_device("cuda")):
        pytest.skip("this GPU has no FP8")
    bundle = blockc.compile(write_spec(**TOKENS, layers=1, width=128), quantize=kind, **placement)
    assert_has_run(bundle)
    assert bundle.manifest.check.kernels == 4


@pytest.mark.real_gpu
@pytest.mark.essential
@needs_torch_cuda
def test_the_reference_on_the_gpu_reaches_the_limit(write_spec, placement):
    if placement["device"] == "cpu":
        pytest.skip("it needs an engine on the GPU")
    bundle = blockc.compile(write_spec(**merged(DECODER, {"limits": {"sequence": 16384}})), **placement)
    assert bundle.manifest.check.full_length.tokens == 16384
    assert "decode" in blockc.inspect(bundle).kernels()


@pytest.mark.essential
@pytest.mark.parametrize("placement", [INDUCTOR], indirect=True)
@pytest.mark.parametrize("ffn", [{}, {"experts": {"count": 4, "top_k": 2}}], ids=["dense", "experts"])
def test_cuda_graphs_replay_what_the_packages_compute(build, options, ffn):
    """The first calls of a shape launch each kernel, and later ones replay them on another cache."""
    if options["device"] == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    engine = build(options, **merged(DECODER, {"block": {"ffn": ffn}}))
    for sampling in ({}, {"temperature": 1.0}, {"temperature": 0.8, "top_k": 9, "top_p": 0.9}):
        first, *later = (engine.generate([[1, 5, 9], [7]], 20, seed=3, **sampling) for _ in range(5))
        assert later == [first] * 4
    has_graphs = not any("no CUDA graphs" in note for note in engine.bundle.manifest.plan.notes)
    assert has_graphs == bool(engine.model.runner._graphs and engine.model.runner._graphs._graphs.any())
    assert has_graphs or ffn


@pytest.mark.real_gpu
@pytest.mark.essential
@pytest.mark.parametrize("placement", [INDUCTOR], indirect=True)
def test_pytorch_works_on_after_an_invalidated_capture(build, placement, monkeypatch, caplog):
    if placement["device"] == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    engine, x = build(placement | {"dtype": "fp32"}), states(5, 41, 32)
    compute = session.InductorRunner._compute

    def waiting(*arguments):
        torch.cuda.current_stream().synchronize()
        return compute(*arguments)

    monkeypatch.setattr(session.InductorRunner, "_compute", waiting)
    first, *later = (engine.run(hidden_states=x)["last_hidden_state"] for _ in range(2 * DEVICE_PASSES))
    np.testing.assert_equal(later, [first] * len(later))
    assert "no more CUDA graphs" in caplog.text
    assert 0 <= torch.rand(1, device="cuda").item() < 1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn = torch.rand(1, device="cuda")
    graph.replay()
    assert 0 <= drawn.item() < 1


@pytest.mark.essential
def test_an_encoder_decoder_matches_transformers(placement):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 40, "decoder_ffn_dim": 24}
    model = published("bart", "AutoModelForSeq2SeqLM", num_hidden_layers=1, **sizes)
    engine, sources = imported(dtype="fp16", **placement), [[5, 9, 7], [4], [17, 3]]
    start = list(engine.signature.decoder_start)
    cache = engine.new_cache(3, sources=sources)
    cache.extend([start, [*start, 8], start])
    steps = [[*start, 6], [*start, 8, 6], [*start, 6]]
    for source, ids, found in zip(sources, steps, cache.extend([[6]] * 3), strict=True):
        expected = model(torch.tensor([source]), decoder_input_ids=torch.tensor([ids])).logits[0, -1]
        assert_within_budget(engine, found, expected.detach().numpy())


@pytest.mark.essential
def test_minilm_embeds_sentences_as_transformers_does(placement):
    name = on_the_hub("sentence-transformers/all-MiniLM-L6-v2")
    engine = blockc.load(blockc.compile(ROOT / "specs/minilm.yaml", dtype="fp16", **placement))
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        tokens = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((tokens * batch.attention_mask[..., None]).sum(1)).numpy()
    budget = engine.bundle.manifest.check.outputs["sentence_embedding"].worst_token.budget
    for _ in range(DEVICE_PASSES):
        assert np.linalg.norm(engine.embed(TEXTS) - expected, axis=1).max() <= budget


@pytest.mark.essential
def test_distilgpt2_generates_what_transformers_does(placement):
    """In fp32, since in half precision a near-tie between two tokens may go either way."""
    name = on_the_hub("distilbert/distilgpt2")
    engine = imported(name, dtype="fp32", set={"limits.sequence": 48}, **placement)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer(text, return_tensors="pt") for text in TEXTS[:3]]
    expected = [
        model.generate(**x, max_new_tokens=16, do_sample=False)[0, x.input_ids.shape[1] :] for x in prompts
    ]
    assert engine.generate(TEXTS[:3], 16) == tokenizer.batch_decode(expected)


@pytest.mark.real_gpu
@pytest.mark.parametrize("spec", sorted(ROOT.glob("specs/*.yaml")), ids=lambda path: path.stem)
def test_shipped_specs(spec, options):
    assert_has_run(blockc.compile(spec, **options))


@pytest.mark.real_gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_specs(write_spec, options, seed):
    spec = write_spec(yaml.safe_dump(random_spec(seed)))
    assert_has_run(blockc.compile(spec, fuse=seed != 0, **options))


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norms_on_zero_tiny_and_outlying_rows(build, options, kind):
    changes, x, expected = only_norms(kind, 1e-12)
    for found, row in zip(
        build(options, **changes).run(hidden_states=x)["last_hidden_state"], expected, strict=True
    ):
        assert_near(found, row, options["dtype"])


def test_a_bad_id_raises_and_the_next_call_works(build, placement):
    engine = build(placement, **TOKENS)
    for ids in ([[-1]], [[50]], [[1] * 49]):
        with pytest.raises(InputError):
            engine.run(input_ids=ids)
    assert np.linalg.norm(engine.run(input_ids=[[1]])["sentence_embedding"]) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("name", GPU_TARGETS)
def test_tf32(write_spec, name):
    assert_has_run(blockc.compile(write_spec(width=256), dtype="fp32", tf32=True, **available(name)))


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", PLAN_TARGETS)
def test_graph_only_then_build(write_spec, name):
    bundle = blockc.compile(write_spec(), target=available(name)["target"], graph_only=True)
    assert cli("build", bundle.path, gpu=True).returncode == 0
    manifest = blockc.load(bundle).bundle.manifest
    assert manifest.check.engine_has_run
    assert BACKENDS[name].require_device("cuda") in manifest.plan.architectures


def test_outputs_feed_the_next_call_without_leaving_the_device(build, on_tensorrt):
    engine, x = build(on_tensorrt | {"dtype": "fp32"}), states(11, 5, 32)
    on_device = engine.run_on_device(hidden_states=x)["last_hidden_state"]
    twice = engine.run(hidden_states=engine.run(hidden_states=x)["last_hidden_state"])
    assert_near(engine.run(hidden_states=on_device)["last_hidden_state"], twice["last_hidden_state"], "fp32")


@pytest.mark.real_gpu
@needs_torch_cuda
def test_dlpack_with_pytorch(build, on_tensorrt):
    engine, x = build(on_tensorrt | {"dtype": "fp32"}), states(*MASK.shape, 32)
    outputs = engine.run_on_device(
        hidden_states=torch.from_numpy(x).cuda(), attention_mask=torch.from_numpy(MASK).cuda()
    )
    found = torch.from_dlpack(outputs["last_hidden_state"])
    assert found.is_cuda
    assert_near(
        found.cpu().numpy(), engine.run(hidden_states=x, attention_mask=MASK)["last_hidden_state"], "fp32"
    )


@pytest.mark.real_gpu
@needs_torch_cuda
def test_an_input_still_being_written_on_a_side_stream(build, on_tensorrt):
    engine, x = build(on_tensorrt | {"dtype": "fp32"}), states(2, 5, 32)
    with torch.cuda.stream(torch.cuda.Stream()):
        source, late = torch.from_numpy(x).cuda(), torch.zeros(x.shape, device="cuda")
        torch.cuda._sleep(10**9)
        found = engine.run(hidden_states=late.copy_(source))["last_hidden_state"]
    assert_near(found, engine.run(hidden_states=x)["last_hidden_state"], "fp32")


def test_cuda_graphs_outlive_those_that_are_dropped(build, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 2)
    engine, x = build(available(INDUCTOR) | {"dtype": "fp32"}), states(8, 48, 32)
    expected = engine.run(hidden_states=x)["last_hidden_state"]
    for rows in [*range(1, 8)] * 2:
        for part in [x[:rows], x] * 20:
            assert_near(engine.run(hidden_states=part)["last_hidden_state"], expected[: len(part)], "fp32")


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", GPU_TARGETS)
def test_quantised_weights(write_spec, name, dtype, kind):
    assert_generates_when_quantised(write_spec, kind, available(name, dtype=dtype) | {"dtype": dtype})
