"""Element types: their sizes, their NumPy types, and the exact bits of their floats."""

import math
import struct
from functools import cache
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import (
    AnyFloat,
    ComplexType,
    FixedBitwidthType,
    IndexType,
    IntegerType,
    Signedness,
)
from xdsl.ir import Attribute, SSAValue

from mesh_dialect.ir.types import element_of, shape_of

if TYPE_CHECKING:
    import numpy as np

I48 = IntegerType(48)
_NUMPY_FLOATS = {"f16": "float16", "f32": "float32", "f64": "float64", "bf16": "bfloat16"}
_NUMPY_COMPLEX = {"f32": "complex64", "f64": "complex128"}

# The types whose NaNs carry a payload, and how many bits it has.
_PAYLOAD_BITS = {
    "f64": 52,
    "f32": 23,
    "f16": 10,
    "tf32": 10,
    "bf16": 7,
    "f8E3M4": 4,
    "f8E4M3": 3,
    "f8E5M2": 2,
}


def bit_width(element_type: Attribute) -> int:
    if isinstance(element_type, IndexType):
        return 64
    if isinstance(element_type, ComplexType):
        return 2 * bit_width(element_type.element_type)
    if isinstance(element_type, FixedBitwidthType):
        return element_type.bitwidth
    raise ValueError(f"the size of an element of type {element_type} is not known")


def byte_size(element_type: Attribute) -> int:
    """Whole bytes per element, so 1 for i1."""
    return (bit_width(element_type) + 7) // 8


def real_part(element: Attribute) -> Any:
    """The type of each half of a complex number, and any other type itself."""
    return element.element_type if isinstance(element, ComplexType) else element


def is_float(element: Attribute) -> bool:
    return isinstance(element, AnyFloat)


def is_tiny_float(element: Attribute) -> bool:
    """Of 8 bits or fewer."""
    return isinstance(element, AnyFloat) and element.bitwidth <= 8


def is_complex(element: Attribute) -> bool:
    return isinstance(element, ComplexType)


def is_inexact(element: Attribute) -> bool:
    """Whether arithmetic on it rounds: a float, or a complex number made of floats."""
    return is_float(real_part(element))


def is_boolean(element: Attribute) -> bool:
    return isinstance(element, IntegerType) and element.bitwidth == 1


def is_unsigned(element_type: Attribute) -> bool:
    return (
        isinstance(element_type, IntegerType)
        and element_type.signedness.data is Signedness.UNSIGNED
    )


def stored_element(value: SSAValue | Attribute) -> Attribute:
    """The element type, or the integers that hold it if it is quantized."""
    element: Any = element_of(value)
    return element.data.storage if element.name == "quant.uniform" else element


def is_quantized(value: SSAValue | Attribute) -> bool:
    return stored_element(value) is not element_of(value)


def can_spell(literal: Any, result: Attribute) -> bool:
    """Whether a constant of type `result` may be written as a literal of that type."""
    if not is_quantized(result):
        return literal is result or literal == result
    element = element_of(literal)
    is_storage = isinstance(element, IntegerType) and element.bitwidth == bit_width(
        element_of(result)
    )
    return is_storage and shape_of(literal) == shape_of(result)


def integer_range(element: Attribute) -> tuple[int, int]:
    """The least and the greatest value of an integer or index type, as we hold it."""
    if not isinstance(element, IntegerType):
        return -(2**63), 2**63 - 1
    width = element.width.data
    if width == 1 or is_unsigned(element):
        return 0, 2**width - 1
    return -(2 ** (width - 1)), 2 ** (width - 1) - 1


@cache
def dtype_of(element_type: Attribute) -> "np.dtype[Any]":
    """i1 is bool, index is int64, and signless integers are signed. i2 and i4 fill a byte.

    i48, in which tosa sums products of 16 bits, is held sign-extended in an int64.
    """
    import numpy as np

    def extended(name: str) -> "np.dtype[Any]":
        import ml_dtypes  # It takes most of a second to load.

        return np.dtype(getattr(ml_dtypes, name))

    if isinstance(element_type, IntegerType | IndexType):
        width = bit_width(element_type)
        if width == 1:
            return np.dtype(bool)
        if element_type == I48:
            return np.dtype(np.int64)
        if width in (2, 4, 8, 16, 32, 64):
            name = f"{'u' if is_unsigned(element_type) else ''}int{width}"
            return extended(name) if width < 8 else np.dtype(name)
    elif isinstance(element_type, ComplexType):
        if name := _NUMPY_COMPLEX.get(element_type.element_type.name):
            return np.dtype(name)
    elif name := _NUMPY_FLOATS.get(element_type.name):
        return extended(name) if name == "bfloat16" else np.dtype(name)
    elif isinstance(element_type, AnyFloat) and (width := element_type.bitwidth) <= 8:
        # f8E4M3FN is float8_e4m3fn.
        return extended(f"float{width}_{element_type.name[2:].lower()}")
    raise ValueError(f"the element type {element_type} is not supported")


def float_to_bits(value: float, type_: AnyFloat) -> int:
    """Rounds to nearest, overflows to infinity, and keeps a NaN's sign and payload."""
    payload_bits = _PAYLOAD_BITS.get(type_.name)
    if payload_bits and math.isnan(value):
        (wide,) = struct.unpack("<Q", struct.pack("<d", value))
        payload = (wide & (2**52 - 1)) >> (52 - payload_bits) or 1 << (payload_bits - 1)
        sign_bit = 1 << (type_.bitwidth - 1)
        return (wide >> 63) * sign_bit | sign_bit - (1 << payload_bits) | payload
    try:
        packed = type_.pack((value,))
    except OverflowError:
        packed = type_.pack((math.copysign(math.inf, value),))
    return int.from_bytes(packed, "little")


def float_from_bits(bits: int, type_: AnyFloat) -> float:
    """The inverse of `float_to_bits`. A hardware conversion would quiet a signalling NaN."""
    (value,) = type_.unpack(bits.to_bytes(type_.compile_time_size, "little"), 1)
    if not math.isnan(value):
        return value
    payload_bits = _PAYLOAD_BITS.get(type_.name, 1)
    payload = bits & ((1 << payload_bits) - 1) if type_.name in _PAYLOAD_BITS else 1
    wide = (bits >> (type_.bitwidth - 1)) << 63 | 0x7FF << 52 | payload << (52 - payload_bits)
    return struct.unpack("<d", struct.pack("<Q", wide))[0]
