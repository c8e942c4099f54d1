"""What a `native` bundle promises: the default, other machines and runtimes, and the check."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file

import blockc
from blockc import CheckError, InputError, MachineError
from blockc.backends.native import isa, operands, scheduler
from blockc.backends.native.codegen import jit
from blockc.bundle.folder import sha256
from blockc.ir import ops
from blockc.runtime import loading
from tests.support import DECODER, MASK, TOKENS, assert_close, cli, merged, states, torch_encoder

INPUTS = {"input_ids": 7 * MASK, "attention_mask": MASK, "token_type_ids": 0 * MASK}
LINEAR = {"block": {"attention": {"kind": "linear"}}}


@pytest.fixture
def bundle(write_spec):
    return blockc.compile(write_spec(**TOKENS))


@pytest.fixture
def without_avx2(monkeypatch):
    return lambda: monkeypatch.setattr(isa, "host_features", lambda: frozenset({"sse2", "avx"}))


def test_it_is_the_default_for_what_it_covers(write_spec, bundle):
    assert bundle.manifest.target == "native"
    other = blockc.compile(write_spec(**LINEAR))
    assert other.manifest.target == "cpu"
    assert "the target `native` has no kernel for linear attention" in other.summary()
    with pytest.raises(InputError, match="has no kernel for linear attention"):
        blockc.compile(write_spec(**LINEAR), target="native")
    with pytest.raises(InputError, match="cannot compute in `bf16`, and the target `native` has no kernel"):
        blockc.compile(write_spec(**LINEAR), dtype="bf16")
    assert "attention 0/2" in blockc.compile(write_spec(), fuse=False).summary()
    with pytest.raises(InputError, match="cannot compute in `fp16`"):
        blockc.compile(write_spec(), target="native", dtype="fp16")


def test_on_an_older_cpu_only_the_default_gives_way(write_spec, bundle, without_avx2, caplog):
    named = blockc.compile(write_spec(**TOKENS), "named", target="native")
    expected = blockc.load(bundle).run(**INPUTS)
    without_avx2()
    assert "this CPU lacks: avx2" in blockc.compile(write_spec(), "other").summary()
    for action in (lambda: blockc.load(named), lambda: blockc.compile(write_spec(), target="native")):
        with pytest.raises(MachineError, match="this CPU lacks: avx2"):
            action()
    engine = blockc.load(bundle)
    assert "runs on `cpu`" in caplog.text
    assert "ONNX Runtime" in engine.device
    assert_close(engine.run(**INPUTS)["last_hidden_state"], expected["last_hidden_state"])


def test_a_process_that_may_not_generate_code_runs_the_graphs(bundle, monkeypatch, caplog):
    assert isa.may_generate_code()
    monkeypatch.setattr(isa, "may_generate_code", lambda: False)
    assert "ONNX Runtime" in blockc.load(bundle).device
    assert "may not make memory executable" in caplog.text


def test_another_instruction_set_replays_every_probe(bundle, monkeypatch):
    replays = []
    monkeypatch.setattr(loading, "replay_probes", lambda _, everything: replays.append(everything))
    blockc.load(bundle)
    other = bundle.manifest.check.model_copy(update={"device": "cpu (another)"})
    monkeypatch.setattr(type(bundle), "passed_check", lambda _: other)
    blockc.load(bundle)
    assert replays == [False, True]


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bf16"}, {"quantize": "int8"}, {"fuse": False, "target": "native"}], ids=str
)
def test_the_tools_and_plain_onnx_runtime_take_it(write_spec, options):
    bundle = blockc.compile(write_spec(**TOKENS, layers=1), **options)
    (plain,) = onnxruntime.InferenceSession(bundle.path / "model.onnx").run(["sentence_embedding"], INPUTS)
    found = blockc.load(bundle).run(**INPUTS)["sentence_embedding"]
    budget = bundle.manifest.check.outputs["sentence_embedding"].worst_token.budget
    assert np.linalg.norm(found - plain, axis=1).max() <= budget
    assert blockc.validate(bundle).passed
    assert 'backend: "onnxruntime"' in (blockc.export_triton(bundle, "repo") / "config.pbtxt").read_text()
    assert "Attention (layers.0.attention)" in blockc.inspect(bundle).kernels()
    assert blockc.build(bundle).manifest.check.engine_has_run


def test_the_profile_times_each_sublayer(bundle):
    (workload,) = blockc.bench(bundle, seconds=0.01, profile=True).workloads
    assert {"layers.0.attention", "layers.1.ffn"} <= {
        part.scope for part in workload.profile if part.milliseconds
    }


def test_the_command_generates(write_spec):
    assert "native" in cli("compile", write_spec(**DECODER, layers=1), "-o", "out", "--device", "cpu").stdout
    engine = blockc.load("out")
    oracle = blockc.load(blockc.compile(write_spec(**DECODER, layers=1), target="cpu"))
    for sampling in ({}, {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "seed": 3}):
        assert engine.generate([[1, 5], [7]], 20, **sampling) == oracle.generate(
            [[1, 5], [7]], 20, **sampling
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_narrow_checkpoint_stays_narrow_and_exact(write_spec, monkeypatch, dtype):
    model = torch_encoder().to(dtype)
    save_file(model.state_dict(), "model.safetensors")
    bundle = blockc.compile(write_spec(), weights="model.safetensors")
    x = states(2, 9, 32)
    narrow = blockc.load(bundle)
    monkeypatch.setattr(operands, "_STORAGE", dict.fromkeys(operands._STORAGE, operands.F32))
    wide = blockc.load(bundle)
    np.testing.assert_equal(narrow.run(hidden_states=x), wide.run(hidden_states=x))
    assert_close(
        narrow.run(hidden_states=x)["last_hidden_state"], model.float()(torch.from_numpy(x)).detach()
    )
    sizes = [sum(x.nbytes for x in each.model.runner.schedule._constants) for each in (narrow, wide)]
    assert sizes[0] < 0.55 * sizes[1]


@pytest.mark.parametrize("spec", [{}, DECODER], ids=["encoder", "decoder"])
def test_a_fault_in_a_kernel_fails_the_compile_and_is_located(write_spec, monkeypatch, spec):
    separated = scheduler.ungrouped

    def with_a_fault(nodes):
        for node in separated(nodes):
            is_hit = node.scope.layer == 1 and isinstance(node.op, ops.Attention)
            yield replace(node, op=replace(node.op, scale=1.01 * node.op.scale)) if is_hit else node

    monkeypatch.setattr(scheduler, "ungrouped", with_a_fault)
    with pytest.raises(
        CheckError, match=r"(?s)on `native`.*first stage that is wrong is `layers\.1\.attention`"
    ):
        blockc.compile(write_spec(**spec))


def test_a_slightly_wrong_integer_product_fails_the_compile(write_spec, monkeypatch):
    panels = operands.ByToken.pack
    monkeypatch.setattr(
        operands.ByToken, "pack", lambda self, codes, scales, *x: panels(self, codes, scales * 1.001, *x)
    )
    with pytest.raises(CheckError, match="does not match exact arithmetic"):
        blockc.compile(write_spec(**TOKENS), quantize="int8")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"offset":', '"offset":99999999'),
        ('"shape":[50,32]', '"shape":[5000000,32]'),
        ('"shape":[128,32]', '"shape":[128,64]'),
        ('"head_size":8', '"head_size":16'),
        ('"float32"', '"float64"'),
        ('"Norm"', '"eval"'),
    ],
)
def test_a_stored_ir_that_does_not_fit_its_weights_is_refused(bundle, old, new):
    path, manifest_path = bundle.path / "native.json", bundle.path / "manifest.json"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    manifest = json.loads(manifest_path.read_bytes())
    manifest["files"][path.name] = sha256(path)
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"native\.json is damaged"):
        blockc.load(bundle)


@pytest.mark.parametrize(
    "change",
    [
        {"token_ids": [[50]]},
        {"token_ids": [[-1]]},
        {"past_lengths": [48]},
        {"past_lengths": [-1]},
        {"read_tokens": [1]},
        {"past_lengths": [0, 0]},
    ],
    ids=str,
)
def test_the_runner_refuses_what_would_leave_a_buffer(build, guard_pages, change):
    guard_pages(at_the_end=True)
    engine = build(**merged(DECODER, {"layers": 1}))
    step = engine.decoder.runner.bind(engine.new_cache(1, 4)._caches)
    inputs = {"token_ids": [[1]], "past_lengths": [0], "read_tokens": [0]}
    with pytest.raises(InputError, match=r"out of range|has the shape"):
        step({name: np.array(x) for name, x in (inputs | change).items()})
    assert np.isfinite(step({name: np.array(x) for name, x in inputs.items()})["logits"]).all()


def test_machine_code_is_kept_only_where_nobody_else_can_write(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    generate, generated = jit._generate, []
    monkeypatch.setattr(jit, "_generate", lambda *x: generated.append(x) or generate(*x))

    def generates():
        monkeypatch.setattr(jit, "_addresses", {})
        generated.clear()
        jit.compiled("a test", isa.this_cpu(), 0, lambda: None)
        return bool(generated)

    assert [generates(), generates()] == [True, False]
    (file,) = Path("cache/blockc/native").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert [generates(), generates()] == [True, False]
    file.parent.chmod(0o777)
    assert [generates(), generates()] == [True, True]
