"""A rule takes an attention only if it declares every feature that the attention has."""

from dataclasses import dataclass, fields, replace

import pytest

import blockc
from blockc.backends import BACKENDS
from blockc.dtypes import DType
from blockc.errors import CompilerBug
from blockc.ir import ops
from blockc.onnx import decompositions, standard_ops
from blockc.onnx.builder import GraphBuilder
from blockc.onnx.rules import DELEGATES

PLAIN = ops.Attention(heads=4, kv_heads=4, head_size=16, causal=False, scale=1.0, max_length=9)


@dataclass(frozen=True, kw_only=True)
class WithSinks(ops.Attention):
    sinks: int = 0


@dataclass(frozen=True)
class RelativeBias(ops.Bias):
    pass


def with_sinks(op):
    return WithSinks(**{field.name: getattr(op, field.name) for field in fields(op)}, sinks=4)


@pytest.mark.parametrize(
    ("op", "feature"), [(with_sinks(PLAIN), "sinks"), (replace(PLAIN, bias=RelativeBias()), "RelativeBias")]
)
def test_every_kernel_of_every_backend_declines_a_new_feature(op, feature):
    configs = [backend.lowering(dtype) for backend in BACKENDS.values() for dtype in backend.dtypes]
    rules = [x for config in configs for x in config.all_rules() if x.op is ops.Attention]
    kernels = [replace(x, guards=()) for x in rules if x.supports is not DELEGATES]
    assert len(kernels) > len(configs)
    assert {x.objection(op) for x in kernels} == {f"has no {feature}"}


def test_a_feature_that_no_rule_declares_stops_the_compile(write_spec, plant):
    plant("layers.1", lambda node, _: with_sinks(node.op) if isinstance(node.op, ops.Attention) else node.op)
    with pytest.raises(CompilerBug, match=r"layers.1.attention: no rule lowers.*Attention: has no sinks"):
        blockc.compile(write_spec())


def test_the_report_gives_the_feature_that_a_rule_lacks(write_spec, monkeypatch):
    without_alibi = replace(standard_ops.attention, supports=standard_ops.attention.supports - {"ALiBi"})
    config = replace(BACKENDS["onnx"].lowering(DType.FP32), rules=(without_alibi,))
    monkeypatch.setattr(BACKENDS["onnx"], "lowering", lambda _: config)
    bundle = blockc.compile(write_spec(positions={"kind": "alibi"}), target="onnx")
    assert "attention 0/2 (Attention: has no ALiBi)" in bundle.summary()
    assert "attention 2/2 (Attention)" in blockc.compile(write_spec(), target="onnx").summary()


def test_no_operator_has_two_decompositions():
    assert len({rule.op for rule in decompositions.RULES}) == len(decompositions.RULES)


def test_a_node_is_held_to_its_schema():
    with pytest.raises(TypeError, match="axes"):
        GraphBuilder("graph", 24, DType.FP32).Gather([1], 0, axes=1)
    with pytest.raises(CompilerBug, match="opset 17 has no operator Gelu"):
        GraphBuilder("graph", 17, DType.FP32).Gelu(1.0)
