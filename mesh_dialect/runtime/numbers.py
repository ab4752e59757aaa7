"""MLIR's scalar semantics on NumPy arrays: widths, signs, conversions and combiners."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ComplexType, FixedBitwidthType, IndexType
from xdsl.ir import Attribute

from mesh_dialect.dialects.elements import I48, dtype_of
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.guards import check_divisor

Arrays = Sequence[np.ndarray]
Function = Callable[..., np.ndarray]

_SUB_BYTE_INTEGERS = {"int2": np.int8, "int4": np.int8, "uint2": np.uint8, "uint4": np.uint8}
"""The names of i2 and i4, each with the NumPy type that does its arithmetic."""
_USER_DEFINED = 2
"""What `isbuiltin` says of the types of `ml_dtypes`."""


def is_integer(dtype: np.dtype) -> bool:
    """Unlike NumPy's own test, this knows i2 and i4. i1 is not counted."""
    return dtype.kind in "iu" or dtype.type.__name__ in _SUB_BYTE_INTEGERS


def is_float(dtype: np.dtype) -> bool:
    """Unlike NumPy's own test, this knows bf16 and the small floats. Complex is not counted."""
    return dtype.kind in "fV" and dtype.type.__name__ not in _SUB_BYTE_INTEGERS


def is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: np.dtype) -> bool:
    return is_float(dtype) or is_complex(dtype)


def _library_of(dtype: np.dtype) -> Any:
    """`ml_dtypes` takes most of a second to load, and most constants do without it."""
    return import_module("ml_dtypes") if np.dtype(dtype).isbuiltin == _USER_DEFINED else np


def float_info(dtype: np.dtype) -> Any:
    """For a complex type, that of its real part."""
    return _library_of(dtype).finfo(dtype)


def integer_info(dtype: np.dtype) -> Any:
    return _library_of(dtype).iinfo(dtype)


def generator(purpose: str, *keys: int) -> np.random.Generator:
    """Random numbers that are independent of those for any other purpose or keys."""
    return np.random.default_rng((int.from_bytes(purpose.encode()), *keys))


def widened(array: np.ndarray) -> np.ndarray:
    """In a type that NumPy computes in: small floats as f32, and i2 and i4 as 8-bit integers."""
    if wider := _SUB_BYTE_INTEGERS.get(array.dtype.type.__name__):
        return array.astype(wider)
    return array.astype(np.float32) if is_float(array.dtype) and array.itemsize < 4 else array


def doubled(array: np.ndarray) -> np.ndarray:
    """In double precision."""
    return array.astype(np.complex128 if is_complex(array.dtype) else np.float64)


def in_double(function: Function) -> Function:
    """Computes in 64 bits, so that the result is rounded once."""
    return lambda *arrays: function(*map(doubled, arrays))


@lru_cache
def width_of(dtype: np.dtype) -> int:
    """The bits of an element, which may be fewer than those of the byte that holds it."""
    if dtype.itemsize > 1 or dtype.kind == "b":
        return 1 if dtype.kind == "b" else 8 * dtype.itemsize
    return (float_info if is_float(dtype) else integer_info)(dtype).bits


def as_unsigned(array: np.ndarray) -> np.ndarray:
    """The same bits as an unsigned integer of at least a byte; true is 1."""
    bits, width = array.view(f"u{array.itemsize}"), width_of(array.dtype)
    return np.asarray(bits & 2**width - 1) if width < 8 else bits


def as_signed(array: np.ndarray) -> np.ndarray:
    """The same bits as a signed integer of at least a byte; true is -1."""
    bits, spare = array.view(f"i{array.itemsize}"), 8 - width_of(array.dtype)
    return np.asarray(bits << spare >> spare) if spare > 0 else bits


def bitcast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The same bits as `dtype`. The narrower side has a further last dimension, low bits first."""
    old, new = width_of(array.dtype), width_of(dtype)
    if old == new:
        return array.view(dtype)
    rows = np.ascontiguousarray(array[..., None] if new < old else array)
    data = rows.view(np.uint8)
    if min(old, new) < 8:
        bits = np.unpackbits(data[..., None], axis=-1, count=min(old, 8), bitorder="little")
        groups = rows.shape[-1] * old // min(new, 8)
        bits = bits.reshape(*rows.shape[:-1], groups, min(new, 8))
        data = np.packbits(bits, axis=-1, bitorder="little")[..., 0]
    return data.view(dtype) if new < old else data.view(dtype)[..., 0]


def saturated(array: np.ndarray, low: int, high: int) -> np.ndarray:
    """Floats as integers, truncated and clamped. NaN gives `low`, so poison still shows."""
    wide = array.astype(np.float64)
    dtype = np.dtype(np.int64 if low < 0 else np.uint64)
    inside = np.where((wide > low) & (wide < high), wide, low).astype(dtype)
    return np.where(wide >= high, dtype.type(high), inside)


@lru_cache(maxsize=4096)
def converter_to(type_: Attribute) -> Callable[[Any], np.ndarray]:
    """Turns an array into one with the elements of `type_`: floats round, integers wrap."""
    element = element_of(type_)
    if not isinstance(element, IndexType | FixedBitwidthType | ComplexType):
        return np.asarray  # Not numbers, such as a !tosa.shape.
    dtype = dtype_of(element)

    if element == I48:
        return lambda value: np.asarray(np.asarray(value).astype(dtype) << 16 >> 16)

    def to_bit(value: Any) -> np.ndarray:
        array = np.asarray(value)
        return np.asarray(array & 1 if array.dtype.kind in "iu" else array, dtype)

    return (
        to_bit if dtype.kind == "b" else lambda value: np.asarray(value).astype(dtype, copy=False)
    )


def _ordering_zeros(extreme: np.ufunc, negative_wins: bool) -> Function:
    """NumPy's maxima and minima give either zero when -0.0 meets 0.0."""

    def ordered(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        result = extreme(first, second)
        if not is_float(result.dtype) or result.all():
            return result
        winner = np.where(np.signbit(first) == negative_wins, first, second)
        return np.where(first == second, winner, result)

    return ordered


# IEEE 754's four: -0.0 is below 0.0, and NaN wins in the first two but loses in the others.
maximum, minimum = _ordering_zeros(np.maximum, False), _ordering_zeros(np.minimum, True)
maximum_number, minimum_number = _ordering_zeros(np.fmax, False), _ordering_zeros(np.fmin, True)


def divide_toward_zero(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    return (dividend - np.fmod(dividend, check_divisor(divisor))) // divisor
