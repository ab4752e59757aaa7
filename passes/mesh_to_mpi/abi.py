"""The constants of MPI's standard ABI (MPI 5.0), and what MPI's own reductions cover.

Handles, addresses and counts are as wide as a pointer, so the IR passes them as `index`.
"""

from pathlib import Path

from xdsl.dialects.builtin import IndexType, IntegerType
from xdsl.ir import Attribute

from mesh_dialect.dialects.elements import bit_width, byte_size, is_unsigned, real_part
from mesh_dialect.sharding.reduction import Reduction

ADAPTER = Path(__file__).with_name("adapter.c")
"""It offers this ABI on top of any MPI, under names that start with `ADAPTER_PREFIX`."""
ADAPTER_PREFIX = "mesh_"

COMM_WORLD = 0x101
BYTE = 0x247
PROC_NULL = -3
STATUS_IGNORE = 0
ORDER_C = 0xC

OPS = {
    Reduction.SUM: 0x21,
    Reduction.MIN: 0x22,
    Reduction.MAX: 0x23,
    Reduction.PRODUCT: 0x24,
    Reduction.BITWISE_AND: 0x28,
    Reduction.BITWISE_OR: 0x29,
    Reduction.BITWISE_XOR: 0x2A,
}
INTEGERS = {8: 0x240, 16: 0x248, 32: 0x250, 64: 0x258}
"""The signed ones. Sums, products and bitwise ops give an unsigned integer the same bits."""
FLOATS = {"f32": 0x210, "f64": 0x214, "complex<f32>": 0x212, "complex<f64>": 0x216}

_WIDEST_ELEMENT = 128


def datatype(kind: Reduction, element: Attribute) -> int | None:
    """None where MPI lacks the reduction or means another: its MAX and MIN may drop a NaN."""
    compares = kind in (Reduction.MAX, Reduction.MIN)
    if kind not in OPS:
        return None
    if isinstance(element, IntegerType | IndexType):
        if kind in (Reduction.SUM, Reduction.PRODUCT) and bit_width(element) < 32:
            return None  # Open MPI's vector code saturates, where we wrap around.
        return None if compares and is_unsigned(element) else INTEGERS.get(bit_width(element))
    return None if compares or kind.is_bitwise else FLOATS.get(str(element))


def stride_in_bytes(element: Attribute) -> int:
    """LLVM pads a number to a power of two bytes. Raises a ValueError for other types."""
    part = real_part(element)
    if bit_width(part) > _WIDEST_ELEMENT:
        raise ValueError(f"elements of over {_WIDEST_ELEMENT} bits cannot be sent, got {element}")
    return (1 if part is element else 2) << (byte_size(part) - 1).bit_length()
