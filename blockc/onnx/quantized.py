"""Rules for products and tables whose matrix is quantised."""

import math
from collections.abc import Callable
from dataclasses import asdict
from itertools import accumulate
from typing import Any

import numpy as np
import onnx_ir as ir

from blockc.bundle.manifest import StoredMatrix
from blockc.frontend.weights import Weight
from blockc.ir import ops
from blockc.onnx.builder import FLOAT, INT64, GraphBuilder, Value
from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.rules import Lowering, rule
from blockc.quantization.encoding import Layout, encode
from blockc.quantization.formats import Format
from blockc.quantization.matrix import MIN_SCALE, Quantized, quantized_parts

_INT8_COMPUTE = 4
_CODE_SCALE = 2.0**-8
"""Both operands of a signed product get this scale, so that its result fits fp16. The real ones follow."""


def format_of(weight: Weight) -> Format | None:
    parts = quantized_parts(weight)
    return parts[0].format if parts else None


def _code_type(format: Format) -> ir.DataType:
    if format.is_float:
        return ir.DataType.FLOAT8E4M3FN
    return ir.DataType.INT8 if format.bits == 8 else ir.DataType.INT4


def _tensors(
    emit: GraphBuilder, weight: Weight, layout: Layout, bias: Weight | None = None
) -> tuple[Quantized, dict[str, Value]]:
    """Stores the matrix. Returns the first of its stacked parts, and its initializers by field."""
    parts = quantized_parts(weight)
    first = parts[0]
    bits = first.format.bits
    rows, columns = weight.shape
    blocks = columns // first.block

    def store(
        key: object, dtype: ir.DataType, shape: tuple[int, ...], load: Callable[[], np.ndarray]
    ) -> Value:
        return emit.stored(key, dtype, shape, lambda: load().astype(dtype.numpy(), copy=False).reshape(shape))

    signed = _code_type(first.format)
    scale_type = FLOAT if first.format.activations == "token" else emit.dtype
    dtype, shape = {
        "blocks": (ir.DataType.UINT8, (rows, blocks, first.block * bits // 8)),
        "columns": (signed, (columns, rows)),
        "rows": (signed, (rows, columns)),
    }[layout]
    by_block = (rows, blocks) if first.format.block else (rows,)
    tensors = {
        "qweight": store((weight, "qweight"), dtype, shape, lambda: encode(parts, "qweight", layout)),
        "scales": store(
            (weight, "scales"), scale_type, by_block, lambda: np.vstack([x.scales.numpy() for x in parts])
        ),
    }
    if first.format.has_zero_points:
        field = "zero_points"
        packed = rows, -(-blocks * bits // 8)
        tensors[field] = store((weight, field), dtype, packed, lambda: encode(parts, field, layout))
    if first.outliers is not None:

        def outlier_weights() -> np.ndarray:
            """With the bias as a last column, which saves a pass over the result."""
            thin = np.concatenate([x.outlier_weights.numpy() for x in parts if x.outlier_weights is not None])
            return np.column_stack([thin, bias.load().numpy()]) if bias else thin

        thin_shape = rows, len(first.outliers) + bool(bias)
        tensors["outliers"] = emit.constant(first.outliers.numpy())
        tensors["outlier_weights"] = store((weight, bias), emit.dtype, thin_shape, outlier_weights)
    if first.smoothing is not None:
        tensors["smoothing"] = store(id(first.smoothing), FLOAT, (columns,), first.smoothing.numpy)
    for part, end in zip(parts, accumulate(part.shape[0] for part in parts), strict=True):
        emit.matrices[part] = StoredMatrix(
            tensors={field: str(value.name) for field, value in tensors.items()},
            rows=(end - part.shape[0], end),
            layout=layout,
            format=asdict(part.format),
            input_zero=part.input_zero,
        )
    return first, tensors


@rule("MatMulIntegerToFloat", when=lambda op: (format := format_of(op.weight)) and format.has_unsigned_inputs)
def by_token(to: Lowering, op: ops.Linear, x: Value) -> Value:
    """Each token has its own scale, so that no other row can change its result."""
    emit = to.emit
    matrix, tensors = _tensors(emit, op.weight, "columns", op.bias)
    zero = emit.constant(np.array(matrix.input_zero, np.uint8))
    key = x, id(matrix.smoothing), matrix.input_zero  # products of one input round it once
    if key not in to.shared:
        even = emit.Mul(x, tensors["smoothing"]) if "smoothing" in tensors else x
        above = emit.Mul(emit.reduce("ReduceMax", even, 1, keepdims=True), 1 / (255 - matrix.input_zero))
        below = emit.Mul(emit.reduce("ReduceMin", even, 1, keepdims=True), 1 / (1 - matrix.input_zero))
        scales = emit.Max(above, below, MIN_SCALE)
        codes = emit.QuantizeLinear(emit.Div(even, scales), 1.0, zero)
        codes.dtype = ir.DataType.UINT8
        to.shared[key] = codes, scales
    codes, scales = to.shared[key]
    product = emit.MatMulIntegerToFloat(
        codes, tensors["qweight"], 1.0, tensors["scales"], zero, domain=MICROSOFT
    )
    product.dtype = FLOAT
    result = emit.Mul(product, scales)
    if "outliers" not in tensors:
        return emit.Add(result, op.bias) if op.bias else result
    outliers = emit.Gather(x, tensors["outliers"], axis=1)
    outliers = emit.Pad(outliers, [0, 0, 0, 1], 1.0) if op.bias else outliers
    return emit.Gemm(outliers, tensors["outlier_weights"], result, transB=1)


def _has_signed_inputs(weight: Weight) -> bool:
    return (format := format_of(weight)) is not None and format.has_signed_inputs


def _from_codes(emit: GraphBuilder, codes: Value) -> Value:
    values = emit.DequantizeLinear(codes, _CODE_SCALE)
    values.dtype = emit.dtype
    return values


@rule("QuantizeLinear", when=lambda op: _has_signed_inputs(op.weight))
def by_signed_token(to: Lowering, op: ops.Linear, x: Value) -> Value:
    """The pattern that TensorRT turns into a product in INT8 or FP8. Each token has its own scale."""
    emit = to.emit
    matrix, tensors = _tensors(emit, op.weight, "rows")
    key = x, id(matrix.smoothing)  # products of one input round it once
    if key not in to.shared:
        even = emit.Mul(emit.upcast(x), tensors["smoothing"]) if "smoothing" in tensors else emit.upcast(x)
        # A GPU's maximum may pass over NaN, and no integer can hold it. An infinite scale keeps it visible.
        sizes = emit.Where(emit.Equal(even, even), emit.Abs(even), math.inf)
        largest = emit.reduce("ReduceMax", sizes, 1, keepdims=True)
        scales = emit.Max(emit.Mul(largest, 1 / (matrix.format.qrange[1] * _CODE_SCALE)), MIN_SCALE)
        code_type = _code_type(matrix.format)
        zero = emit.constant(np.zeros((), code_type.numpy()))
        codes = emit.QuantizeLinear(emit.Div(even, scales), _CODE_SCALE, zero)
        codes.dtype = code_type
        to.shared[key] = _from_codes(emit, codes), emit.Mul(scales, 1 / _CODE_SCALE)
    rounded, scales = to.shared[key]
    product = emit.Gemm(rounded, _from_codes(emit, tensors["qweight"]), transB=1)
    result = emit.downcast(emit.Mul(emit.Mul(emit.upcast(product), tensors["scales"]), scales))
    if "outliers" in tensors:
        outliers = emit.Gather(emit.downcast(x), tensors["outliers"], axis=1)
        return emit.Add(result, emit.Gemm(outliers, tensors["outlier_weights"], op.bias, transB=1))
    return emit.Add(result, op.bias) if op.bias else result


@rule("MatMulNBits", when=lambda op: format_of(op.weight))
def by_block(to: Lowering, op: ops.Linear, x: Value) -> Value:
    """On a CPU the kernel rounds each block of each token by itself. The CUDA kernel takes no bias."""
    emit = to.emit
    matrix, tensors = _tensors(emit, op.weight, "blocks")
    rows, columns = op.weight.shape
    rounds = matrix.format.activations is not None
    product = emit.MatMulNBits(
        emit.downcast(x),
        tensors["qweight"],
        tensors["scales"],
        tensors.get("zero_points"),
        None,
        op.bias if rounds else None,
        domain=MICROSOFT,
        K=columns,
        N=rows,
        bits=matrix.format.bits,
        block_size=matrix.block,
        accuracy_level=_INT8_COMPUTE if rounds else 0,
    )
    return emit.Add(product, op.bias) if op.bias and not rounds else product


@rule(when=lambda op: format_of(op.table))
def embedding_by_block(to: Lowering, op: ops.Embedding, ids: Value) -> Value:
    """Reads the tensors of the product that the table is tied to, so that the table is stored once."""
    emit = to.emit
    matrix, tensors = _tensors(emit, op.table, "blocks")
    bits = matrix.format.bits
    blocks = matrix.shape[1] // matrix.block

    def unpacked(field: str) -> Value:
        codes = emit.Cast(emit.Gather(tensors[field], ids), to=INT64)
        if bits == 4:
            both = emit.Unsqueeze(codes, [-1])
            upper = emit.Div(both, 16)
            codes = emit.Concat(emit.Sub(both, emit.Mul(upper, 16)), upper, axis=-1)
        return emit.Sub(emit.Cast(codes, to=FLOAT), 2.0 ** (bits - 1))

    codes = emit.Reshape(unpacked("qweight"), [-1, blocks, matrix.block])
    if "zero_points" in tensors:
        zero_points = emit.Flatten(unpacked("zero_points"), axis=1)
        codes = emit.Sub(codes, emit.Gather(zero_points, emit.constant(np.arange(blocks)[:, None]), axis=1))
    scales = emit.Unsqueeze(emit.upcast(emit.Gather(tensors["scales"], ids)), [2])
    return emit.downcast(emit.Flatten(emit.Mul(codes, scales), axis=1))


def _dequantized(emit: GraphBuilder, weight: Weight) -> Value:
    matrix, tensors = _tensors(emit, weight, "rows")
    grid: dict[str, Any] = {"axis": 1, "block_size": matrix.block} if matrix.format.block else {"axis": 0}
    values = emit.DequantizeLinear(tensors["qweight"], tensors["scales"], **grid)
    values.dtype = emit.dtype
    return values


@rule("DequantizeLinear", when=lambda op: format_of(op.weight))
def dequantizing(to: Lowering, op: ops.Linear, x: Value) -> Value:
    """In standard operators, which TensorRT fuses."""
    return to.emit.Gemm(to.emit.downcast(x), _dequantized(to.emit, op.weight), op.bias, transB=1)


@rule(when=lambda op: format_of(op.table))
def embedding_dequantizing(to: Lowering, op: ops.Embedding, ids: Value) -> Value:
    emit = to.emit
    if not _has_signed_inputs(op.table):
        return emit.Gather(_dequantized(emit, op.table), ids)
    _, tensors = _tensors(emit, op.table, "rows")
    scales = emit.Unsqueeze(emit.Mul(emit.Gather(tensors["scales"], ids), 1 / _CODE_SCALE), [1])
    return emit.downcast(
        emit.Mul(emit.upcast(emit.Gather(_from_codes(emit, tensors["qweight"]), ids)), scales)
    )
