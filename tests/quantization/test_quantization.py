"""Quantised engines: near the model, right on every kernel, and refused when they lose too much."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
import yaml

import blockc
from blockc import CheckError, InputError
from blockc.backends.onnxruntime.cpu_runner import CpuRunner
from blockc.ir import ops
from blockc.kinds import Nonlinearity
from blockc.onnx.builder import GraphBuilder
from blockc.onnx.interpreter.table import OPERATORS
from blockc.quantization.encoding import decode, encode
from blockc.quantization.formats import Format
from blockc.quantization.rounding import quantize_matrix
from blockc.verify.executor import Executor
from tests.stand_ins.process import assert_cuda_provider_runs
from tests.support import (
    DECODER,
    MASK,
    ROOT,
    TOKENS,
    changing,
    imported,
    merged,
    needs_rtx,
    on_this_cpu,
    published,
    saved,
    states,
    torch_encoder,
)
from tests.support.exports import Saved
from tests.support.random_specs import random_spec

KINDS = ["int8", "int4"]
TIED = merged(
    DECODER,
    {
        "width": 128,
        "embeddings": {"vocab": 2000},
        "head": {"tied": True},
        "block": {"ffn": {"activation": "swiglu"}},
    },
)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("kind", "least", "most"), [("int8", 1e-3, 0.03), ("int4", 0.02, 0.2)])
@torch.no_grad()
def test_it_is_near_pytorch_and_the_reported_loss_is_honest(write_spec, kind, least, most):
    model, x = torch_encoder(), states(16, 40, 32)
    engine = blockc.load(blockc.compile(write_spec(), weights=saved(model), quantize=kind))
    found = distance(engine.run(hidden_states=x)["last_hidden_state"], model(torch.from_numpy(x)).numpy())
    assert least < found < most
    assert engine.bundle.manifest.check.losses[0].value == pytest.approx(found, rel=0.25)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_decoder_is_near_transformers_and_its_cache_agrees(kind):
    model = published("llama", hidden_size=64, intermediate_size=128, tie_word_embeddings=True)
    engine, ids = imported(quantize=kind), np.random.default_rng(0).integers(2, 50, (8, 40))
    logits = engine.run(input_ids=ids)["logits"]
    right = model(torch.tensor(ids)).logits.log_softmax(-1)
    divergence = (right.exp() * (right - torch.tensor(logits).log_softmax(-1))).sum(-1).mean()
    assert engine.bundle.manifest.check.losses[0].value == pytest.approx(float(divergence), rel=0.3)
    assert engine.generate(ids[:, :9].tolist(), 2)[0][0] == logits[0, 8].argmax()


@pytest.mark.parametrize("kind", KINDS)
def test_the_padding_rule_holds_beside_a_neighbour_100_times_larger(build, kind):
    engine, x = build({"quantize": kind}, block={"norm": {"placement": "post"}}), states(6, 9, 32)
    x[3] *= 100
    found = engine.run(hidden_states=np.where(MASK[..., None], x, np.nan), attention_mask=MASK)[
        "last_hidden_state"
    ]
    assert not found[MASK == 0].any()
    for row in (0, 1, 2, 4):
        alone = engine.run(hidden_states=x[row, MASK[row] == 1][None])["last_hidden_state"][0]
        # A value at a tie may round either way. One scale for the batch would give an error near 1.
        assert distance(found[row, MASK[row] == 1], alone) < 0.01


def random_spec_of_width_64(seed):
    spec = random_spec(seed, layers=2) | {"width": 64}
    for block in (
        spec["block"],
        *spec.get("overrides", []),
        *filter(None, [spec.get("encoder", {}).get("block")]),
    ):
        block["attention"]["head_size"] = 16
    if spec.get("head", {}).get("tied") and spec["head"].get("dense"):
        spec["head"]["tied"] = False  # its dense layers end at the former width
    return spec


@pytest.mark.parametrize("seed", range(14))
def test_random_specs_compile_and_validate(write_spec, seed):
    spec = random_spec_of_width_64(seed)
    options = [
        {"target": "cpu"},
        {"target": "cpu"},
        {"target": "onnx"},
        {"target": "cuda"},
        {"target": "tensorrt", "graph_only": True},
    ]
    bundle = blockc.compile(write_spec(yaml.safe_dump(spec)), quantize=KINDS[seed % 2], **options[seed % 5])
    assert blockc.assert_valid(bundle).losses[0].value == pytest.approx(bundle.manifest.check.losses[0].value)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("target", "dtype"), [("cuda", "bf16"), ("tensorrt-rtx", "fp16"), ("tensorrt-rtx", "bf16")]
)
def test_gpu_targets_hold_weights_only(write_spec, target, dtype, kind):
    bundle = blockc.compile(write_spec(**TIED), target=target, dtype=dtype, quantize=kind)
    manifest = bundle.manifest
    assert (manifest.quantization.rounds_activations, manifest.quantization.wide) == (False, {})
    assert len(on_this_cpu(bundle).generate([[1, 2]], 3)[0]) == 3
    if target == "tensorrt-rtx":
        assert (bundle.path / "model.plan").stat().st_size
    else:
        assert_cuda_provider_runs(bundle)


@pytest.mark.parametrize(("kind", "bytes_each"), [("int8", 1 + 4 / 64), ("int4", 0.5 + 4.5 / 32)])
def test_a_tied_table_is_stored_once(write_spec, kind, bytes_each):
    bundle = blockc.compile(write_spec(**TIED), quantize=kind)
    assert (bundle.path / "model.onnx.data").stat().st_size < 1.05 * bytes_each * bundle.manifest.parameters


@pytest.mark.parametrize("kind", KINDS)
def test_compiling_again_gives_the_same_bytes(write_spec, kind):
    first, second = (blockc.compile(write_spec(**TOKENS), name, quantize=kind).path for name in "ab")
    assert (first / "model.onnx.data").read_bytes() == (second / "model.onnx.data").read_bytes()


def correlated(tokens, width):
    return torch.randn(tokens, 12) @ torch.randn(12, width) + 0.3 * torch.randn(tokens, width)


def test_searching_scales_and_compensating_each_lower_the_error():
    matrix, (fitted, other) = torch.randn(64, 128), correlated(4000, 128).chunk(2)
    blocks = matrix.view(64, 4, 32)
    steps = blocks.abs().amax(-1, keepdim=True) / 7
    candidates = [((blocks / steps).round() * steps).flatten(1)] + [
        quantize_matrix(matrix, moments, Format(4, 32), torch.float32).load()
        for moments in (None, fitted.T @ fitted)
    ]
    plain, searched, compensated = ((other @ (each - matrix).T).norm() for each in candidates)
    assert compensated < 0.6 * searched < 0.6 * 0.93 * plain


@pytest.mark.parametrize("kind", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("int8", "int4"))])
@pytest.mark.parametrize(
    "model", [pytest.param(TOKENS, marks=pytest.mark.slow), TIED], ids=["encoder", "decoder"]
)
def test_long_sums_stay_within_the_fp32_budget(write_spec, model, kind):
    """At the FFN width of Llama 3 8B, adding in order is 7 times as noisy as the reference."""
    spec = write_spec(**merged(model, {"width": 128, "layers": 1, "block": {"ffn": {"hidden": 14336}}}))
    check = blockc.compile(spec, quantize=kind).manifest.check
    results = (check.structure if kind else check.outputs).values()
    assert max(each.overall.error / each.overall.noise for each in results) < 2


@pytest.mark.parametrize("columns", [7, 64])
def test_no_pair_of_codes_can_saturate(columns):
    x = correlated(500, columns)
    for matrix in (torch.randn(200, columns), torch.ones(3, columns), torch.zeros(3, columns)):
        qweight = quantize_matrix(matrix, x.T @ x, Format(8, None, "token"), torch.float32).qweight.int()
        pairs = torch.nn.functional.pad(qweight, (0, columns % 2)).view(len(qweight), -1, 2)
        assert max(255 * pairs.clamp(min=0).sum(-1).max(), -255 * pairs.clamp(max=0).sum(-1).min()) < 2**15


@pytest.mark.parametrize(
    ("format", "layout"),
    [
        (Format(4, 16, has_zero_points=True), "blocks"),
        (Format(8, 16), "blocks"),
        (Format(8, None, "token"), "columns"),
        (Format(4, 16), "rows"),
        (Format(8, None, "token", has_signed_inputs=True, is_float=True), "rows"),
    ],
)
def test_a_stored_matrix_reads_back(format, layout):
    parts = [quantize_matrix(torch.randn(rows, 48), None, format, torch.float32) for rows in (3, 5)]
    arrays = {
        field: encode(parts, field, layout)
        for field in ("qweight", *["zero_points"] * format.has_zero_points)
    }
    arrays["scales"] = np.concatenate([part.scales for part in parts])
    assert decode(arrays, layout, format, slice(3, 8), 128).load().equal(parts[1].load())


ON_AVX2 = """
import sys, blockc, numpy as np, onnx, onnxruntime
from onnx import helper, numpy_helper
node = helper.make_node("MatMulInteger", ["x", "w"], ["y"])
x, y = helper.make_tensor_value_info("x", 2, [4, 64]), onnx.ValueInfoProto(name="y")
graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(np.full((64, 16), 127, "i1"), "w")])
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
assert session.run(None, {"x": np.full((4, 64), 255, "u1")})[0].max() < 64 * 255 * 127, "no saturation"
for path in sys.argv[1:]:
    blockc.build(path)
    np.savez(path + ".npz", **blockc.load(path).run(input_ids=np.arange(48)[None]))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates another x86 CPU")
def test_results_are_the_same_on_avx2_without_vnni(write_spec):
    assert shutil.which("qemu-x86_64"), "install qemu-user"
    cases = [(TOKENS, "int8"), (DECODER, "int8"), (DECODER, "int4")]
    bundles = [
        blockc.compile(write_spec(**changes, width=128, layers=1), quantize=kind) for changes, kind in cases
    ]
    command = [
        "qemu-x86_64",
        "-cpu",
        "Haswell",
        sys.executable,
        "-c",
        ON_AVX2,
        *map(str, (each.path for each in bundles)),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for bundle in bundles:
        here = blockc.load(bundle).run(input_ids=np.arange(48)[None])["last_hidden_state"]
        there = np.load(f"{bundle.path}.npz")["last_hidden_state"]
        assert np.median(np.abs(here - there).max(axis=-1)) < 1e-4  # a tie may move a few tokens


class TestTheThreeChecks:
    @pytest.mark.parametrize("kind", KINDS)
    def test_a_fault_far_below_the_loss_shows_in_the_structure(self, write_spec, plant, kind):
        plant("layers.1.ffn", changing(ops.Activate, kind=Nonlinearity.GELU_TANH))
        with pytest.raises(CheckError, match=r"wrong is `layers\.1\.ffn`"):
            blockc.compile(write_spec(), quantize=kind)

    @pytest.mark.parametrize("kind", KINDS)
    def test_a_kernel_that_is_slightly_off_fails(self, write_spec, monkeypatch, kind):
        def run(self, inputs):
            found = honest(self, inputs)
            return {
                name: x * 1.002 if name.startswith("layers.1.ffn.up/MatMul") else x
                for name, x in found.items()
            }

        honest = CpuRunner.run
        monkeypatch.setattr(CpuRunner, "run", run)
        with pytest.raises(CheckError, match=r"kernel of `layers\.1\.ffn\.up` does not match"):
            blockc.compile(write_spec(), quantize=kind)

    def test_one_scale_for_the_whole_batch_fails(self, write_spec, monkeypatch):
        def everywhere(self, kind, x, axis, keepdims):
            return self.op(kind, x, [0, 1], keepdims=1)

        monkeypatch.setattr(GraphBuilder, "reduce", everywhere)
        with pytest.raises(CheckError, match="does not match exact arithmetic"):
            blockc.compile(write_spec(), quantize="int8")

    def test_a_tied_table_is_blamed_as_the_head(self, write_spec):
        with pytest.raises(CheckError, match="`head`") as caught:
            blockc.compile(
                write_spec(**merged(TIED, {"head": {"softcap": 5.0}})), quantize="int4", max_loss=1e-7
            )
        assert "embeddings" not in caught.value.problems[0].cause

    def test_too_much_loss_names_its_cause_and_the_remedy_works(self, write_spec):
        model = torch_encoder(layers=3)
        for name, parameter in model.named_parameters():
            parameter.data *= (
                0.02
                if name.endswith(("out_proj.weight", "linear2.weight")) and name != "layers.1.linear2.weight"
                else 1
            )
        options = {"weights": saved(model), "quantize": "int4", "max_loss": 0.02}
        with pytest.raises(
            CheckError, match=r"(?s)Most is lost in `layers\.1\.ffn`.*--keep-wide layers\.1\.ffn"
        ):
            blockc.compile(write_spec(layers=3), **options)
        assert not list(Path("build").iterdir())
        wide = blockc.compile(
            write_spec(layers=3), keep_wide="layers.1.ffn", **options
        ).manifest.quantization.wide
        assert wide == {"layers.1.ffn.down": "as asked", "layers.1.ffn.up": "as asked"}

    def test_the_default_bound_stops_a_model_that_amplifies_the_loss(self, write_spec):
        model = torch_encoder(layers=12, norm_first=False)
        for layer in model.layers:
            layer.self_attn.in_proj_weight.data *= 4
        with pytest.raises(CheckError, match=r"the bound is 0\.15"):
            blockc.compile(
                write_spec(layers=12, block={"norm": {"placement": "post"}}),
                weights=saved(model),
                quantize="int8",
            )

    def test_validate_finds_integers_that_are_not_the_checkpoints(self, write_spec):
        bundle = blockc.compile(write_spec(), quantize="int8")
        name = bundle.manifest.quantization.matrices["layers.0.ffn.down.weight"].tensors["qweight"]
        for graph in (Saved(bundle.path / file) for file in bundle.manifest.graphs):
            tensor = next(each for each in graph.graph.initializer if each.name == name)
            tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), name))
            graph.save()
        assert "Most is lost in `layers.0.ffn`" in blockc.validate(bundle).failure.cause


@pytest.mark.parametrize("kind", ["int8", "fp8"])
class TestNarrowActivationsOnTensorRT:
    def compile(self, write_spec, kind, **options):
        spec = write_spec(layers=1, width=64)
        return blockc.compile(spec, target="tensorrt", graph_only=True, quantize=kind, **options)

    def test_it_is_near_pytorch_whatever_its_neighbour_holds(self, write_spec, kind):
        model, x = torch_encoder(64, hidden=256, layers=1), states(2, 9, 64)
        engine = on_this_cpu(self.compile(write_spec, kind, weights=saved(model)))
        found = engine.run(hidden_states=x * np.float32([[[1]], [[100]]]))["last_hidden_state"][0]
        assert 3e-3 < distance(found, model(torch.from_numpy(x[:1]))[0].detach().numpy()) < 0.08
        assert distance(found, engine.run(hidden_states=x[:1])["last_hidden_state"][0]) < 3e-3

    def test_a_slight_fault_shows_in_the_structure(self, write_spec, plant, kind):
        plant("layers.0.ffn", changing(ops.Activate, kind=Nonlinearity.GELU_TANH))
        with pytest.raises(CheckError, match=r"wrong is `layers\.0\.ffn`"):
            self.compile(write_spec, kind)

    def test_one_scale_for_the_whole_batch_fails(self, write_spec, monkeypatch, kind):
        monkeypatch.setattr(GraphBuilder, "reduce", lambda self, name, x, *_, **__: self.op(name, x, [0, 1]))
        with pytest.raises(CheckError, match="does not match exact arithmetic"):
            self.compile(write_spec, kind)

    def test_rounding_toward_zero_fails(self, write_spec, monkeypatch, kind):
        honest = OPERATORS["", "QuantizeLinear"]
        monkeypatch.setitem(
            OPERATORS,
            ("", "QuantizeLinear"),
            lambda x, scale, zero, /: honest(x - x.sign() * scale * 0.4, scale, zero),
        )
        with pytest.raises(CheckError, match="does not match exact arithmetic"):
            self.compile(write_spec, kind)

    def test_nan_is_not_rounded_away(self, write_spec, kind):
        graph = onnx_ir.load(self.compile(write_spec, kind).path / "model.onnx")
        x = states(1, 3, 64)
        x[0, 1, 5] = np.nan
        scales = next(node for node in graph.graph if node.op_type == "ReduceMax").outputs[0].name
        found = Executor(graph, [scales]).run({"hidden_states": x, "attention_mask": np.ones((1, 3), int)})
        assert np.isposinf(found[scales][:, 0]).tolist() == [False, True, False]

    @pytest.mark.parametrize(
        "seed", [0, 2, 5, *(pytest.param(x, marks=pytest.mark.slow) for x in range(6, 26))]
    )
    @needs_rtx
    @pytest.mark.slow
    def test_random_specs_build_and_validate(self, write_spec, kind, seed):
        spec = write_spec(yaml.safe_dump(random_spec_of_width_64(seed)))
        dtype = ["fp16", "bf16", "fp32"][seed // 2 % 3]
        blockc.assert_valid(blockc.compile(spec, target="tensorrt-rtx", arch=89, quantize=kind, dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_published_models_meet_the_bound_in_fp8(model):
    options = {"target": "tensorrt", "graph_only": True, "set": {"limits.sequence": 128}}
    manifest = blockc.compile(blockc.import_model(model), quantize="fp8", **options).manifest
    assert 0 < manifest.check.losses[0].value < (0.05 if manifest.decoding else 0.15)
    assert len(manifest.quantization.wide) < len(manifest.quantization.matrices) / 10


class TestOutliers:
    def model(self):
        """One channel is 300 times louder than the others, and its weights as much smaller."""
        model = torch_encoder()
        for layer in model.layers:
            layer.norm2.weight.data[5] *= 300
            layer.linear1.weight.data[:, 5] /= 300
        return saved(model)

    def test_a_loud_channel_is_smoothed_into_the_weights(self, write_spec):
        manifest = blockc.compile(write_spec(), weights=self.model(), quantize="int8").manifest
        assert "smoothing" in manifest.quantization.matrices["layers.0.ffn.up.weight"].tensors
        assert manifest.check.losses[0].value < 0.03

    def test_where_nothing_smooths_it_the_projection_stays_wide(self, write_spec):
        manifest = blockc.compile(write_spec(), weights=self.model(), quantize="int4").manifest
        assert manifest.quantization.wide == {
            f"layers.{n}.ffn.up": "since they are sensitive" for n in (0, 1)
        }


def test_own_calibration_lowers_the_loss_on_such_inputs_and_is_not_kept(write_spec):
    own, others = correlated(160 * 40, 32).view(2, 80, 40, 32).numpy() * 3
    np.savez("own.npz", hidden_states=own)
    spec, errors = write_spec(layers=1), []
    exact = blockc.load(blockc.compile(spec)).run(hidden_states=others)["last_hidden_state"]
    for calibration in (None, "own.npz"):
        bundle = blockc.compile(spec, quantize="int4", calibration=calibration)
        errors.append(distance(blockc.load(bundle).run(hidden_states=others)["last_hidden_state"], exact))
    assert errors[1] < 0.9 * errors[0]
    assert [each.inputs for each in bundle.manifest.check.losses] == ["own.npz", "random inputs"]
    assert not any(own[0, 0].tobytes() in path.read_bytes() for path in bundle.path.iterdir())


def test_the_bound_holds_on_own_inputs_too(write_spec):
    spec = write_spec(layers=1)
    (loss,) = blockc.compile(spec, quantize="int4").manifest.check.losses
    bundle = blockc.compile(spec, quantize="int4", max_loss=1.2 * loss.value)
    np.savez("usual.npz", hidden_states=states(8, 40, 32))
    np.savez("unusual.npz", hidden_states=states(8, 40, 32) / 100)
    assert blockc.assert_valid(bundle, inputs="usual.npz").runs
    assert "loses too much: on unusual.npz" in blockc.validate(bundle, inputs="unusual.npz").failure.cause


def test_effects_on_own_inputs_include_the_quantisation(write_spec):
    spec, x = write_spec(), states(4, 9, 32)
    np.savez("own.npz", hidden_states=x)
    exact = blockc.load(blockc.compile(spec)).run(hidden_states=x)["last_hidden_state"]
    bundle = blockc.compile(spec, quantize="int4")
    change = np.abs(blockc.load(bundle).run(hidden_states=x)["last_hidden_state"] - exact).max()
    assert blockc.assert_valid(bundle, inputs="own.npz").effects[0].largest_change == pytest.approx(
        change, rel=1e-3
    )


def test_minilm_keeps_its_ranking():
    engine = blockc.load(blockc.compile(ROOT / "specs/minilm.yaml", quantize="int8"))
    query, *others = engine.embed(
        ["How do I bake bread?", "The train is late.", "Knead the dough, and let it rise."]
    )
    assert query @ others[1] > query @ others[0] + 0.2
    assert engine.bundle.manifest.check.losses[0].value < 0.04
    assert not engine.bundle.manifest.quantization.wide


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int2"}, "no quantisation `int2`"),
        ({"quantize": "int8", "fuse": False}, "--no-fuse"),
        ({"max_loss": 0.1}, "add --quantize"),
        ({"quantize": "int8", "max_loss": float("nan")}, "above 0"),
        ({"quantize": "int8", "keep_wide": "layers.7"}, "matches no projection"),
        ({"quantize": "int8", "keep_wide": "*"}, "every projection would stay wide"),
        ({"quantize": "int8", "calibration": "few.npz"}, "has 2 rows"),
        ({"quantize": "int8", "calibration": "missing.txt"}, "cannot read"),
    ],
)
def test_wrong_options_are_refused(write_spec, options, message):
    np.savez("few.npz", hidden_states=states(2, 4, 32))
    with pytest.raises(InputError, match=message):
        blockc.compile(write_spec(), **options)
