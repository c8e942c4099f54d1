"""The emitted graphs, run with no help from blockc."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnx.reference
import pytest

import blockc
from blockc.errors import CompilerBug
from blockc.frontend.weights import load_weights
from blockc.ir import ops, passes
from blockc.ir.builder import build_graph
from blockc.ir.passes import run_passes
from blockc.spec import read_spec
from tests.support import (
    MASK,
    ROOT,
    TOKENS,
    assert_close,
    bare_session,
    graph_of,
    only_norms,
    states,
)


def operators(bundle):
    return Counter(node.op_type for node in graph_of(bundle).graph.node)


@pytest.mark.parametrize("attention", [{}, {"causal": True}, {"window": 2}, {"window": 2, "causal": True}])
def test_the_bare_graph_keeps_the_padding_rule(write_spec, options, attention):
    spec = write_spec(positions=TOKENS["positions"], head=TOKENS["head"], block={"attention": attention})
    session = bare_session(blockc.compile(spec, **options))
    x, real = states(*MASK.shape, 32), MASK == 1
    x[~real] = np.nan
    x[3, 0] = np.inf  # nor may a real token reach another row
    hidden, pooled = session.run(None, {"hidden_states": x, "attention_mask": MASK})
    assert not hidden[~real].any()
    assert not pooled[-1].any()
    for row in (0, 1, 2, 4):
        alone = session.run(
            None, {"hidden_states": x[None, row, real[row]], "attention_mask": MASK[None, row, real[row]]}
        )
        assert_close(hidden[row, real[row]], alone[0][0])
        assert_close(pooled[row], alone[1][0])


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_padded_tokens_reach_no_projection(write_spec, target):
    bundle = blockc.compile(write_spec(), target=target)
    model = onnx.load(bundle.path / "model.onnx")
    inputs = {node.input[0] for node in model.graph.node if "Gemm" in node.op_type}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inputs)
    onnx.save(model, bundle.path / "model.onnx")
    values = bare_session(bundle).run(
        list(inputs), {"hidden_states": states(5, 9, 32), "attention_mask": MASK[:5]}
    )
    assert [len(value) for value in values] == [MASK.sum()] * 8


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({}, {"Attention": 2, "BiasGelu": 2}),
        ({"ffn": {"activation": "relu"}}, {"FusedGemm": 2}),
        ({"ffn": {"activation": "gelu_tanh"}}, {"FastGelu": 2}),
        ({"ffn": {"activation": "swiglu"}}, {"QuickGelu": 2}),
        ({"norm": {"kind": "rms"}}, {"SkipSimplifiedLayerNormalization": 3, "RMSNormalization": 1}),
        ({"attention": {"causal": True, "kv_heads": 2}}, {"GroupQueryAttention": 2}),
        ({"attention": {"causal": True, "heads": 8}}, {"Attention": 2}),
    ],
)
def test_the_fusion_report_tells_what_the_graph_holds(write_spec, block, expected):
    bundle = blockc.compile(write_spec(block=block), target="cpu")
    found, fusions = operators(bundle), bundle.manifest.fusions
    assert {name: found[name] for name in expected} == expected
    assert [f.scope for f in fusions if f.pattern == "attention" and f.kernel] == [
        "layers.0.attention",
        "layers.1.attention",
    ]
    names = {node.name for node in graph_of(bundle).graph.node}
    assert all(f"{f.scope}/{f.kernel}" in names if f.kernel else f.reasons for f in fusions)


@pytest.mark.parametrize(("fuse", "opset", "attentions"), [(True, 23, 2), (False, 17, 0)])
def test_standard_graphs_run_on_onnxs_own_evaluator(write_spec, fuse, opset, attentions):
    block = {"norm": {"kind": "rms"}, "attention": {"kv_heads": 2}, "ffn": {"activation": "geglu"}}
    bundle = blockc.compile(write_spec(**TOKENS, block=block), target="onnx", fuse=fuse)
    model = onnx.load(bundle.path / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
    assert operators(bundle)["Attention"] == attentions
    assert bool(operators(bundle)["NonZero"]) == fuse
    inputs = {"input_ids": MASK * np.arange(9), "attention_mask": MASK, "token_type_ids": MASK}
    evaluated = onnx.reference.ReferenceEvaluator(model).run(None, inputs)
    for found, expected in zip(evaluated, blockc.load(bundle).run(**inputs).values(), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("name", ["classic", "llama-block"])
def test_shipped_specs(options, name):
    bundle = blockc.compile(ROOT / f"specs/{name}.yaml", **options)
    assert bundle.manifest.check.longest == 2048
    assert "RANDOM weights" in bundle.summary()
    assert {tensor.data_type for tensor in graph_of(bundle).graph.initializer} == {
        onnx.TensorProto.FLOAT,
        onnx.TensorProto.INT64,
    }


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("eps", [1e-12, 1e-6, 1e-2])
def test_norms_on_zero_tiny_and_outlying_rows(build, options, kind, eps):
    changes, x, expected = only_norms(kind, eps)
    engine = build(options, **changes)
    for found, row in zip(engine.run(hidden_states=x)["last_hidden_state"], expected, strict=True):
        assert_close(found, row)


def test_a_window_of_4_holds_4_keys_on_its_own_layer(build, options):
    engine = build(options, layers=1, overrides=[{"layers": 0, "attention": {"window": 4, "causal": True}}])
    x = states(1, 12, 32)
    moved = x.copy()
    moved[0, 5] = -moved[0, 5]
    before, after = (engine.run(hidden_states=v)["last_hidden_state"][0] for v in (x, moved))
    assert np.flatnonzero((before != after).any(axis=1)).tolist() == [5, 6, 7, 8]


@pytest.mark.parametrize(
    "setting",
    [
        "block.norm.kind=rms", "block.norm.placement=post", "block.norm.eps=0.1", "block.norm.bias=false",
        "block.attention.heads=2", "block.attention.kv_heads=2", "block.attention.head_size=4",
        "block.attention.scale=0.1", "block.attention.causal=true", "block.attention.window=2",
        "block.attention.bias=false", "block.ffn.activation=relu", "block.ffn.ratio=2", "block.ffn.hidden=5",
        "block.ffn.bias=false", "embeddings.norm=false", "embeddings.norm.eps=0.1",
        "embeddings.token_types=null", "positions=null", "final_norm=true", "head.pool=last",
        "head.normalize=false", "layers=1", "weights.seed=1",
    ],
)  # fmt: skip
def test_every_key_changes_the_result(write_spec, token_bundle, setting):
    changed = blockc.compile(write_spec(**TOKENS), set=[setting])
    before, after = (
        blockc.load(b).run(input_ids=[[1, 2, 3, 4]])["sentence_embedding"] for b in (token_bundle, changed)
    )
    assert np.abs(before - after).max() > 1e-3


@pytest.fixture
def graph(write_spec):
    file = read_spec(write_spec())
    return build_graph(file.spec, load_weights(file).parameters)


def test_the_ir_prints_its_types(graph):
    text = str(run_passes(graph, [passes.drop_padding, passes.fuse_add_norm]))
    assert (
        "%layers.1.attention: float[sequence_tokens, 32] = Attention<heads=4, kv_heads=4, head_size=8,"
        in text
    )
    assert text.count("AddNorm") == 3


@pytest.mark.parametrize(
    ("rewrite", "words"),
    [
        (lambda nodes: nodes[1:], "used before it is defined"),
        (lambda nodes: nodes + nodes[-1:], "defined twice"),
        (lambda nodes: nodes[:-1], "never defined"),
        (
            lambda nodes: [
                replace(n, op=replace(n.op, heads=2)) if isinstance(n.op, ops.Attention) else n for n in nodes
            ],
            "expected",
        ),
    ],
)
def test_the_verifier_names_the_pass_that_broke_the_graph(graph, rewrite, words):
    def careless(graph):
        return replace(graph, nodes=tuple(rewrite(graph.nodes)))

    with pytest.raises(CompilerBug, match=f"after the pass careless.*{words}"):
        run_passes(graph, [careless])


@pytest.mark.slow
def test_a_graph_over_2_gb(write_spec):
    bundle = blockc.compile(write_spec(width=2048, layers=11, block={"attention": {"heads": 16}}))
    assert (bundle.path / "model.onnx.data").stat().st_size > 2**31
    assert blockc.load(bundle).run(hidden_states=states(1, 2, 2048))["last_hidden_state"].std() > 0.5
