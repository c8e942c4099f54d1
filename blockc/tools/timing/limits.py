"""This machine's limits, measured with the runtime's own kernels on work that suits them best."""

import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

from blockc.backends.onnxruntime.library import new_options, open_session
from blockc.bundle.signature import Record

_SIDE = 1024
# Larger than any cache that a few cores can use.
_STREAMED_BYTES = 2**29
_SECONDS = 0.4


class Limits(Record):
    fp32_flops: float
    int8_flops: float
    bytes_per_second: float


def measure_limits(threads: int) -> Limits:
    random, square = np.random.default_rng(0), (_SIDE, _SIDE)
    floats, codes = random.random(square, np.float32), random.integers(-64, 64, square, np.int8)
    wide = random.random((_SIDE, _STREAMED_BYTES // (4 * _SIDE)), np.float32)
    return Limits(
        fp32_flops=2 * _SIDE**3 / _best_seconds("MatMul", floats, floats, threads),
        int8_flops=2 * _SIDE**3 / _best_seconds("MatMulInteger", codes.view(np.uint8), codes, threads),
        bytes_per_second=wide.nbytes / _best_seconds("MatMul", floats[:1], wide, threads),
    )


def _best_seconds(operator: str, x: np.ndarray, matrix: np.ndarray, threads: int) -> float:
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    node, weight = helper.make_node(operator, ["x", "w"], ["y"]), numpy_helper.from_array(matrix, "w")
    graph = helper.make_graph([node], "limit", [given], [onnx.ValueInfoProto(name="y")], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options, times = new_options(), list[float]()
    options.intra_op_num_threads = threads
    session = open_session(model.SerializeToString(), options, "CPUExecutionProvider", {}, "reinstall it")
    while len(times) < 5 or sum(times) < _SECONDS:
        began = time.perf_counter()
        session.run(None, {"x": x})
        times.append(time.perf_counter() - began)
    return min(times)
