"""Right graphs pass and wrong ones fail, whoever wrote them; and a failure says where and why."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import yaml
from onnxruntime.transformers.optimizer import optimize_model

import blockc
from blockc import InputError, MachineError
from tests.support import DECODER, TINY, TOKENS, merged, published, saved, torch_encoder
from tests.support.exports import (
    Saved,
    bert,
    call_bert,
    call_decoder,
    export,
    export_with_cache,
    llama,
    token_inputs,
)
from tests.support.random_specs import random_spec


def assert_fails(report, stage=None, *hints):
    assert not report.passed
    assert report.failure.stage == stage or stage is None, report
    for hint in hints:
        assert any(hint in each for each in report.failure.suggests), report


ENGINES = [
    {"target": "cpu"},
    {"target": "cuda", "dtype": "fp16"},
    {"target": "tensorrt", "dtype": "bf16", "graph_only": True},
    {"target": "onnx"},
    {"target": "cuda", "dtype": "bf16"},
    {"target": "tensorrt", "dtype": "fp16", "graph_only": True},
    {"fuse": False},
]


@pytest.mark.parametrize(
    "seed", [*range(7), *(pytest.param(n, marks=pytest.mark.slow) for n in range(7, 216))]
)
def test_right_engines_raise_no_alarm(write_spec, seed):
    """Each as a bundle, and as a bare graph of which nothing is known."""
    # Deep stacks leave out the catalogue's variants, which would take a minute each.
    spec = (
        random_spec(4 * (seed // 3), 1 + seed // 3 * 5 % 24)
        if seed % 3 == 0
        else random_spec(seed, 1 + seed // 3 % 3)
    )
    options = ENGINES[seed % len(ENGINES)]
    path = write_spec(yaml.safe_dump(spec | {"weights": {"seed": seed}}))
    bundle = blockc.compile(path, **options)
    assert blockc.assert_valid(bundle).runs
    assert blockc.assert_valid(bundle.path / "model.onnx", path).runs


OURS = {
    "block": {
        "norm": {"eps": 1e-6},
        "attention": {"causal": True, "window": 30},
        "ffn": {"activation": "geglu"},
    },
    "layers": 3,
    "positions": {"kind": "rotary"},
    "weights": {"seed": 0},
}


def in_attention(kind, **attributes):
    return "layers.1.attention", lambda g: g.set(g.node("layers.1.attention", kind), **attributes)


def in_weights(scope, index, function):
    stage = ".".join(scope.split(".")[:3])
    return stage, lambda g: g.change(g.node(scope, "Gemm"), index, function)


def one_element(x):
    x = x.copy()
    x[3, 5] += 0.01
    return x


IN_OURS = {
    "tanh GELU": ("layers.1.ffn", lambda g: g.set(g.node("layers.1.ffn", "Gelu"), approximate="tanh")),
    "ReLU for GELU": (
        "layers.2.ffn",
        lambda g: g.become(n := g.node("layers.2.ffn", "Gelu"), "Relu", n.input[0]),
    ),
    "default eps": (
        "layers.0.attention",
        lambda g: g.set(g.node("layers.0.attention", "LayerNormalization"), epsilon=1e-5),
    ),
    "RMSNorm for LayerNorm": (
        "layers.1.ffn",
        lambda g: g.become(
            n := g.node("layers.1.ffn", "LayerNormalization"), "RMSNormalization", *n.input[:2]
        ),
    ),
    "scale": in_attention("Attention", scale=0.35),
    "head count": in_attention("Attention", q_num_heads=2, kv_num_heads=2),
    "rotary pairs": in_attention("RotaryEmbedding", interleaved=1),
    "mask dropped": ("layers.1.attention", lambda g: g.node("layers.1.attention", "Attention").input.pop()),
    "key for value": (
        "layers.2.attention",
        lambda g: (n := g.node("layers.2.attention", "Attention")).input.__setitem__(2, n.input[1]),
    ),
    "sine for cosine": (
        "layers.1.attention",
        lambda g: (n := g.node("layers.1.attention", "RotaryEmbedding")).input.__setitem__(1, n.input[2]),
    ),
    "bias dropped": in_weights("layers.1.ffn.down", 2, np.zeros_like),
    "bias added twice": in_weights("layers.0.attention.output", 2, lambda x: 2 * x),
    "matrix transposed": in_weights("layers.1.attention.output", 1, np.transpose),
    "matrix in fp16": in_weights("layers.2.ffn.up", 1, lambda x: x.astype(np.float16)),
    "one weight changed": in_weights("layers.1.ffn.gate", 1, one_element),
    "NaN in a weight": in_weights("layers.1.ffn.up", 1, lambda x: x * np.nan),
    "gate and up swapped": (
        "layers.1.ffn",
        lambda g: g.swap(g.node("layers.1.ffn.gate", "Gemm"), g.node("layers.1.ffn.up", "Gemm"), 1),
    ),
    "layers swapped": (
        "layers.0.ffn",
        lambda g: g.swap(g.node("layers.0.ffn.down", "Gemm"), g.node("layers.2.ffn.down", "Gemm"), 1),
    ),
    "residual dropped": (
        "layers.2.ffn",
        lambda g: g.become(n := g.node("layers.2.ffn.residual", "Add"), "Identity", n.input[1]),
    ),
}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    (folder / "spec.yaml").write_text(yaml.safe_dump(merged(TINY, OURS)))
    return blockc.compile(folder / "spec.yaml", folder / "bundle", target="onnx")


@pytest.mark.parametrize("fault", IN_OURS)
def test_a_fault_in_our_saved_graph_is_located(ours, fault):
    stage, plant = IN_OURS[fault]
    graph = Saved(shutil.copytree(ours.path, Path("bundle")) / "model.onnx")
    plant(graph)
    graph.save()
    for report in blockc.validate("bundle"), blockc.validate(graph.path, "bundle/spec.yaml"):
        assert_fails(report, stage)
        assert report.failure.place.text.strip().startswith(stage.rpartition(".")[2])


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("theirs"))
        torch.manual_seed(0)
        model, spec = bert()
        return folder / export(model, call_bert, token_inputs()), folder / spec


def unmasked(graph):
    for layer in range(3):
        add = graph.node(f"layer.{layer}/attention/self", "Add", -1)
        graph.become(add, "Identity", add.input[0])


WEIGHTS, ARITHMETIC = "different weights rather than", "the arithmetic or the wiring differs"
IN_THEIRS = {
    "GELU's constant": (
        "layers.1.ffn",
        ARITHMETIC,
        lambda g: g.change(g.node("layer.1/intermediate", "Div"), 1, lambda x: 1.41),
    ),
    "eps": (
        "layers.2.attention",
        "what `block.norm.eps: 0.001` would",
        lambda g: g.set(g.node("layer.2/attention", "LayerNormalization"), epsilon=1e-3),
    ),
    "no scale": (
        "layers.1.attention",
        "what `block.attention.scale: 1.0` would",
        lambda g: g.change(g.node("layer.1/attention/self", "Mul"), 1, np.ones_like),
    ),
    "softmax axis": ("layers.0.attention", "", lambda g: g.set(g.node("layer.0/", "Softmax"), axis=2)),
    "mask dropped": ("layers.0.attention", "only with padding", unmasked),
    "stale matrix": (
        "layers.2.ffn",
        WEIGHTS,
        lambda g: g.change(g.node("layer.2/output", "MatMul"), 1, one_element),
    ),
    "bias dropped": (
        "layers.1.attention",
        WEIGHTS,
        lambda g: g.change(g.node("layer.1/attention/output/dense", "Add"), 0, np.zeros_like),
    ),
    "query and key swapped": (
        "layers.1.attention",
        ARITHMETIC,
        lambda g: g.swap(
            g.node("layer.1/attention/self/query", "MatMul"),
            g.node("layer.1/attention/self/key", "MatMul"),
            1,
        ),
    ),
    "positions off by one": (
        "embeddings",
        "",
        lambda g: g.change(g.node("position_embeddings", "Gather"), 0, lambda x: np.roll(x, 1, 0)),
    ),
}


@pytest.mark.parametrize("fault", IN_THEIRS)
def test_a_fault_in_an_exported_graph_is_located_and_explained(theirs, fault):
    (stage, hint, plant), graph = IN_THEIRS[fault], Saved(theirs[0])
    plant(graph)
    report = blockc.validate(graph.save("wrong.onnx"), theirs[1])
    assert_fails(report, stage, hint)
    again = blockc.validate("wrong.onnx", theirs[1], inputs=report.failure.reproducer)
    assert {probe.name: probe.fault for probe in again.runs[0].probes}[report.failure.reproducer]


def test_the_dynamo_exporter_is_located_too():
    model, spec = bert()
    shapes = [[{0: "batch", 1: "sequence"}] * 3]
    options = {
        "dynamo": True,
        "opset_version": 18,
        "dynamic_axes": None,
        "dynamic_shapes": [tuple(shapes[0])],
    }
    graph = Saved(export(model, call_bert, token_inputs(), **options))
    blockc.assert_valid(graph.path, spec)
    graph.become(erf := graph.node("", "Erf", 1), "Tanh", erf.input[0])
    assert_fails(blockc.validate(graph.save("wrong.onnx"), spec), "layers.1.ffn")


def test_a_sum_that_is_fused_away_is_still_followed(theirs):
    optimised = optimize_model(str(theirs[0]), "bert", 4, 32, opt_level=0)
    optimised.save_model_to_file("fused.onnx")
    assert not blockc.assert_valid("fused.onnx", theirs[1], fail_on="all").findings
    graph = Saved("fused.onnx")
    gelu = [node for node in graph.graph.node if node.op_type == "BiasGelu"][2]
    gelu.op_type = "FastGelu"
    assert_fails(
        blockc.validate(graph.save(), theirs[1]), "layers.2.ffn", "`block.ffn.activation: gelu_tanh`"
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
class TestHalfPrecision:
    def test_it_is_run_twice(self, dtype):
        model, spec = bert()
        report = blockc.assert_valid(export(model.to(dtype), call_bert, token_inputs()), spec)
        wide, real = (run.outputs["last_hidden_state"].overall for run in report.runs)
        assert wide.budget < 1e-5 < 1e-4 < real.error

    def test_a_wrong_gelu_fails(self, dtype):
        model, spec = bert()
        model.encoder.layer[1].intermediate.intermediate_act_fn = torch.nn.GELU("tanh")
        report = blockc.validate(export(model.to(dtype), call_bert, token_inputs()), spec)
        assert_fails(report, "layers.1.ffn", "gelu_tanh")

    def test_a_dropped_mask_fails(self, dtype):
        model, spec = bert()
        graph = Saved(export(model.to(dtype), call_bert, token_inputs()))
        unmasked(graph)
        assert_fails(blockc.validate(graph.save(), spec), "layers.0.attention", "only with padding")

    def test_a_decoder_with_a_cache(self, dtype):
        model, spec = llama()
        assert len(blockc.assert_valid(export_with_cache(model.to(dtype)), spec).runs) == 4

    def test_a_fault_in_a_bundle_shows_in_its_saved_graph(self, write_spec, dtype):
        name = "fp16" if dtype is torch.float16 else "bf16"
        bundle = blockc.compile(write_spec(), target="cuda", dtype=name)
        graph = Saved(bundle.path / "model.onnx")
        graph.node("layers.1.ffn", "BiasGelu").op_type = "FastGelu"
        graph.save()
        assert_fails(blockc.validate(bundle), "layers.1.ffn", "gelu_tanh")


@pytest.mark.parametrize("keep", [[], ["LayerNormalization", "Gather"]])
def test_onnx_runtimes_conversion_to_fp16_passes(keep):
    model, spec = bert()
    for parameter in model.parameters():  # with digits to lose
        parameter.data *= 1.001
    model.save_pretrained("model")
    converted = optimize_model(str(export(model, call_bert, token_inputs())), "bert", 4, 32, opt_level=0)
    converted.model.opset_import.add(domain="com.microsoft", version=1)
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, op_block_list=keep)
    converted.save_model_to_file("half.onnx")
    report = blockc.assert_valid("half.onnx", spec)
    assert report.runs[0].outputs["last_hidden_state"].overall.budget < 1e-5


def test_gemmas_gains_pass_in_half_precision():
    model, spec = llama("gemma2", head_dim=8, sliding_window=8)
    inputs = {name: token_inputs()[name] for name in ("input_ids", "attention_mask")}
    graph = export(model.half(), call_decoder, inputs, ["logits"])
    assert blockc.assert_valid(graph, spec).runs[0].outputs["logits"].overall.budget < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_folded_weight_loosens_only_its_own_stage(dtype):
    model, spec = bert()
    attention = model.encoder.layer[0].attention.self
    for parameter in attention.query.parameters():
        parameter.data *= attention.scaling
    attention.scaling = 1.0
    assert "explains 2 constants" in str(
        blockc.assert_valid(export(model.to(dtype), call_bert, token_inputs()), spec)
    )
    model.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.GELU("tanh")
    assert_fails(blockc.validate(export(model, call_bert, token_inputs()), spec), "layers.0.ffn", "gelu_tanh")


def test_widening_does_not_mend_a_graph_of_mixed_types():
    model, spec = bert()
    graph = Saved(export(model.half(), call_bert, token_inputs()))
    assert "should in fp32" in blockc.validate(graph.path, spec, dtype="fp32").failure.cause
    bias = next(each for each in graph.graph.initializer if each.name.endswith("dense.bias"))
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias).astype("f"), bias.name))
    with pytest.raises(InputError, match="different types"):
        blockc.validate(graph.save(), spec)


@pytest.mark.parametrize("last", [slice(-1, None), -1])
def test_logits_for_the_last_token_and_an_untested_mask_are_reported(last):
    model, spec = llama()
    inputs = {name: token_inputs()[name] for name in ("input_ids", "attention_mask")}
    graph = export(
        model, lambda *x: call_decoder(*x)[:, last], inputs, ["logits"], axes={"logits": {0: "batch"}}
    )
    text = str(blockc.assert_valid(graph, spec))
    assert "last token only" in text
    assert "THE MASK IS NOT TESTED" in text
    np.savez("left.npz", input_ids=[[0, 4, 5]], attention_mask=[[0, 1, 1]])
    with pytest.raises(InputError, match="needs `left` padding"):
        blockc.validate(graph, spec, inputs="left.npz")
    blockc.assert_valid(graph, spec, inputs="left.npz", map="attention_mask=attention_mask:left:right")


def test_overflow_fails_only_in_the_real_types_and_names_its_node(write_spec):
    class Naive(torch.nn.RMSNorm):
        def forward(self, x):
            return x / (x.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * self.weight

    model = torch_encoder(layers=1, norm=Naive(32))
    spec = write_spec(layers=1, final_norm={"kind": "rms"}, weights={"source": saved(model)})
    graph = export(
        model.half().train(False),
        lambda m, x: m.norm(slow_layer(m.layers[0], x)),
        {"x": torch.zeros(2, 7, 32).half()},
    )
    report = blockc.validate(graph, spec)
    assert_fails(report, "final_norm", "only in fp16", "Pow` overflows")
    assert "fp16-reductions" in {finding.kind for finding in report.findings}


def slow_layer(layer, x, padding=None, window=None):
    """`nn.MultiheadAttention` bakes its example's length into a traced graph."""
    own = layer.self_attn
    packed = torch.nn.functional.linear(layer.norm1(x), own.in_proj_weight, own.in_proj_bias)
    query, key, value = packed.reshape(x.shape[0], x.shape[1], 3, 4, 8).permute(2, 0, 3, 1, 4)
    scores, places = query @ key.transpose(2, 3) * 8**-0.5, torch.arange(x.shape[1])
    if padding is not None:
        scores = (
            scores + padding
            if padding.is_floating_point()
            else scores.masked_fill(padding[:, None, None], -1e4)
        )
    if window:
        scores = scores.masked_fill((places[:, None] - places).abs() >= window, -1e4)
    x = x + own.out_proj((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
    return x + layer.linear2(layer.activation(layer.linear1(layer.norm2(x))))


class TestSignatures:
    X, PADDING = torch.zeros(2, 7, 32), torch.zeros(2, 7, dtype=torch.bool)

    @pytest.fixture(autouse=True)
    def _model(self, write_spec):
        self.model = torch_encoder(layers=1)
        self.spec = write_spec(layers=1, weights={"source": saved(self.model)})

    def graph(self, call, outputs=("out",), axes=None, **inputs):
        return export(self.model, lambda m, *x: call(m.layers[0], *x), inputs, outputs, axes=axes)

    def test_without_a_mask_nothing_is_padded(self):
        graph = self.graph(slow_layer, x=self.X)
        report = blockc.assert_valid(graph, self.spec)
        assert not any("padded" in probe.name for probe in report.runs[0].probes)
        assert not blockc.validate(graph, self.spec, fail_on="no-mask")

    def test_pytorchs_mask_is_known_by_its_name(self):
        graph = self.graph(slow_layer, src=self.X, src_key_padding_mask=self.PADDING)
        assert "right only" in str(blockc.assert_valid(graph, self.spec))
        report = blockc.assert_valid(
            graph, self.spec, map={"src_key_padding_mask": "attention_mask:padding:anywhere"}
        )
        assert "padding between tokens" in [probe.name for probe in report.runs[0].probes]

    def test_an_unknown_mask_is_never_guessed(self):
        graph = self.graph(slow_layer, x=self.X, pad=self.PADDING)
        with pytest.raises(InputError, match="cannot tell what the graph's input `pad` is"):
            blockc.validate(graph, self.spec)
        assert_fails(
            blockc.validate(graph, self.spec, map="pad=attention_mask"),
            None,
            "gone when the mask is inverted",
            "pad=attention_mask:padding",
        )
        blockc.assert_valid(graph, self.spec, map="pad=attention_mask:padding")

    @pytest.mark.parametrize("queries", [1, 7])
    def test_an_additive_mask(self, queries):
        axes = {"m": {0: "batch", 3: "sequence"} | ({2: "sequence"} if queries > 1 else {})}
        graph = self.graph(slow_layer, axes=axes, x=self.X, m=torch.zeros(2, 1, queries, 7))
        blockc.assert_valid(graph, self.spec, map={"m": "attention_mask:additive"})

    def test_lengths_and_sequence_first(self):
        def call(layer, x, lengths):
            return slow_layer(
                layer, x.transpose(0, 1), torch.arange(x.shape[0]) >= lengths[:, None]
            ).transpose(0, 1)

        graph = self.graph(call, x=self.X.transpose(0, 1), n=torch.tensor([7, 3], dtype=torch.int32))
        names = [
            "x=hidden_states:sequence_first",
            "n=attention_mask:lengths",
            "out=last_hidden_state:sequence_first",
        ]
        blockc.assert_valid(graph, self.spec, map=names)
        report = blockc.validate(graph, self.spec, map=names, set="block.ffn.activation=relu")
        assert_fails(report, "layers.0.ffn", "`block.ffn.activation: gelu`")
        feed = dict(np.load(report.failure.feed))
        assert onnxruntime.InferenceSession(graph).run(None, feed)[0].shape == feed["x"].shape

    @pytest.mark.parametrize("is_masked", [False, True])
    def test_a_fixed_shape_is_held_to_that_shape(self, is_masked):
        inputs = {"x": self.X} | ({"key_padding_mask": self.PADDING} if is_masked else {})
        graph = self.graph(slow_layer, axes={name: {} for name in [*inputs, "out"]}, **inputs)
        assert blockc.assert_valid(graph, self.spec).longest == 7
        assert not blockc.validate(graph, self.spec, fail_on="baked-shapes")
        assert_fails(
            blockc.validate(graph, self.spec, set="block.attention.heads=2"), "layers.0.attention", "heads: 4"
        )

    def test_a_baked_in_length_fails_at_another(self):
        graph = self.graph(lambda layer, x: slow_layer(layer, x.reshape(-1, 7, 32)), x=self.X)
        assert_fails(blockc.validate(graph, self.spec), None, "only at another shape")

    def test_rows_that_leak_into_each_other_fail_in_a_batch(self):
        graph = self.graph(lambda layer, x: slow_layer(layer, x + 0.01 * (x.mean(0) - x)), x=self.X)
        assert_fails(blockc.validate(graph, self.spec), None, "not in a batch")

    @pytest.mark.parametrize("window", [None, 11])
    def test_a_wrong_window_fails_only_past_it(self, window):
        graph = self.graph(lambda layer, x: slow_layer(layer, x, window=window), x=self.X)
        assert_fails(
            blockc.validate(graph, self.spec, set="block.attention.window=10"),
            "layers.0.attention",
            "past the window of 10",
        )

    def test_no_output_goes_uncompared(self):
        graph = self.graph(
            lambda layer, x: (slow_layer(layer, x), x.sum(1)), ["last_hidden_state", "pooled"], x=self.X
        )
        with pytest.raises(InputError, match="nothing to compare with the graph's output `pooled`"):
            blockc.validate(graph, self.spec)
        with pytest.raises(InputError, match="no output of the graph is left"):
            blockc.validate(graph, self.spec, map={"*": "ignore", "x": "hidden_states"})
        assert "NOT COMPARED, as --map asks: pooled" in str(
            blockc.assert_valid(graph, self.spec, map="pooled=ignore")
        )

    @pytest.mark.parametrize(
        ("names", "message"),
        [
            ("y=hidden_states", "no input or output of the graph"),
            ("x=hiden_states", "did you mean `hidden_states`"),
            ("x=hidden_states:padding", "has no option `padding`"),
            ("x", "is not NAME=ROLE"),
        ],
    )
    def test_a_wrong_mapping_is_refused(self, names, message):
        with pytest.raises(InputError, match=message):
            blockc.validate(self.graph(slow_layer, x=self.X), self.spec, map=names)


def test_a_fault_that_needs_a_cache_is_called_so():
    model, spec = llama()
    report = blockc.assert_valid(export_with_cache(model), spec)
    assert "padded on the left" in [probe.name for probe in report.runs[1].probes]
    restarting = export_with_cache(model, lambda given: given - given[:, :1])
    assert_fails(blockc.validate(restarting, spec), "layers.0.attention", "only with a cache")


def test_a_wrong_cache_output_fails():
    model, spec = llama()
    graph = Saved(export_with_cache(model))
    first, second = (
        next(x for x in graph.graph.node if name in x.output) for name in ("present.1.key", "present.1.value")
    )
    for node, name in ((first, "present.1.value"), (second, "present.1.key")):
        old = node.output[0]
        node.output[0] = f"inner.{old}"
        for user in graph.graph.node:
            user.input[:] = [f"inner.{old}" if each == old else each for each in user.input]
        graph.become(graph.graph.node.add(output=[f"swapped.{name}"]), "Identity", node.output[0])
    for output in graph.graph.output:
        output.name = f"swapped.{output.name}" if output.name.startswith("present.1") else output.name
    names = "past_key_values.1.*=cache:swapped.present.1.*"
    assert_fails(blockc.validate(graph.save(), spec, map=names), "layers.1.attention", "only with a cache")


def test_angles_in_fp32_are_no_fault_at_late_positions():
    model, spec = llama(max_position_embeddings=4096, num_hidden_layers=1)
    inputs = {name: token_inputs()[name] for name in ("input_ids", "attention_mask")}
    graph = export(
        model,
        call_decoder,
        inputs,
        ["logits"],
    )
    assert blockc.assert_valid(graph, spec).longest == 4096


def test_robertas_padding_id_is_kept_for_padding():
    model = published(
        "roberta", "AutoModelForSequenceClassification", intermediate_size=64, type_vocab_size=1
    )
    inputs = {name: token_inputs()[name] for name in ("input_ids", "attention_mask")}
    graph = export(
        model,
        lambda m, ids, mask: m(input_ids=ids, attention_mask=mask).logits,
        inputs,
        ["logits"],
        axes={"logits": {0: "batch"}},
    )
    blockc.assert_valid(graph, blockc.import_model("model", "roberta.yaml"))


@pytest.mark.slow
def test_a_chaotic_graph_passes_and_hides_no_fault(write_spec):
    model = torch_encoder(layers=24, norm_first=False)
    for layer in model.layers:
        layer.self_attn.in_proj_weight.data[:64] *= 12
        layer.self_attn.in_proj_weight.data[64:] *= 3
    spec = write_spec(layers=24, block={"norm": {"placement": "post"}}, weights={"source": saved(model)})
    graph = Saved(blockc.compile(spec, target="onnx").path / "model.onnx")
    assert len(blockc.assert_valid(graph.path, spec).runs[0].sublayers) == 50
    graph.set(graph.node("layers.23.ffn", "Gelu"), approximate="tanh")
    assert_fails(blockc.validate(graph.save("wrong.onnx"), spec), "layers.23.ffn")


def test_a_failure_points_at_the_override_that_describes_it(write_spec):
    spec = write_spec(
        "width: 32\nlayers: 2\nblock:\n  attention: {heads: 4}\n"
        "overrides:\n- layers: 1\n  ffn: {activation: relu}\nweights: {seed: 0}\n"
    )
    graph = blockc.compile(spec, set=["overrides=null", "limits.sequence=20"]).path / "model.onnx"
    assert blockc.validate(graph, spec, set="limits.sequence=20").failure.place.line == 7


class TestBundles:
    def test_the_spec_its_settings_and_its_layout_travel(self, write_spec):
        Path("names.yaml").write_text("base: torch-encoder\nprefix: net\n")
        state = {f"net.{name}": x for name, x in torch_encoder(activation="relu").state_dict().items()}
        spec = write_spec(weights={"source": saved(state), "layout": "names.yaml"})
        bundle = blockc.compile(spec, set={"block.ffn.activation": "relu"})
        for path in (spec, Path("names.yaml")):
            path.unlink()
        blockc.assert_valid(shutil.move(bundle.path, "moved"))

    def test_the_checkpoint_must_be_the_one_that_was_compiled(self, write_spec):
        bundle = blockc.compile(write_spec(), weights=saved(torch_encoder()))
        Path("model.pt").rename("elsewhere.pt")
        with pytest.raises(InputError, match=r"(?s)no checkpoint at.*--weights"):
            blockc.validate(bundle)
        blockc.assert_valid(bundle, weights="elsewhere.pt")
        saved(torch_encoder())
        with pytest.raises(InputError, match="not those that"):
            blockc.validate(bundle)

    def test_a_gpu_bundle_says_that_its_engine_has_not_run(self, write_spec):
        bundle = blockc.compile(write_spec(**DECODER), target="tensorrt", graph_only=True)
        assert "HAS NOT RUN ON A GPU" in str(blockc.assert_valid(bundle))
        with pytest.raises(MachineError):
            blockc.validate(bundle, require_device=True)

    def test_against_finds_a_spec_that_misdescribes_the_model(self, write_spec):
        model = torch_encoder(activation="relu")
        bundle = blockc.compile(write_spec(), weights=saved(model))
        assert_fails(blockc.validate(bundle, against=model), None, "`block.ffn.activation: relu`")
        assert blockc.assert_valid(
            blockc.compile(write_spec(block={"ffn": {"activation": "relu"}}), weights="model.pt"),
            against=model,
        ).against

    def test_another_spec_is_refused(self, write_spec):
        with pytest.raises(InputError, match="other inputs, outputs or limits"):
            blockc.validate(blockc.compile(write_spec()), write_spec(**TOKENS))
