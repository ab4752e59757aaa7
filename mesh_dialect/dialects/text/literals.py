"""Numbers and dense literals, spelled and read exactly as MLIR does."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import AnyFloat, DenseIntOrFPElementsAttr, IndexType, IntegerType
from xdsl.ir import Attribute

from mesh_dialect.dialects.dense import element_bytes, from_bytes, splat_bytes
from mesh_dialect.dialects.elements import (
    bit_width,
    byte_size,
    float_from_bits,
    float_to_bits,
    real_part,
)

_LONGEST_LIST = 100
_WHOLE_WIDTHS = (8, 16, 32, 64)


def float_bits(literal: str, type_: AnyFloat) -> int:
    """A hexadecimal literal gives the bits themselves."""
    if type_.bitwidth > 64:
        raise ValueError(f"constants of type {type_} are not supported")
    if "x" not in literal:
        if literal in ("true", "false"):
            raise ValueError(f"expected a number of type {type_}, but got {literal}")
        return float_to_bits(float(literal), type_)
    bits = int(literal, 16)
    if literal.startswith("-") or bits >> type_.bitwidth:
        raise ValueError(f"{literal} is not the bit pattern of an {type_}")
    return bits


def integer_value(literal: str, type_: IntegerType | IndexType) -> int:
    if literal in ("true", "false") and bit_width(type_) == 1:
        value = int(literal == "true")
    elif "." in literal or literal in ("true", "false"):
        raise ValueError(f"expected an integer of type {type_}, but got {literal}")
    else:
        value = int(literal, 16 if "x" in literal else 10)
    if isinstance(type_, IndexType):
        normalized = value if -(2**63) <= value < 2**63 else None
    else:
        normalized = type_.normalized_value(value)
    if normalized is None:
        raise ValueError(f"{literal} is out of range for {type_}")
    return normalized


def pack_literals(literals: Sequence[str], type_: Any) -> bytes:
    if isinstance(type_, AnyFloat):
        size = byte_size(type_)
        return b"".join(float_bits(text, type_).to_bytes(size, "little") for text in literals)
    if bit_width(type_) > 64:
        raise ValueError(f"dense constants of type {type_} are not supported")
    values = {text: integer_value(text, type_) for text in dict.fromkeys(literals)}
    return type_.pack([values[text] for text in literals])


def dense_from_hex(text: str, type_: Any) -> DenseIntOrFPElementsAttr:
    """MLIR packs i1 eight to a byte, and pads other narrow integers with zeros."""
    if not text.startswith("0x") or not text.isalnum():
        raise ValueError("expected a string of hexadecimal digits that starts with 0x")
    data = bytes.fromhex(text[2:])
    count, element = math.prod(type_.get_shape()), type_.element_type
    if bit_width(element) == 1:
        return from_bytes(_unpack_booleans(data, count, element), type_)
    scalar = real_part(element)
    if bit_width(scalar) > 64:
        raise ValueError(f"dense constants of type {scalar} are not supported")
    size = byte_size(scalar)
    stride = size if scalar is element else 2 * size
    if len(data) not in (stride, stride * count):
        raise ValueError(f"{type_} takes {stride * count} bytes, but the string has {len(data)}")
    if isinstance(scalar, IntegerType) and scalar.bitwidth not in _WHOLE_WIDTHS:
        values = (int.from_bytes(data[i : i + size], "little") for i in range(0, len(data), size))
        data = b"".join(element_bytes(value, scalar) for value in values)
    return from_bytes(data, type_)


def _unpack_booleans(data: bytes, count: int, type_: IntegerType) -> bytes:
    true = element_bytes(1, type_)[0]
    if data in (b"\x00", b"\xff"):
        return bytes([true if data[0] else 0])
    if len(data) == (count + 7) // 8:
        octets = [bytes(true * (byte >> bit & 1) for bit in range(8)) for byte in range(256)]
        return b"".join(octets[byte] for byte in data)[:count]
    if len(data) == count and not data.translate(None, b"\x00\x01\xff"):
        # A byte for each, as xDSL prints them. The length tells the two layouts apart.
        return data.translate(bytes([0] + [true] * 255))
    raise ValueError(
        f"{count} booleans take {(count + 7) // 8} bytes, but the string has {len(data)}"
    )


def float_text(bits: int, type_: AnyFloat) -> str:
    """Six digits if they give the same bits back, else as many as it takes."""
    value = float_from_bits(bits, type_)
    if not math.isfinite(value):
        return f"0x{bits:0{(type_.bitwidth + 3) // 4}X}"
    short = f"{value:.5e}".replace("e", "0e")
    if float_to_bits(float(short), type_) == bits:
        return short
    digits, e, exponent = f"{value:.{17 if type_.bitwidth > 32 else 9}g}".partition("e")
    return f"{digits}{'' if '.' in digits else '.0'}{e}{exponent}"


def element_texts(data: bytes, element_type: Attribute) -> list[str]:
    scalar = real_part(element_type)
    if isinstance(scalar, AnyFloat):
        size = scalar.compile_time_size
        bits = (int.from_bytes(data[i : i + size], "little") for i in range(0, len(data), size))
        texts = [float_text(pattern, scalar) for pattern in bits]
    elif bit_width(scalar) == 1:
        texts = ["true" if byte else "false" for byte in data]
    else:
        texts = [str(value) for value in scalar.iter_unpack(data)]
    if scalar is element_type:
        return texts
    return [f"({real},{imag})" for real, imag in zip(texts[::2], texts[1::2], strict=True)]


def dense_text(attr: DenseIntOrFPElementsAttr) -> str:
    """What stands between `dense<` and `>`."""
    data, element = attr.data.data, attr.get_element_type()
    if not data:
        return ""
    if one := splat_bytes(attr):
        return element_texts(one, element)[0]
    # Readers disagree on the hexadecimal layout of the other widths.
    if len(attr) > _LONGEST_LIST and bit_width(real_part(element)) in _WHOLE_WIDTHS:
        return f'"0x{data.hex().upper()}"'
    texts = element_texts(data, element)
    for size in reversed(attr.get_shape()):
        texts = [f"[{', '.join(texts[i : i + size])}]" for i in range(0, len(texts), size)]
    return texts[0]
