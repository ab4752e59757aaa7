"""MLIR's scalar semantics on NumPy arrays: widths, signs, conversions and combiners."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import FixedBitwidthType, IndexType
from xdsl.ir import Attribute

from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.guards import check_divisor

Arrays = Sequence[np.ndarray]
Function = Callable[..., np.ndarray]


def is_float(dtype: np.dtype) -> bool:
    """Unlike NumPy's own test, this knows bf16 and the 8-bit floats."""
    return dtype.kind in "fV"


def float_info(dtype: np.dtype) -> Any:
    return ml_dtypes.finfo(dtype)


def generator(purpose: str, *keys: int) -> np.random.Generator:
    """Random numbers that are independent of those for any other purpose or keys."""
    return np.random.default_rng((int.from_bytes(purpose.encode()), *keys))


def widened(array: np.ndarray) -> np.ndarray:
    """Floats narrower than f32 as f32, the type in which their sums are formed."""
    return array.astype(np.float32) if is_float(array.dtype) and array.itemsize < 4 else array


def in_double(function: Function) -> Function:
    """Computes in 64 bits, so that the result is rounded once."""
    return lambda *arrays: function(
        *(a.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for a in arrays)
    )


def as_signed(array: np.ndarray) -> np.ndarray:
    """The same bits as a signed integer; true is -1."""
    if array.dtype.kind == "b":
        return -array.astype(np.int8)
    return array.view(f"i{array.itemsize}")


def as_unsigned(array: np.ndarray) -> np.ndarray:
    """The same bits as an unsigned integer; true is 1."""
    return array.view(f"u{array.itemsize}")


def width_of(array: np.ndarray) -> int:
    return 1 if array.dtype.kind == "b" else 8 * array.itemsize


def saturated(array: np.ndarray, low: int, high: int) -> np.ndarray:
    """Floats as integers, cut towards zero and clamped. NaN gives `low`, to stay conspicuous."""
    wide = array.astype(np.float64)
    dtype = np.dtype(np.int64 if low < 0 else np.uint64)
    inside = np.where((wide > low) & (wide < high), wide, low).astype(dtype)
    return np.where(wide >= high, dtype.type(high), inside)


@lru_cache(maxsize=4096)
def converter_to(type_: Attribute) -> Callable[[Any], np.ndarray]:
    """Turns an array into one with the elements of `type_`: floats round, integers wrap."""
    element = element_of(type_)
    if not isinstance(element, IndexType | FixedBitwidthType):
        return np.asarray  # Not numbers, such as a !tosa.shape.
    dtype = dtype_of(element)

    def to_bit(value: Any) -> np.ndarray:
        array = np.asarray(value)
        return np.asarray(array & 1 if array.dtype.kind in "iu" else array, dtype)

    return (
        to_bit if dtype.kind == "b" else lambda value: np.asarray(value).astype(dtype, copy=False)
    )


def maximum(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """IEEE 754's maximum: NaN wins, and 0.0 is above -0.0."""
    result = np.maximum(first, second)
    if not is_float(result.dtype):
        return result
    return np.where(
        (first == second) & ~np.signbit(first), first, np.where(first == second, second, result)
    )


def minimum(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """IEEE 754's minimum: NaN wins, and -0.0 is below 0.0."""
    if not is_float(first.dtype):
        return np.minimum(first, second)
    return -maximum(-first, -second)


def divide_toward_zero(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    check_divisor(divisor)
    return (dividend - np.fmod(dividend, divisor)) // divisor
