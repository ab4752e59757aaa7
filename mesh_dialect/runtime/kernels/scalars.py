"""Elementwise ops. They broadcast, so that they serve in vectorized bodies too."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
from xdsl.ir import Attribute, Operation

from mesh_dialect.descriptions.base import FromOperand
from mesh_dialect.descriptions.elementwise.description import Elementwise, Signedness
from mesh_dialect.descriptions.elementwise.scalar_functions import ScalarFunction
from mesh_dialect.dialects.elements import I48, bit_width, dtype_of, integer_range
from mesh_dialect.runtime import numbers
from mesh_dialect.runtime.guards import check_divisor
from mesh_dialect.runtime.kernels.common import number
from mesh_dialect.runtime.kernels.registry import computes
from mesh_dialect.runtime.kernels.special_functions import SPECIAL_FUNCTIONS
from mesh_dialect.runtime.numbers import (
    Function,
    as_signed,
    as_unsigned,
    divide_toward_zero,
    float_info,
    in_double,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
    maximum,
    minimum,
    saturated,
    widened,
)


def _divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """An integer over zero has all bits set, as in XLA."""
    if is_inexact(dividend.dtype):
        return dividend / divisor
    quotient = divide_toward_zero(dividend, np.where(divisor == 0, 1, divisor))
    return np.where(divisor == 0, ~dividend.dtype.type(0), quotient)


def _remainder(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    rest = np.fmod(dividend, divisor)
    return np.where(divisor == 0, dividend, rest) if is_integer(dividend.dtype) else rest


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if is_inexact(base.dtype):
        return in_double(np.power)(base, exponent)
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


def _float_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """An f64 may not hold the exponent's last bit, so the sign comes from the integer."""
    size = in_double(np.power)(np.abs(base), exponent)
    return np.where(exponent & 1, np.copysign(size, base), size)


def _integer_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    check_divisor(np.where(exponent < 0, base, 1))
    return _power(base, exponent)


def _complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    # Not `real + 1j * imaginary`, which turns an infinite part into NaN.
    parts = np.stack(np.broadcast_arrays(widened(real), widened(imaginary)), -1)
    return numbers.bitcast(parts, np.dtype(f"c{2 * parts.itemsize}"))


def _round_half_away(value: np.ndarray) -> np.ndarray:
    whole = np.trunc(value)
    return np.where(np.abs(value - whole) >= 0.5, whole + np.sign(value), whole)


def _clip(value: np.ndarray, low: float, high: float, skips_nan: bool) -> np.ndarray:
    raise_to = numbers.maximum_number if skips_nan else maximum
    least, most = (np.asarray(bound).astype(value.dtype) for bound in (low, high))
    return minimum(raise_to(value, least), most)


def _shift_right_arithmetic(value: np.ndarray, amount: np.ndarray) -> np.ndarray:
    return value >> np.minimum(as_unsigned(amount), 64).astype(value.dtype)


def _high_half(left: np.ndarray, right: np.ndarray, width: int) -> np.ndarray:
    # Python's integers, since the product of two i64 has 128 bits.
    return np.asarray(left.astype(object) * right.astype(object) >> width, left.dtype)


def _count_leading_zeros(bits: np.ndarray, width: int) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> shift
    return width - np.bitwise_count(bits)


_RELATIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "GE": np.greater_equal,
    "GT": np.greater,
    "LE": np.less_equal,
    "LT": np.less,
}


def _compare(x: np.ndarray, y: np.ndarray, directions: Sequence[str], negated: bool = False) -> Any:
    tests = [_RELATIONS[direction](x, y) for direction in directions]
    holds = reduce(np.logical_or, tests or [np.zeros(np.broadcast(x, y).shape, bool)])
    return ~holds if negated else holds


def total_order_key(array: np.ndarray) -> np.ndarray:
    """Integers in the order -NaN < -inf < -0.0 < 0.0 < inf < NaN."""
    if not is_float(array.dtype):
        return widened(array)
    signed = as_signed(array)
    return np.where(signed < 0, signed ^ np.iinfo(signed.dtype).max, signed)


def _convert(value: np.ndarray, element: Attribute) -> np.ndarray:
    """An imaginary part is dropped. Floats saturate as integers, and NaN is 0."""
    target = dtype_of(element)
    value = widened(value if is_complex(target) else np.real(value))
    if target.kind == "b":
        return value != 0
    if is_integer(target) and is_float(value.dtype):
        return np.where(np.isnan(value), 0, saturated(value, *integer_range(element)))
    return value


def _round_directed(value: np.ndarray) -> np.ndarray:
    raise ValueError("only rounding to nearest even can be simulated")


def _reduce_precision(value: np.ndarray, exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    """Rounds the mantissa to even, then sends too large to infinity and too small to zero."""
    info, bits = float_info(value.dtype), as_unsigned(value)
    if (dropped := info.nmant - mantissa_bits) > 0:
        bias = (1 << dropped - 1) - 1 + (bits >> dropped & 1)
        bits = np.asarray((bits + bias) >> dropped << dropped)
    rounded = bits.view(value.dtype).astype(np.float64)
    if exponent_bits < info.nexp:
        largest = 2 ** (exponent_bits - 1) - 1
        size = np.abs(rounded)
        size = np.where(size < 2.0 ** (1 - largest), 0, size)
        rounded = np.copysign(np.where(size >= 2.0 ** (largest + 1), np.inf, size), rounded)
    nan = value if mantissa_bits else np.inf  # A format without a mantissa has no NaN.
    return np.where(np.isnan(value), nan, rounded.astype(value.dtype))


_FUNCTIONS: dict[str, Any] = {
    **SPECIAL_FUNCTIONS,
    "atan2": lambda y, x: (
        -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))
        if is_complex(x.dtype)
        else np.arctan2(y, x)
    ),
    "bitcast": lambda x, element: numbers.bitcast(x, dtype_of(element)),
    "cbrt": lambda x: x ** (1 / 3) if is_complex(x.dtype) else np.cbrt(x),
    "ceil_divide": lambda x, y: x // check_divisor(y) + (x % y != 0),
    "checked_divide": divide_toward_zero,
    "checked_remainder": lambda x, y: np.fmod(x, check_divisor(y)),
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "clip": _clip,
    "clip_from_above": lambda x, low, high: maximum(minimum(x, high), low),
    "compare": _compare,
    "compare_total_order": lambda x, y, how: _compare(total_order_key(x), total_order_key(y), how),
    "complex": _complex,
    "convert": _convert,
    "divide": _divide,
    "float_power": _float_power,
    "floor_divide": lambda x, y: x // check_divisor(y),
    "integer_power": _integer_power,
    "is_neg_inf": lambda x: np.isinf(x) & np.signbit(x),
    "is_normal": lambda x: np.isfinite(x) & (np.abs(x) >= float_info(x.dtype).tiny),
    "is_pos_inf": lambda x: np.isinf(x) & ~np.signbit(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "maximum": maximum,
    "maximum_number": numbers.maximum_number,
    "minimum": minimum,
    "minimum_number": numbers.minimum_number,
    "multiply_and_shift": lambda x, y, n: (x.astype(np.int64) * y + (1 << n >> 1)) >> n,
    "popcnt": np.bitwise_count,
    "power": _power,
    "quantized_negate": lambda x, before, after, *ends: np.clip(
        after + before - x.astype(np.int64), *ends
    ),
    "reduce_precision": _reduce_precision,
    "remainder": _remainder,
    "round_directed": _round_directed,
    "round_nearest_afz": _round_half_away,
    "round_to_integer": lambda x, element: saturated(np.rint(widened(x)), *integer_range(element)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    # NumPy shifts everything out when an unsigned amount is the width or more, as XLA does.
    "shift_left": np.left_shift,
    "shift_right_arithmetic": _shift_right_arithmetic,
    "shift_right_logical": np.right_shift,
    "shift_right_rounded": lambda x, n: (x >> n) + np.where(n > 0, x >> (n - 1) & 1, 0),
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "sine_and_cosine": lambda x: [np.sin(x), np.cos(x)],
    "truncate_to_integer": lambda x, element: saturated(x, *integer_range(element)),
}
# These are also told the width, since i1, i2 and i4 come to them as bytes.
_OF_WIDTH: dict[str, Any] = {
    "add_with_carry": lambda x, y, width: [x + y, x > 2**width - 1 - y],
    "count_leading_zeros": _count_leading_zeros,
    "count_trailing_zeros": lambda x, width: np.minimum(np.bitwise_count(~x & (x - 1)), width),
    "mulhi": _high_half,
    "multiply_to_halves": lambda x, y, width: [x * y, _high_half(x, y, width)],
}
# These read bits in one way, whatever the op or the type says of a sign.
_READ_AS: dict[str, Function] = {
    **dict.fromkeys(("count_leading_zeros", "count_trailing_zeros", "popcnt"), as_unsigned),
    **dict.fromkeys(("shift_left", "shift_right_logical"), as_unsigned),
    "shift_right_arithmetic": as_signed,
    "bitcast": np.asarray,
}

_READS_TOP_BITS = {*_OF_WIDTH, *_READ_AS} - {"shift_left", "shift_right_arithmetic"}


@cache
def implementation(function: ScalarFunction) -> Function:
    name = function.name
    compute = getattr(np, function.numpy) if function.numpy else (_FUNCTIONS | _OF_WIDTH)[name]
    return in_double(compute) if function.in_double else compute


def read(array: np.ndarray, signedness: Signedness) -> np.ndarray:
    """An integer as one of NumPy's own types, with the sign that the op gives it."""
    if is_inexact(array.dtype):
        return array
    if signedness is None:
        return widened(array)
    return as_signed(array) if signedness == "signed" else as_unsigned(array)


@computes(Elementwise)
def _elementwise(op: Operation, applied: Elementwise, *operands: np.ndarray) -> Any:
    name = applied.function.name
    if applied.source == I48 and (applied.signedness == "unsigned" or name in _READS_TOP_BITS):
        raise ValueError("i48 can be simulated only as a signed number")
    arguments: list[Any] = [
        _READ_AS[name](operand) if name in _READ_AS else read(operand, applied.signedness)
        for operand in operands[: applied.arity]
    ]
    for entry in applied.parameters:
        arguments.append(number(entry, operands) if isinstance(entry, FromOperand) else entry)
    if name in _OF_WIDTH:
        arguments.append(bit_width(applied.source))
    try:
        return implementation(applied.function)(*arguments)
    except TypeError:
        raise ValueError(f"it is not defined on {applied.source}") from None
