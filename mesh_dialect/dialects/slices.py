"""Lists of indices that are part attribute and part operand, as the tensor dialect has them."""

from collections.abc import Sequence
from typing import TypeVar

from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Operation

from mesh_dialect.dialects.properties import ints

_T = TypeVar("_T")
"""An operand, or what is known of it."""


def mixed(static: Sequence[int | None], dynamic: Sequence[_T]) -> list[int | _T]:
    rest = iter(dynamic)
    return [next(rest) if entry is None or entry == DYNAMIC_INDEX else entry for entry in static]


def slice_lists(op: Operation, dynamic: Sequence[_T]) -> list[list[int | _T]]:
    """The offsets, sizes and strides of an extract_slice or insert_slice."""
    static = [ints(op, f"static_{name}") for name in ("offsets", "sizes", "strides")]
    entries, rank = mixed(sum(static, ()), dynamic), len(static[0])
    return [entries[i * rank : (i + 1) * rank] for i in range(3)]


def pad_lists(op: Operation, dynamic: Sequence[_T]) -> list[list[int | _T]]:
    """The low and the high padding of a pad."""
    lows = ints(op, "static_low")
    entries = mixed(lows + ints(op, "static_high"), dynamic)
    return [entries[: len(lows)], entries[len(lows) :]]
