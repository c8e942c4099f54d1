"""The `inductor` target's real packages, on the CPU."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import blockc
from blockc import CheckError, InputError, MachineError
from blockc.backends.inductor.aot import compiling, kernels, plan
from tests.support import (
    DECODER,
    ROOT,
    assert_cache_matches,
    assert_close,
    assert_padding_rule,
    assert_within_budget,
    cli,
    edit_json,
    imported,
    merged,
    published,
    saved,
    states,
    torch_encoder,
)
from tests.support.random_specs import random_spec

ON_CPU = {"target": "inductor", "device": "cpu"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test compiles its own packages."""
    monkeypatch.setattr(compiling, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "inductor"


def in_a_fresh_process(bundle, expression):
    script = (
        f"import blockc, json, sys; engine = blockc.load({str(bundle.path)!r});"
        f"print(json.dumps({expression}));"
        "assert not {'onnx', 'onnx_ir', 'onnxruntime', 'blockc.onnx.interpreter'} & set(sys.modules)"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


@pytest.mark.slow
def test_an_encoder(write_spec, cache, monkeypatch):
    def compiled(layers, output):
        model = torch_encoder(layers=layers, norm_first=False)
        spec = write_spec(
            layers=layers, block={"norm": {"placement": "post"}}, weights={"source": saved(model)}
        )
        return model, blockc.compile(spec, output, **ON_CPU)

    model, bundle = compiled(3, "shallow")
    assert bundle.manifest.check.engine_has_run
    assert "inductor on cpu, fp32" in bundle.summary()
    engine, x = blockc.load(bundle, threads=1), states(11, 48, 32)
    assert_padding_rule(engine, model, states(6, 9, 32))
    with torch.no_grad(), ThreadPoolExecutor(4) as pool:
        parts = [x[:rows, :length] for rows, length in [(1, 1), (4, 4), (11, 48), (1, 17), (8, 1)] * 3]
        for part, found in zip(
            parts, pool.map(lambda part: engine.run(hidden_states=part), parts), strict=True
        ):
            assert_close(found["last_hidden_state"], model(torch.from_numpy(part)))
        expected = model(torch.from_numpy(x))
    with torch.autocast("cpu"), torch.device("meta"):  # the process's own settings
        found = engine.run(hidden_states=x)
    assert_close(found["last_hidden_state"], expected)

    # Another depth and other weights need no new package, and so no compiler.
    monkeypatch.setattr(compiling, "_compile", lambda *_: pytest.fail("it compiled again"))
    deeper_model, deeper = compiled(7, "deep")
    assert_padding_rule(blockc.load(deeper), deeper_model, states(6, 9, 32))
    packages = {path.name for path in cache.iterdir()}
    assert {name for name in deeper.manifest.files if name.endswith(".pt2")} == packages
    assert len(packages) == 2  # the layer, and a cast that serves both ends

    moved = blockc.Bundle(Path(shutil.move(bundle.path, "moved")), bundle.manifest)
    found = in_a_fresh_process(
        moved, f"engine.run(hidden_states={x[:1, :5].tolist()})['last_hidden_state'].tolist()"
    )
    assert_close(found, engine.run(hidden_states=x[:1, :5])["last_hidden_state"])

    package, plan = moved.path / min(packages), json.loads((moved.path / "manifest.json").read_text())["plan"]
    for change, message in [({"library": "torch 1.0"}, "torch 1.0"), ({"instructions": ["avx9"]}, "avx9")]:
        edit_json(moved.path / "manifest.json", plan=plan | change)
        with pytest.raises(MachineError, match=f"(?s){message}.*blockc build"):
            blockc.load(moved)
    package.write_bytes(b"damaged")
    with pytest.raises(InputError, match="changed since the check"):
        blockc.load(moved)
    package.unlink()
    assert_padding_rule(blockc.load(blockc.build(moved)), model, states(6, 9, 32))


def test_a_cached_decoder():
    """Qwen3, because Inductor has miscompiled the reshapes around a norm of each head."""
    model = published("qwen3", intermediate_size=40, num_key_value_heads=2, head_dim=16, num_hidden_layers=2)
    engine = imported(**ON_CPU)
    assert_cache_matches(engine, model, steps=4)
    with pytest.raises(MachineError, match="memory"):
        engine.model.runner.zeros("past_key_values.0.key", (2**40, 2, 64, 16))
    oracle, prompts = imported(output="oracle"), [[1, 5, 9], [7], [3] * 30]
    for sampling in (
        {"temperature": 1.5, "seed": 1},
        {"temperature": 1.0, "top_k": 9, "top_p": 0.8, "seed": 2},
    ):
        assert engine.generate(prompts, 20, stop=[4], **sampling) == oracle.generate(
            prompts, 20, stop=[4], **sampling
        )
    expected = model.generate(torch.tensor([[2, 5, 9]]), max_new_tokens=12, do_sample=False)[:, 3:].tolist()
    assert in_a_fresh_process(engine.bundle, "engine.generate([[2, 5, 9]], 12)") == expected


@pytest.mark.slow
def test_a_mixture_of_experts_in_half_precision():
    model = published(
        "mixtral", intermediate_size=40, num_local_experts=4, num_key_value_heads=2, num_hidden_layers=1
    )
    engine, ids = imported(dtype="bf16", **ON_CPU), [[3, 9, 27, 31, 43, 29]]
    assert "experts 1/1 (GroupedExperts)" in engine.bundle.summary()
    assert not engine.bundle.manifest.check.unreached_experts
    found = in_a_fresh_process(engine.bundle, f"engine.run(input_ids={ids})['logits'].tolist()")
    assert_within_budget(engine, np.array(found), model(torch.tensor(ids)).logits.detach().numpy())


def test_a_missing_compiler_or_gpu_is_exit_3(write_spec, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = cli("compile", write_spec(), "--target", "inductor", "--device", "cuda")
    assert (result.returncode, "--graph-only" in result.stderr) == (3, True)
    with pytest.raises(MachineError, match=r"C\+\+ compiler, and there is no `no-such-compiler`"):
        blockc.compile(write_spec(), **ON_CPU)
    assert not Path("build").exists()


@pytest.mark.slow
def test_a_compiler_that_fails_is_exit_3(write_spec, monkeypatch, tmp_path):
    for name, value in {
        "CXX": "false",
        "XDG_CACHE_HOME": tmp_path,
        "TORCHINDUCTOR_CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    result = cli("compile", write_spec(), "--target", "inductor")
    assert (result.returncode, "Traceback" in result.stderr) == (3, False)


@pytest.mark.slow
def test_a_damaged_cache_is_compiled_again(write_spec, cache):
    spec = write_spec(layers=1)
    blockc.compile(spec, **ON_CPU)
    (package,) = cache.iterdir()
    package.write_bytes(package.read_bytes()[:5000])
    blockc.assert_valid(blockc.compile(spec, **ON_CPU))
    assert package.stat().st_size > 5000


@pytest.mark.slow
def test_a_wrong_kernel_fails_the_check(write_spec, monkeypatch):
    monkeypatch.setitem(
        kernels.KERNELS, ("", "Gelu"), lambda x, approximate: torch.nn.functional.gelu(x, approximate="tanh")
    )
    with pytest.raises(CheckError, match="the graph passes on the CPU, and fails on cpu"):
        blockc.compile(write_spec(layers=1), **ON_CPU)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_weights(build, kind):
    engine = build(ON_CPU | {"quantize": kind}, **merged(DECODER, {"layers": 1, "head": {"tied": True}}))
    assert engine.bundle.manifest.check.engine_has_run
    assert "cpp_fused" in blockc.inspect(engine.bundle).kernels()


@pytest.mark.slow
@pytest.mark.parametrize("attention", [{}, {"window": 300}, {"softcap": 20}], ids=str)
def test_the_kernels_of_a_gpus_step_compile_to_the_same_results(build, monkeypatch, attention):
    """For the CPU, where their results can be checked, and tuned for another shape."""
    monkeypatch.setattr(plan, "_phases", lambda *_: ["prefill", "step"])
    changes = {"layers": 1, "limits": {"sequence": 400}, "block": {"attention": attention}}
    bundle = build(ON_CPU | {"optimize_for": "2x300"}, **merged(DECODER, changes)).bundle
    assert "decode, step" in blockc.inspect(bundle).kernels()


@pytest.mark.slow
def test_a_step_copies_no_cache(build):
    engine = build(ON_CPU, **merged(DECODER, {"layers": 3, "limits": {"sequence": 2**14}}))
    cache = engine.new_cache(2)
    cache.extend([[1, 2], [3]])
    with torch.profiler.profile(profile_memory=True) as profile:
        cache.extend([[4], [5]])
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < cache._caches[0].buffer.nbytes / 4


@pytest.mark.slow
@pytest.mark.parametrize("spec", sorted(ROOT.glob("specs/*.yaml")), ids=lambda path: path.stem)
def test_shipped_specs(spec):
    assert blockc.load(blockc.compile(spec, **ON_CPU)).bundle.manifest.check.engine_has_run


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_specs(write_spec, seed):
    spec, dtype = (
        write_spec(yaml.safe_dump(random_spec(seed))),
        ["fp32", "bf16", "fp32", "fp16", "fp32"][seed % 5],
    )
    assert blockc.compile(spec, dtype=dtype, fuse=seed != 8, **ON_CPU).manifest.check.engine_has_run
