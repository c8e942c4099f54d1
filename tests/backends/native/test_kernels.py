"""The generated kernels on each instruction set, against guard pages and at awkward sizes."""

import numpy as np
import pytest
import torch
import yaml

import blockc
from blockc.backends import BACKENDS
from blockc.backends.native import isa as instruction_sets
from blockc.backends.native.codegen.language import F32
from blockc.backends.native.kernels import expressions, rows
from blockc.backends.native.memory import address_of
from blockc.backends.native.schedule import Schedule, ScheduleBuilder
from blockc.kinds import Nonlinearity
from blockc.runtime.loading import replay_probes, start_engine
from blockc.runtime.sampling import Draw
from blockc.spec import read_spec
from tests.support import DECODER, TOKENS, merged
from tests.support.random_specs import random_spec

ODD = {
    "width": 37,
    "layers": 1,
    "block": {"attention": {"heads": 3, "head_size": 19}, "ffn": {"hidden": 267}},
    "limits": {"batch": 5, "sequence": 301},
}
# Quantised blocks need multiples of 16.
ODD_IN_BLOCKS = merged(ODD, {"width": 48, "block": {"attention": {"head_size": 16}, "ffn": {"hidden": 96}}})
ROTARY = {"positions": {"kind": "rotary", "pairs": "interleaved"}}
GROUPED = {"block": {"attention": {"causal": True, "heads": 6, "kv_heads": 2, "head_size": 18}}}
GATED = {"block": {"ffn": {"activation": "swiglu"}}}
GENERATES = {"embeddings": {"vocab": 53}, "head": {"kind": "language_model", "tied": True}}
EXPERTS = {"block": {"ffn": {"experts": {"count": 3, "top_k": 2}}}}
ENCODER = {
    "encoder": {"layers": 1, "block": {"attention": {"heads": 1}}, "embeddings": {"vocab": 53}},
    "embeddings": {"start": [1]},
    "block": {"cross_attention": {"heads": 3, "head_size": 7}, "attention": {"window": 11}},
}
CAUSAL = {"block": {"attention": {"causal": True, "kv_heads": 1}}}
MASKED = {"block": {"attention": {"mask": True, "softcap": 9}}, "positions": {"kind": "alibi"}}
CASES = {
    "encoder": ([ODD, TOKENS, {"positions": {"size": 301}}], {}),
    "mask": ([ODD, MASKED], {}),
    "decoder": ([ODD, GENERATES, GROUPED, ROTARY, GATED, EXPERTS], {}),
    "bf16 translator": ([ODD, GENERATES, GROUPED, ENCODER], {"dtype": "bf16"}),
    "int8 encoder": ([ODD, GATED], {"quantize": "int8"}),
    "int8 decoder": ([ODD_IN_BLOCKS, GENERATES, CAUSAL], {"quantize": "int8"}),
    "int4 decoder": ([ODD_IN_BLOCKS, GENERATES, CAUSAL, GATED], {"quantize": "int4", "max_loss": 9}),
}


@pytest.fixture(scope="module", params=CASES)
def bundle(request, tmp_path_factory):
    parts, options = CASES[request.param]
    spec = {}
    for part in parts:
        spec = merged(spec, part)
    path = tmp_path_factory.mktemp("odd") / "odd.yaml"
    path.write_text(yaml.safe_dump(spec))
    return blockc.compile(path, path.with_name("bundle"), target="native", **options)


_FASTEST, *_OTHERS, _SLOWEST = instruction_sets.VARIANTS


@pytest.mark.parametrize(
    "isa",
    [_FASTEST, _SLOWEST, *(pytest.param(each, marks=pytest.mark.slow) for each in _OTHERS)],
    indirect=True,
    ids=str,
)
def test_no_kernel_leaves_its_buffers(bundle, isa, guard_pages):
    for at_the_end in (True, False):
        guard_pages(at_the_end)
        engine = start_engine(bundle, threads=2)
        assert engine.device == f"cpu ({isa})"
        assert all(measure.passed for measure in replay_probes(engine, everything=True).values())


@pytest.mark.parametrize(
    ("spec", "kind"),
    [(TOKENS, "int8"), (DECODER, "int8"), (DECODER, "int4")],
    ids=["token", "block", "4 bits"],
)
def test_quantised_products_are_exact(write_spec, isa, spec, kind):
    bundle = blockc.compile(write_spec(**spec, layers=1, width=64), quantize=kind, max_loss=9)
    assert bundle.manifest.check.device == f"cpu ({isa})"
    assert len(list(BACKENDS["native"].quantized_products(bundle))) >= 4


def assert_random_spec_passes(write_spec, guard_pages, monkeypatch, seed):
    variants = instruction_sets.runnable_variants()
    monkeypatch.setattr(instruction_sets, "this_cpu", lambda: variants[seed % len(variants)])
    guard_pages(at_the_end=True)
    path = write_spec(yaml.safe_dump(random_spec(seed)))
    options = [{}, {}, {"dtype": "bf16"}, {"quantize": "int8", "max_loss": 9}][seed % 4]
    spec = read_spec(path).spec
    if spec.generates and spec.width % 16 and "quantize" in options:  # a decoder's blocks would not fit
        options = {}
    if lacking := BACKENDS["native"].lacks(spec):
        assert lacking in blockc.compile(path).summary()
    else:
        assert blockc.compile(path, **options if seed > 7 else {}).manifest.target == "native"


@pytest.mark.parametrize("seed", range(8))
def test_random_specs(write_spec, guard_pages, monkeypatch, seed):
    assert_random_spec_passes(write_spec, guard_pages, monkeypatch, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, 160))
def test_many_more_random_specs(write_spec, guard_pages, monkeypatch, seed):
    assert_random_spec_passes(write_spec, guard_pages, monkeypatch, seed)


def mapped(make, x):
    builder = ScheduleBuilder(instruction_sets.this_cpu())
    result, port = np.empty_like(x), builder.external(F32, len(x))
    builder.add_stage("", builder.size(1), rows.Map(make(expressions.Read(builder.constant(x, F32))), port))
    schedule = Schedule(builder, 1, spin=False)
    workspace = schedule.new_workspace()
    workspace.frame[port.slot] = address_of(result)
    schedule.run(workspace, 0, 1)
    return result


FUNCTIONS = {
    Nonlinearity.RELU: torch.relu,
    Nonlinearity.GELU: torch.nn.functional.gelu,
    Nonlinearity.GELU_TANH: lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    Nonlinearity.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    Nonlinearity.SILU: torch.nn.functional.silu,
    Nonlinearity.SIGMOID: torch.sigmoid,
    Nonlinearity.TANH: torch.tanh,
}


@pytest.mark.parametrize(("coarse", "bound"), [(False, 3e-7), (True, 5e-4)])
@pytest.mark.parametrize("kind", Nonlinearity)
def test_activations_match_pytorch_from_tiny_to_huge(kind, coarse, bound):
    sizes = np.concatenate([np.geomspace(1e-20, 1e12, 3001), np.linspace(0, 12, 9001)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    found = mapped(lambda read: expressions.Activate(read, kind, coarse), x)
    expected = FUNCTIONS[kind](torch.from_numpy(x).double()).numpy()
    scale = 1 if kind is Nonlinearity.SIGMOID else np.minimum(abs(x), np.maximum(abs(expected), 1))[:-1]
    assert (abs(found - expected)[:-1] <= bound * scale).all()
    assert np.isnan(found[-1])


def test_a_long_sum_stays_within_the_budget(write_spec):
    bundle = blockc.compile(write_spec(layers=1, block={"ffn": {"hidden": 14336}}))
    assert bundle.manifest.check.outputs["last_hidden_state"].share < 0.5


@pytest.mark.parametrize("vocab", [2, 45, 5003])
def test_the_sampler_chooses_the_hosts_tokens(build, guard_pages, vocab):
    guard_pages(at_the_end=True)
    sampler = build(**merged(DECODER, {"layers": 1, "embeddings": {"vocab": vocab}})).decoder.runner.sampler
    random = np.random.default_rng(vocab)
    logits = random.choice([0.3, 3, 30], (400, 1)).astype(np.float32) * random.standard_normal(
        (400, vocab), np.float32
    )
    logits[::2] = logits[::2].round()
    logits[::5, 1::3] = -np.inf
    logits[:3, -1] = np.nan, np.inf, -np.inf
    logits[2] = -np.inf
    options = [0, 0.7, 1e-9, 1e-320, 5, 1e30], [0, 0, 1, 5, 99, 2**31], [1, 1, 0.93, 0.01, 1e-30]
    draws = [Draw(*(x[random.integers(len(x))] for x in options), random.random()) for _ in logits]
    expected = [draw.choose(row) for draw, row in zip(draws, logits, strict=True)]
    assert sampler.choose(logits, np.array(draws)).tolist() == expected
