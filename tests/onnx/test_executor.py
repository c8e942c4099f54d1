"""The executor against ONNX Runtime's CPU kernels and onnx.reference."""

import numpy as np
import onnx
import onnx.reference
import onnx_ir
import onnxruntime
import pytest

from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.interpreter.table import OPERATORS, Unmodelled
from blockc.verify.executor import Executor
from tests.support import assert_close
from tests.support.onnx_nodes import one_node

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32) * 2


def ints(values, dtype=np.int64):
    return np.array(values, dtype)


X, Y, GAIN, BIAS = floats(3, 8), floats(3, 8), floats(8), floats(8)
I, J, FLAGS = ints([[7, -7, 2], [0, 5, 3]]), ints([2, 5, 3]), floats(3, 8) > 0  # noqa: E741
QKV = floats(2, 6, 32), floats(2, 6, 16), floats(2, 6, 16)
VISIBLE = (floats(2, 1, 6, 6) > 0) | np.eye(6, dtype=bool)
HEADS = {"q_num_heads": 4, "kv_num_heads": 2}
GROUPED = [*QKV, None, None, ints([5, 5], np.int32), ints(6, np.int32)]
CACHES, ANGLES = floats(2, 2, 2, 9, 16), floats(9, 8)
ROTATION = {"num_heads": 4, "rotary_embedding_dim": 4}

BYTES = RANDOM.integers(256, size=(5, 3, 16), dtype=np.uint8)
BLOCKS = {"N": 5}

CASES = [
    ("DequantizeLinear", [BYTES[0].view(np.int8), floats(3)], {"axis": 0}),
    ("DequantizeLinear", [BYTES[0].view(np.int8), floats(3, 4)], {"axis": 1, "block_size": 4}),
    ("DequantizeLinear", [BYTES[0].view(np.int8), floats(1).reshape(())], {}),
    ("QuantizeLinear", [(X * 80).round() / 2, np.ones((), np.float32), ints(0, np.int8)], {}),
    ("MatMulNBits", [floats(2, 48), BYTES, floats(5, 3)], BLOCKS | {"K": 48, "bits": 8, "block_size": 16}),
    (
        "MatMulNBits",
        [floats(2, 96), BYTES, floats(5, 3), BYTES[:, 0, :2].copy()],
        BLOCKS | {"K": 96, "bits": 4, "block_size": 32},
    ),
    *(
        (name, [X], {})
        for name in ("Abs", "Erf", "Exp", "Relu", "Sigmoid", "Tanh", "Shape", "Size", "Transpose", "Gelu")
    ),
    *((name, [X, GAIN], {}) for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
    *(
        (name, [I, J], {})
        for name in ("Div", "Mod", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    ),
    *((name, [FLAGS, FLAGS[0]], {}) for name in ("And", "Or", "Xor")),
    *((name, [FLAGS], {}) for name in ("Not", "NonZero")),
    *(
        (name, [X, ints([1])], {"keepdims": keep})
        for name in ("ReduceL2", "ReduceMean", "ReduceSum")
        for keep in (0, 1)
    ),
    ("ReduceMax", [I], {"keepdims": 0}),
    ("Sqrt", [np.abs(X)], {}),
    ("Log", [np.abs(X)], {}),
    ("Cast", [X], {"to": onnx.TensorProto.INT32}),
    ("Cast", [I], {"to": onnx.TensorProto.BOOL}),
    ("Concat", [X, Y], {"axis": 1}),
    ("CumSum", [I, ints(1)], {}),
    ("CumSum", [X, ints(0)], {"exclusive": 1}),
    ("Expand", [J[:, None], ints([2, 1, 4])], {}),
    ("Gather", [X, ints([[2, -1], [0, 0]])], {}),
    ("Gather", [X, ints(1)], {"axis": 1}),
    ("GatherND", [QKV[0], ints([[1, 5], [0, 2]])], {}),
    ("Flatten", [QKV[0]], {"axis": 2}),
    ("GatherElements", [X, ints([[7, 0], [1, 1], [2, 5]])], {"axis": 1}),
    ("TopK", [X.round(), ints([3])], {"axis": 1}),
    ("Pad", [QKV[0], ints([0, 2, 0, 1, 1, 3])], {}),
    ("Range", [ints(1), ints(8), ints(3)], {}),
    ("Reshape", [QKV[0], ints([0, -1, 0, 2])], {}),
    ("ScatterElements", [I, ints([[2, 0, 1], [1, 2, 0]]), I], {"axis": 1}),
    ("Slice", [QKV[0], ints([0, 1]), ints([99, 3]), ints([0, 2])], {}),
    ("Split", [X, ints([3, 5])], {"axis": 1}),
    ("Transpose", [QKV[0]], {"perm": [1, 2, 0]}),
    ("Unsqueeze", [X, ints([3, 0])], {}),
    ("Where", [FLAGS, X, GAIN], {}),
    ("Softmax", [X], {"axis": -1}),
    ("MatMul", [QKV[1], floats(16, 5)], {}),
    ("Gemm", [X, floats(8, 8), BIAS], {"transB": 1}),
    ("Gemm", [X, floats(8, 5)], {}),
    ("Gelu", [X], {"approximate": "tanh"}),
    ("LayerNormalization", [X, GAIN, BIAS], {"epsilon": 0.5}),
    ("RMSNormalization", [X, GAIN], {"epsilon": 0.5}),
    ("Attention", QKV, HEADS | {"scale": 0.25}),
    ("Attention", QKV, HEADS | {"is_causal": 1}),
    ("Attention", [*QKV, VISIBLE], HEADS),
    ("Attention", [*QKV, None, None, None, ints([6, 2])], HEADS),
    ("Attention", [floats(2, 4, 6, 8), floats(2, 2, 6, 8), floats(2, 2, 6, 8), VISIBLE], {}),
    ("Attention", [floats(2, 4, 3, 16), *CACHES, np.where(floats(2, 4, 3, 9) < 2, floats(9), -np.inf)], {}),
    ("RotaryEmbedding", [QKV[0], *floats(2, 2, 6, 2)], ROTATION),
    ("RotaryEmbedding", [QKV[0], *floats(2, 2, 6, 2)], ROTATION | {"interleaved": 1}),
    ("TensorScatter", [CACHES[0], floats(2, 2, 3, 16), ints([6, 1])], {}),
    *(
        (
            "GroupQueryAttention",
            [
                floats(rows, new, 128),
                None,
                None,
                *CACHES[:, :rows],
                last,
                ints(last.max() + 1, np.int32),
                np.cos(ANGLES),
                np.sin(ANGLES),
            ],
            {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, **others},
        )
        for rows, new, last, others in [
            (2, 1, ints([8, 2], np.int32), {"softcap": 2.0, "local_window_size": 4}),
            (1, 3, ints([7], np.int32), {"rotary_interleaved": 1}),
        ]
    ),
    *(
        (
            "MoE",
            [X, floats(3, 4), floats(4, rows, 8), floats(4, rows), floats(4, 8, 6), floats(4, 8)],
            {
                "k": 2,
                "activation_type": activation,
                "normalize_routing_weights": 1,
                "swiglu_fusion": rows // 12,
            },
        )
        for activation, rows in (("relu", 6), ("silu", 6), ("swiglu", 12))
    ),
    ("BiasGelu", [X, BIAS], {}),
    ("FastGelu", [X, BIAS], {}),
    ("QuickGelu", [X], {"alpha": 1.0}),
    ("SkipLayerNormalization", [X, Y, GAIN, BIAS], {"epsilon": 0.5}),
    ("SkipSimplifiedLayerNormalization", [X, Y, GAIN], {"epsilon": 0.5}),
    ("GroupQueryAttention", GROUPED, {"num_heads": 4, "kv_num_heads": 2, "scale": 0.25}),
    ("GroupQueryAttention", GROUPED, {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 3}),
]


def execute(model, feeds):
    return list(Executor(onnx_ir.from_proto(model)).run(feeds).values())


def on_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(
        None, feeds
    )


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_each_operator(case):
    model, feeds = one_node(*case)
    oracles = [on_onnxruntime(model, feeds)]
    if not model.graph.node[0].domain:
        oracles.append(onnx.reference.ReferenceEvaluator(model).run(None, feeds))
    for oracle in oracles:
        for found, expected in zip(execute(model, feeds), oracle, strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            assert_close(found.astype(float), expected.astype(float))


def test_every_operator_has_a_case():
    tested_apart = {"PackedMultiHeadAttention", "TRT_Attention"}
    assert {name for _, name in OPERATORS} == {case[0] for case in CASES} | tested_apart


def test_fp8_rounds_and_saturates_as_the_standard_says():
    """At every code, at every tie between two, and past both ends."""
    fp8 = onnx_ir.DataType.FLOAT8E4M3FN.numpy()
    codes = np.arange(127, dtype=np.uint8).view(fp8).astype(np.float32)
    x = np.concatenate(
        [codes, (codes[1:] + codes[:-1]) / 2, [464, 1e9], np.abs(floats(99))], dtype=np.float32
    )
    model, feeds = one_node(
        "QuantizeLinear", [np.stack([x, -x]), np.ones((), np.float32), np.zeros((), fp8)], {}
    )
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop("in2"), "in2"))
    model.graph.input.pop()
    np.testing.assert_equal(execute(model, feeds)[0], expected.astype(np.float32))


def numbers(text):
    return np.array(text.split(), np.float32)


def test_packed_attention_reproduces_onnx_runtimes_own_expected_values():
    """It has only a CUDA kernel. These figures are from ONNX Runtime's test case
    PackedMultiHeadAttentionData_Batch2_HeadSize32_NoAttnBias, rounded: rows of one and two tokens.
    Only four value channels are kept, and the lone token's query and key cannot matter."""
    query, key, value = np.zeros((3, 3, 32), np.float32)
    query[1:] = numbers("""
        3.508 -2.500 -2.599 1.585 2.211 -2.749 -1.003 0.626 2.502 -0.273 -0.330 0.758 0.454 -0.799 0.835 2.537
        0.013 -2.163 2.017 2.107 -1.705 1.355 1.394 -0.995 -4.135 0.563 -0.927 -0.164 -1.313 2.324 -3.053 -1.126
        1.878 -1.804 0.522 2.389 -1.589 0.696 1.650 -0.270 3.596 -1.979 1.170 0.267 -1.168 0.746 0.789 0.157
        -0.933 -0.848 -4.328 -1.947 -1.170 1.626 2.411 3.782 0.264 -0.404 2.044 0.652 0.478 -2.576 0.990 2.479
    """).reshape(2, 32)  # noqa: E501
    key[1:] = numbers("""
        -2.652 1.261 -1.017 0.644 0.955 2.067 0.518 -0.070 0.531 -3.266 1.370 0.139 -0.574 0.807 -3.408 -0.158
        0.978 -0.091 1.185 0.527 -1.861 -0.113 0.859 -2.603 0.727 1.441 0.438 -1.634 -1.058 0.130 0.074 -0.625
        -0.433 -1.800 0.930 2.051 -2.855 -0.217 -0.892 0.155 -2.169 1.468 2.517 -0.495 0.199 0.771 -1.148 1.471
        2.428 1.564 1.699 -0.425 -2.260 -1.181 3.511 -0.302 -1.835 -0.562 2.356 -3.638 -3.200 -1.661 3.235 -1.863
    """).reshape(2, 32)  # noqa: E501
    value[:, :4] = [
        [-0.892, 0.026, -0.849, 1.435],
        [-2.116, -1.509, 1.639, 2.328],
        [1.352, -2.215, -0.118, -1.743],
    ]
    expected = [
        [-0.892, 0.026, -0.849, 1.435],
        [0.212, -1.983, 0.459, -0.405],
        [1.172, -2.178, -0.027, -1.532],
    ]
    inputs = [query, key, value, None, ints([[0, 2], [3, 1]], np.int32), ints([0, 1, 3], np.int32)]
    (found,) = execute(*one_node("PackedMultiHeadAttention", inputs, {"num_heads": 1}))
    np.testing.assert_allclose(found[:, :4], expected, atol=2e-3)


def test_packed_attention_splits_heads_as_its_padded_twin_does():
    query, key, value = floats(3, 2, 4, 24)
    real, attributes = np.arange(4) < ints([[2], [4]]), {"num_heads": 3, "scale": 0.2}
    padded, feeds = one_node("Add", [query, key, value, None, ints([2, 4], np.int32)], attributes)
    padded.graph.node[0].op_type, padded.graph.node[0].domain = "MultiHeadAttention", MICROSOFT
    offsets = ints([[0, 1, 4, 5], [6, 7, 2, 3]], np.int32)
    inputs = [query[real], key[real], value[real], None, offsets, ints([0, 2, 6], np.int32)]
    (found,) = execute(*one_node("PackedMultiHeadAttention", inputs, attributes))
    assert_close(found, on_onnxruntime(padded, feeds)[0][real])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (("Cos", [X], {}), "the operator ::Cos"),
        (("Gemm", [X, Y], {"transA": 1}), "transA"),
        (("CumSum", [X, ints(0)], {"reverse": 1}), "reverse"),
        (("Pad", [X, ints([0] * 4), floats(1)], {}), "too many positional"),
        (("Attention", QKV, HEADS | {"softcap": 5.0}), "softcap"),
        (("Attention", [*QKV, None, X, X], HEADS), "the input `past_key`"),
        (("Attention", [floats(2, 1, 32), *QKV[1:]], HEADS | {"is_causal": 1}), "fewer keys than queries"),
        (("TensorScatter", [*CACHES[:1], floats(2, 2, 3, 16), ints([0, 7])], {}), "past the end"),
        (("Attention", [*QKV, VISIBLE], HEADS | {"is_causal": 1}), "more than one"),
        (("Attention", [*QKV, ~VISIBLE & False], HEADS), "sees no key"),
        (("LayerNormalization", [X, GAIN], {}, ["a", "mean"]), "output 1"),
        (("Add", [X, X.astype(np.float16)], {}), "mixed types"),
    ],
)
def test_what_is_not_modelled_is_refused(case, words):
    with pytest.raises(Unmodelled, match=words):
        execute(*one_node(*case))


def test_fp16_really_overflows():
    model, feeds = one_node("Mul", [np.float16([300, 2]), np.float16([300, 1 + 2**-10])], {})
    executor = Executor(onnx_ir.from_proto(model))
    assert executor.run(feeds)["a"].tolist() == [np.inf, 2 + 2**-9]
    assert executor.overflows == ["node"]
