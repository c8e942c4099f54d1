"""Elementary functions of vectors. Their polynomials are fitted here, as the code is generated.

A `coarse` function is right to about 1e-4, for results that are rounded to 8 bits anyway. NaN stays NaN.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from blockc.backends.native.codegen.language import (
    F32,
    F64,
    I32,
    I64,
    Type,
    Value,
    alike,
    fma,
    maximum,
    minimum,
    where,
)

LOG2_E = math.log2(math.e)
_GELU_END = 6.0
"""From here on, GELU is x or 0 to within 1e-8."""
_TANH_SERIES_END = 0.625
_BITS_OF_SQRT_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))


@cache
def _fit(
    function: Callable[[float], float],
    weight: Callable[[float], float],
    start: float,
    stop: float,
    degree: int,
) -> list[float]:
    """The polynomial with nearly the least maximum of error times weight, from its constant term up."""
    points = (start + stop + (stop - start) * np.cos(np.linspace(0.001, np.pi - 0.001, 400))) / 2
    values, weights = (np.array([each(x) for x in points]) for each in (function, weight))
    emphasis = np.ones(len(points))
    for _ in range(12):  # Lawson's iteration, which takes least squares towards the least maximum
        fitted = np.polynomial.Chebyshev.fit(points, values, degree, w=weights * np.sqrt(emphasis))
        emphasis *= np.abs(fitted(points) - values) * weights + 1e-18
        emphasis /= emphasis.max()
    return [float(x) for x in fitted.convert(kind=np.polynomial.Polynomial).coef]


def _polynomial(coefficients: list[float], x: Value) -> Value:
    result = alike(x, coefficients[-1])[1]
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _exp2_slope(x: float) -> float:
    return math.expm1(x * math.log(2)) / x


def _exp2_weight(x: float) -> float:
    return abs(x) / math.exp2(x)


def _exp2_in_range(x: Value, degree: int, kind: Type = F32) -> Value:
    """2^n goes straight into the exponent's bits, and a polynomial gives 2^(x - n). 2^0 is exactly 1."""
    mantissa, integers = (23, I32) if kind is F32 else (52, I64)
    shifter: float = 1.5 * 2**mantissa  # adding it leaves the nearest integer in the lowest bits
    shifted = x + shifter
    fraction = x - (shifted - shifter)
    power = _polynomial([1.0, *_fit(_exp2_slope, _exp2_weight, -0.5, 0.5, degree - 1)], fraction)
    return (power.view(integers) + (shifted.view(integers) << mantissa)).view(kind)


def exp2(x: Value, coarse: bool = False) -> Value:
    """For x up to 127. Below 2^-80 it gives 0, so that no later product is a slow subnormal number."""
    return where(x < -80.0, 0.0, _exp2_in_range(x, 3 if coarse else 5))


def exp2_in_float64(x: Value) -> Value:
    return where(x < -1000.0, 0.0, _exp2_in_range(x, 10, F64))


def _log_slope(x: float) -> float:
    return (math.log1p(x) / x - 1) / x


def log1p(x: Value) -> Value:
    """For x from 0 on. 1 + x is split into a power of two and a mantissa near 1."""
    whole = x + 1.0
    exponent = (whole.view(I32) - _BITS_OF_SQRT_HALF) >> 23
    fraction = (whole.view(I32) - (exponent << 23)).view(F32) - 1.0
    series = _polynomial(_fit(_log_slope, abs, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 8), fraction)
    lost_in_the_sum = (x - (whole - 1.0)) / whole
    return fma(exponent.to(F32), math.log(2), fma(fraction * fraction, series, fraction) + lost_in_the_sum)


def sigmoid(x: Value, coarse: bool = False) -> Value:
    return 1.0 / (1.0 + exp2(minimum(x * -LOG2_E, 80.0), coarse))


def _tanh_series(square: float) -> float:
    return (math.tanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def tanh(x: Value) -> Value:
    """Near 0 the formula would cancel, and a soft cap lives there."""
    square = x * x
    near = fma(x * square, _polynomial(_fit(_tanh_series, abs, 0, _TANH_SERIES_END**2, 4), square), x)
    return where(square < _TANH_SERIES_END**2, near, fma(sigmoid(x * 2.0), 2.0, -1.0))


def _normal_tail(x: float) -> float:
    return math.erfc(x / math.sqrt(2)) / 2


def _log_normal_tail(x: float) -> float:
    return math.log2(_normal_tail(x))


def _tail_weight(x: float) -> float:
    return _normal_tail(x) + 1e-7


def gelu(x: Value, coarse: bool = False) -> Value:
    """relu(x) - |x| * P(Z > |x|). The logarithm of that tail is almost a parabola, and so fits well."""
    size = minimum(abs(x), _GELU_END)
    exponent = _polynomial(_fit(_log_normal_tail, _tail_weight, 0, _GELU_END, 3 if coarse else 8), size)
    return fma(-size, _exp2_in_range(exponent, 3 if coarse else 5), maximum(x, 0.0))


def gelu_tanh(x: Value, coarse: bool = False) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * fma(x * x, 0.044715 * slope, slope), coarse)
