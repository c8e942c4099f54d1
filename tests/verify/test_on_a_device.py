"""The parts of the check that only a GPU's reference can afford, with the CPU in that GPU's place."""

import numpy as np
import pytest
import torch
import yaml
from torch.fx.experimental import _config as symbolic

import blockc
from blockc import CheckError
from blockc.driver import bundle_subject, checking
from blockc.driver.describe import signature_for
from blockc.frontend.weights.seeded import seeded_weights
from blockc.ir import tables
from blockc.spec import read_spec
from blockc.verify import Reference, full_length, probes
from blockc.verify.full_length import reachable_length
from blockc.verify.reference_gpu import ReferenceDevice
from blockc.verify.reference_runner import answer
from blockc.verify.rows import rows_of
from tests.support import DECODER, TOKENS, merged, on_this_cpu, published
from tests.support.random_specs import random_spec

LONG = {"layers": 1, "limits": {"sequence": 700}, "positions": {"kind": "rotary"}}
EXPERTS = {"block": {"ffn": {"experts": {"count": 4, "top_k": 2}}}}
ENCODER = {
    "encoder": {"layers": 1, "block": {"attention": {"heads": 2}}, "embeddings": {"vocab": 50}},
    "embeddings": {"start": [1]},
    "limits": {"memory": 90},
    "block": {"cross_attention": {"heads": 2}},
}


@pytest.fixture
def only_a_gpu_reaches_the_limit(monkeypatch):
    monkeypatch.setattr(probes, "_MAX_FLOPS", 1)
    for module in (checking, bundle_subject):
        monkeypatch.setattr(module, "reference_device", lambda *_: ReferenceDevice("cpu", 2**30))


@pytest.mark.parametrize(
    "spec",
    [TOKENS, DECODER, merged(DECODER, EXPERTS), merged(DECODER, ENCODER)],
    ids=["encoder", "decoder", "experts", "encoder-decoder"],
)
def test_one_row_reaches_the_limit(write_spec, only_a_gpu_reaches_the_limit, spec):
    bundle = blockc.compile(write_spec(**merged(spec | {"positions": {}}, LONG)))
    assert (bundle.manifest.check.longest, bundle.manifest.check.full_length.tokens) == (64, 700)
    assert "at the end of a row of 700 tokens" in bundle.summary()
    assert blockc.validate(bundle).longest == 700


@pytest.mark.parametrize("spec", [{}, DECODER], ids=["encoder", "decoder"])
def test_a_fault_at_late_positions_fails_it(write_spec, only_a_gpu_reaches_the_limit, monkeypatch, spec):
    load = tables.RopeTable.load
    monkeypatch.setattr(tables.RopeTable, "load", lambda self: load(self)[torch.arange(700) % 600])
    with pytest.raises(CheckError, match="at the end of a row of 700 tokens"):
        blockc.compile(write_spec(**merged(spec, LONG)))


def test_a_row_that_does_not_fit_is_halved(write_spec, only_a_gpu_reaches_the_limit, monkeypatch):
    def short_of_memory(reference, rows, *others, **options):
        if rows[0].inputs["input_ids"].size > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return answer(reference, rows, *others, **options)

    monkeypatch.setattr(full_length, "answer", short_of_memory)
    assert blockc.compile(write_spec(**merged(DECODER, LONG))).manifest.check.full_length.tokens == 175


def test_how_far_a_gpu_reaches(write_spec):
    """The shape of Llama 3.2 1B."""
    block = {"attention": {"heads": 32, "kv_heads": 8, "head_size": 64}, "ffn": {"hidden": 8192}}
    changes = {"width": 2048, "layers": 16, "block": block, "limits": {"sequence": 131072}}
    spec = read_spec(write_spec(**merged(DECODER, changes))).spec
    assert reachable_length(spec, torch.float32, 70 * 2**30) == 131072
    assert 8192 < reachable_length(spec, torch.float32, 8 * 2**30) < 131072
    assert 4096 < reachable_length(spec, torch.float64, 70 * 2**30) < 8192


@pytest.mark.parametrize("seed", range(12))
def test_the_reference_leaves_no_tensor_on_the_host(write_spec, monkeypatch, seed):
    """PyTorch's meta device has no values, and refuses to mix with the CPU as a GPU does."""
    spec = read_spec(write_spec(yaml.safe_dump(random_spec(seed)))).spec
    parameters = seeded_weights(spec, 0)
    rows = rows_of(probes.short_probes(spec, signature_for(spec, parameters))[:1])[:1]

    def values(x, force):
        assert x.is_meta
        return np.zeros(x.shape, np.float32 if x.is_floating_point() else np.int64)

    monkeypatch.setattr(torch.Tensor, "numpy", values)
    with symbolic.patch(meta_nonzero_assume_all_nonzero=True):
        assert answer(Reference(spec, parameters, device="meta"), rows, ["fp16"]).truth


@torch.no_grad()
def test_top_1_agreement_and_kl_are_those_of_transformers():
    model = published("llama", intermediate_size=40)
    bundle = blockc.compile(blockc.import_model("model"), target="cuda", dtype="bf16")
    agreement = bundle.manifest.check.agreement
    spec = read_spec(bundle.path / "spec.yaml").spec
    (held_out,) = checking.calibration_for(spec, bundle.manifest.signature, None, None).held_out.values()
    ids = np.concatenate([probe.inputs["input_ids"] for probe in held_out])
    theirs = model(torch.from_numpy(ids)).logits.flatten(0, 1).log_softmax(1)
    ours = torch.from_numpy(on_this_cpu(bundle).run(input_ids=ids)["logits"]).flatten(0, 1).log_softmax(1)
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    assert agreement.tokens == ids.size
    same = ours.argmax(1) == theirs.argmax(1)
    assert agreement.top_1 == pytest.approx(same.float().mean().item(), abs=0.006)
    assert agreement.divergence == pytest.approx(divergence.item(), rel=0.05)
    assert f"top-1 agreement {agreement.top_1:.1%}, KL divergence" in bundle.summary()
