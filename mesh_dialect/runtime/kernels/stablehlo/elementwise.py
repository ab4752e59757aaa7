"""Elementwise ops. They broadcast, so that they serve in vectorized bodies too."""

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.dialects.elements import integer_range
from mesh_dialect.dialects.properties import data_of, integer
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.kernels.common import result_dtype
from mesh_dialect.runtime.kernels.evaluation import evaluate_block
from mesh_dialect.runtime.kernels.math import FLOAT_FUNCTIONS, count_leading_zeros, logistic
from mesh_dialect.runtime.kernels.registry import register_functions, register_kernel
from mesh_dialect.runtime.numbers import (
    Function,
    as_signed,
    as_unsigned,
    divide_toward_zero,
    float_info,
    in_double,
    is_float,
    maximum,
    minimum,
    saturated,
)


def _is_integer(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu"


def _divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """An integer over zero has all bits set."""
    if not _is_integer(dividend):
        return dividend / divisor
    quotient = divide_toward_zero(dividend, np.where(divisor == 0, 1, divisor))
    return np.where(divisor == 0, ~dividend.dtype.type(0), quotient)


def _remainder(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    rest = np.fmod(dividend, divisor)
    return np.where(divisor == 0, dividend, rest) if _is_integer(dividend) else rest


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if not _is_integer(base):
        return in_double(np.power)(base, exponent)
    return np.where(exponent < 0, base == 1, np.power(base, np.maximum(exponent, 0)))


def _sign(value: np.ndarray) -> np.ndarray:
    return np.where(value == 0, value, np.sign(value))


def _shift_right_arithmetic(value: np.ndarray, amount: np.ndarray) -> np.ndarray:
    return as_signed(value) >> as_signed(np.asarray(np.minimum(as_unsigned(amount), 64)))


def _multiply_high(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    # Python's integers, since the product of two i64 has 128 bits.
    return np.asarray(left.astype(object) * right.astype(object) >> 8 * left.itemsize, left.dtype)


def _complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    # Not `real + 1j * imaginary`, which turns an infinite part into NaN.
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.complex128)
    result.real, result.imag = real, imaginary
    return result


_FROM_MATH = {
    "stablehlo": {
        **{
            name: name for name in ("atan2", "cbrt", "ceil", "floor", "log", "rsqrt", "tan", "tanh")
        },
        "cosine": "cos",
        "exponential": "exp",
        "exponential_minus_one": "expm1",
        "log_plus_one": "log1p",
        "round_nearest_afz": "round",
        "round_nearest_even": "roundeven",
        "sine": "sin",
    },
    "chlo": {
        **{name: name for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
        **{name: name for name in ("cosh", "erf", "erfc", "sinh", "tan")},
    },
}

_FUNCTIONS: dict[str, Function] = {
    **{
        f"{dialect}.{name}": FLOAT_FUNCTIONS[math_name]
        for dialect, names in _FROM_MATH.items()
        for name, math_name in names.items()
    },
    "chlo.conj": np.conj,
    "chlo.is_inf": np.isinf,
    "chlo.is_neg_inf": lambda x: np.isinf(x) & np.signbit(x),
    "chlo.is_pos_inf": lambda x: np.isinf(x) & ~np.signbit(x),
    "chlo.mulhi": _multiply_high,
    "chlo.next_after": np.nextafter,
    "chlo.square": lambda x: x * x,
    "stablehlo.abs": np.abs,
    "stablehlo.add": np.add,
    "stablehlo.and": np.bitwise_and,
    "stablehlo.clamp": lambda low, x, high: minimum(np.asarray(maximum(x, low)), high),
    "stablehlo.complex": _complex,
    "stablehlo.divide": _divide,
    "stablehlo.imag": np.imag,
    "stablehlo.is_finite": np.isfinite,
    "stablehlo.logistic": logistic,
    "stablehlo.maximum": maximum,
    "stablehlo.minimum": minimum,
    "stablehlo.multiply": np.multiply,
    "stablehlo.negate": np.negative,
    "stablehlo.not": np.invert,
    "stablehlo.or": np.bitwise_or,
    "stablehlo.popcnt": lambda x: np.bitwise_count(as_unsigned(x)),
    "stablehlo.power": _power,
    "stablehlo.real": np.real,
    "stablehlo.remainder": _remainder,
    "stablehlo.select": np.where,
    # NumPy shifts everything out when an unsigned amount is the width or more, as XLA does.
    "stablehlo.shift_left": lambda x, amount: as_unsigned(x) << as_unsigned(amount),
    "stablehlo.shift_right_arithmetic": _shift_right_arithmetic,
    "stablehlo.shift_right_logical": lambda x, amount: as_unsigned(x) >> as_unsigned(amount),
    "stablehlo.sign": _sign,
    "stablehlo.sqrt": np.sqrt,
    "stablehlo.subtract": np.subtract,
    "stablehlo.xor": np.bitwise_xor,
}


register_functions(_FUNCTIONS)
register_kernel("stablehlo.count_leading_zeros")(count_leading_zeros)


def total_order_key(array: np.ndarray) -> np.ndarray:
    """Integers in the order -NaN < -inf < -0.0 < 0.0 < inf < NaN."""
    if not is_float(array.dtype):
        return array
    signed = as_signed(array)
    return np.where(signed < 0, signed ^ np.iinfo(signed.dtype).max, signed)


_RELATIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "GE": np.greater_equal,
    "GT": np.greater,
    "LE": np.less_equal,
    "LT": np.less,
}


@register_kernel("stablehlo.compare")
def _compare(op: Operation, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if data_of(op, "compare_type") == "TOTALORDER":
        left, right = total_order_key(left), total_order_key(right)
    return _RELATIONS[data_of(op, "comparison_direction")](left, right)


@register_kernel("stablehlo.convert")
def _convert(op: Operation, value: np.ndarray) -> np.ndarray:
    """Floats saturate as integers, and NaN is 0."""
    target = result_dtype(op)
    if target.kind == "b":
        return value != 0
    if value.dtype.kind == "c" and target.kind != "c":
        value = np.real(value)
    if target.kind in "iu" and is_float(value.dtype):
        clamped = saturated(value, *integer_range(element_of(op.results[0])))
        return np.where(np.isnan(value), 0, clamped)
    # ml_dtypes has no direct cast between every two of its types.
    return value.astype(np.float32) if value.dtype.kind == "V" else value


@register_kernel("stablehlo.bitcast_convert")
def _bitcast(op: Operation, value: np.ndarray) -> np.ndarray:
    target = result_dtype(op)
    if target.itemsize == value.itemsize:
        return value.view(target)
    if target.itemsize < value.itemsize:
        return np.ascontiguousarray(value[..., None]).view(target)
    return np.ascontiguousarray(value).view(target)[..., 0]


@register_kernel("stablehlo.reduce_precision")
def _reduce_precision(op: Operation, value: np.ndarray) -> np.ndarray:
    """Rounds the mantissa to even, then sends too large to infinity and too small to zero."""
    info, bits = float_info(value.dtype), as_unsigned(value)
    if (dropped := info.nmant - integer(op, "mantissa_bits")) > 0:
        bias = (1 << dropped - 1) - 1 + (bits >> dropped & 1)
        bits = np.asarray((bits + bias) >> dropped << dropped)
    rounded = bits.view(value.dtype).astype(np.float64)
    if (exponent_bits := integer(op, "exponent_bits")) < info.nexp:
        largest = 2 ** (exponent_bits - 1) - 1
        size = np.abs(rounded)
        size = np.where(size < 2.0 ** (1 - largest), 0, size)
        rounded = np.copysign(np.where(size >= 2.0 ** (largest + 1), np.inf, size), rounded)
    return np.where(np.isnan(value), np.nan, rounded)


@register_kernel("stablehlo.map")
def _map(op: Operation, *operands: np.ndarray) -> np.ndarray:
    return np.broadcast_to(evaluate_block(op.regions[0].block, operands)[0], operands[0].shape)
