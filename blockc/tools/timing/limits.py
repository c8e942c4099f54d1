"""This machine's limits, from loops of bare instructions, or else from ONNX Runtime's best kernels."""

import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

from blockc.backends.native import isa
from blockc.backends.onnxruntime.library import new_options, open_session
from blockc.bundle.signature import Record
from blockc.errors import MachineError

_SIDE = 1024
# Larger than any cache that a few cores can use.
_STREAMED_BYTES = 2**29
_SECONDS = 0.4


class Limits(Record):
    fp32_flops: float
    bf16_flops: float
    int8_flops: float
    bytes_per_second: float


def measure_limits(threads: int) -> Limits:
    try:
        isa.this_cpu()
    except MachineError:
        return _of_onnx_runtime(threads)
    from blockc.backends.native import peaks

    rates = {f"{kind}_flops": peaks.operations_per_second(kind, threads) for kind in ("fp32", "bf16", "int8")}
    return Limits(**rates, bytes_per_second=peaks.bytes_per_second(threads))


def _of_onnx_runtime(threads: int) -> Limits:
    random = np.random.default_rng(0)
    floats = random.random((_SIDE, _SIDE), np.float32)
    int8s = random.integers(-64, 64, (_SIDE, _SIDE), np.int8)
    large = random.random((_SIDE, _STREAMED_BYTES // (4 * _SIDE)), np.float32)
    fp32_flops = 2 * _SIDE**3 / _best_seconds("MatMul", floats, floats, threads)
    return Limits(
        fp32_flops=fp32_flops,
        bf16_flops=fp32_flops,
        int8_flops=2 * _SIDE**3 / _best_seconds("MatMulInteger", int8s.view(np.uint8), int8s, threads),
        bytes_per_second=large.nbytes / _best_seconds("MatMul", floats[:1], large, threads),
    )


def _best_seconds(operator: str, x: np.ndarray, matrix: np.ndarray, threads: int) -> float:
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    node = helper.make_node(operator, ["x", "w"], ["y"])
    weight = numpy_helper.from_array(matrix, "w")
    graph = helper.make_graph([node], "limit", [given], [onnx.ValueInfoProto(name="y")], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = new_options()
    options.intra_op_num_threads = threads
    session = open_session(model.SerializeToString(), options, "CPUExecutionProvider", {}, "reinstall it")
    times: list[float] = []
    while len(times) < 5 or sum(times) < _SECONDS:
        began = time.perf_counter()
        session.run(None, {"x": x})
        times.append(time.perf_counter() - began)
    return min(times)
