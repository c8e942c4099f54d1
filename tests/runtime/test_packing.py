"""Any padded batch is packed for an entry, and comes back as the masked graph would give it."""

import numpy as np
import onnx_ir
import pytest

import blockc
from blockc.backends.buckets import COARSE, FINE, axis_limits
from blockc.runtime.packing import Packer
from blockc.verify.executor import Executor
from tests.support import MASK, ROOT, assert_close, needs_rtx, states

GRAPH_ONLY = {"target": "tensorrt", "dtype": "fp32", "graph_only": True}
SPECS = {
    "plain": {},
    "last token": {"head": {"kind": "pooling", "pool": "last"}},
    "a mask for each call": {
        "block": {"attention": {"mask": True}},
        "head": {"kind": "pooling", "pool": "first"},
    },
    "a memory": {"block": {"cross_attention": True}, "limits": {"memory": 20}},
    "short rows": {"limits": {"sequence": 1, "batch": 5}},
}


def random_inputs(signature, random):
    """NaN at the padding, which lies anywhere and may fill a row or the batch."""
    batch, inputs = random.integers(1, signature.max_batch + 1), {}
    for axis, name in signature.masks.items():
        shape = batch, random.integers(1, signature.limit(axis) + 1)
        inputs[name] = mask = (random.random(shape) < random.choice([0, 0.1, 0.6, 1, 1])).astype(np.int64)
        inputs[signature.mains[axis]] = np.where(mask[..., None], states(*shape, 32), np.nan)
    if "attn_mask" in signature.inputs:
        inputs["attn_mask"] = random.standard_normal((*shape, shape[1]), np.float32)
    return inputs


@pytest.mark.parametrize("buckets", [None, COARSE, FINE], ids=["exact", "coarse", "fine"])
@pytest.mark.parametrize("changes", SPECS.values(), ids=SPECS)
def test_packed_equals_masked_and_stays_within_the_limits(write_spec, changes, buckets):
    bundle = blockc.compile(write_spec(layers=1, **changes), **GRAPH_ONLY)
    manifest, entry = bundle.manifest, bundle.manifest.entries["forward"]
    packed, masked = (Executor(onnx_ir.load(bundle.path / name)) for name in ("packed.onnx", "model.onnx"))
    limits, run = axis_limits(manifest, entry), packed.run

    def within_the_limits(inputs):
        assert all(x.flags.c_contiguous for x in inputs.values())
        shapes = ((spec.shape, inputs[name].shape) for name, spec in entry.inputs.items())
        sizes = {
            pair for axes, shape in shapes for pair in zip(axes, shape, strict=True) if pair[0] in limits
        }
        assert len(sizes) == len(dict(sizes))
        assert all(size <= max(limits[axis], 2) for axis, size in sizes)
        if buckets:
            rows, tokens = dict(sizes)["batch"], dict(sizes)["sequence_tokens"]
            assert (rows, tokens) == (buckets.rows(rows), buckets.tokens(tokens))
        return run(inputs)

    packed.run = within_the_limits
    packer, random = Packer(packed, entry, manifest.signature, buckets), np.random.default_rng(0)
    for _ in range(40):
        inputs = random_inputs(manifest.signature, random)
        expected, batch = masked.run(inputs), len(inputs["attention_mask"])
        for outputs in ([*expected], [*expected][-1:]):
            calls = np.array_split(random.permutation(batch), random.integers(1, batch + 1))
            for name, found in packer.run(inputs, outputs, calls).items():
                assert_close(found, expected[name])


@pytest.mark.parametrize("options", [{"fuse": False}, {"target": "cuda"}, GRAPH_ONLY])
def test_no_product_sees_padding(write_spec, options):
    bundle = blockc.compile(write_spec(), **options)
    model = onnx_ir.load(bundle.path / "packed.onnx")
    operands = [node.inputs[0].name for node in model.graph if node.op_type == "Gemm"]
    runner, found = Executor(model, operands), {}
    run = runner.run
    runner.run = lambda inputs: found.update(run(inputs)) or found
    packer = Packer(runner, bundle.manifest.entries["forward"], bundle.manifest.signature, None)
    packer.run({"hidden_states": states(5, 9, 32), "attention_mask": MASK[:5]})
    assert len(operands) >= 8
    assert {len(found[name]) for name in operands} == {MASK.sum()}


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize("spec", sorted((ROOT / "specs").glob("*.yaml")), ids=lambda path: path.stem)
def test_tensorrt_builds_every_shipped_spec_on_packed_tokens(spec):
    bundle = blockc.compile(spec, target="tensorrt-rtx", require_fused=spec.stem != "deberta")
    if spec.stem in ("minilm", "sliding-window"):
        assert ("allocates as it runs" in bundle.summary()) == (spec.stem == "sliding-window")
    for name, entry in bundle.manifest.entries.items():
        assert (bundle.path / entry.plan).stat().st_size > 1000
        assert entry.packed_axes or name == "decode"
        assert not entry.inputs.keys() & bundle.manifest.signature.masks.values()


def test_buckets_are_few_and_waste_at_most_a_quarter():
    counts = np.arange(16, 2**14 + 1)
    buckets = np.array([COARSE.tokens(int(count)) for count in counts])
    assert len(set(buckets)) == 41
    assert ((counts <= buckets) & (buckets < 1.25 * counts)).all()
