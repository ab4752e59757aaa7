"""Lists of indices that are part attribute and part operand, as the tensor dialect has them."""

from collections.abc import Sequence

from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.properties import ints


def mixed(static: Sequence[int | None], dynamic: Sequence[SSAValue]) -> list[int | SSAValue]:
    rest = iter(dynamic)
    return [next(rest) if entry is None or entry == DYNAMIC_INDEX else entry for entry in static]


def slice_lists(op: Operation, dynamic: Sequence[SSAValue]) -> list[list[int | SSAValue]]:
    """The offsets, sizes and strides of an extract_slice or insert_slice."""
    static = [ints(op, f"static_{name}") for name in ("offsets", "sizes", "strides")]
    entries, rank = mixed(sum(static, ()), dynamic), len(static[0])
    return [entries[i * rank : (i + 1) * rank] for i in range(3)]
