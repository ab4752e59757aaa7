"""Lists of indices that are part attribute and part operand, as the tensor dialect has them."""

from collections.abc import Sequence
from typing import TypeVar

from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.properties import ints
from mesh_dialect.ir.types import from_sentinels, shape_of
from mesh_dialect.sharding.mesh import Shape

_T = TypeVar("_T")
"""An operand, or what is known of it."""


def mixed(static: Sequence[int | None], dynamic: Sequence[_T]) -> list[int | _T]:
    rest = iter(dynamic)
    return [next(rest) if entry is None or entry == DYNAMIC_INDEX else entry for entry in static]


def static_slice_lists(op: Operation) -> list[Shape]:
    """The offsets, sizes and strides of an extract_slice or insert_slice; None for an operand."""
    return [from_sentinels(ints(op, f"static_{name}")) for name in ("offsets", "sizes", "strides")]


def slice_lists(op: Operation, dynamic: Sequence[_T]) -> list[list[int | _T]]:
    """`static_slice_lists`, with `dynamic` in place of the operands."""
    static = static_slice_lists(op)
    entries, rank = mixed(sum(static, ()), dynamic), len(static[0])
    return [entries[i * rank : (i + 1) * rank] for i in range(3)]


def kept_dimensions(op: Operation, piece: SSAValue) -> list[int]:
    """Which dimensions of a slice remain in `piece`, whose type may drop static ones of size 1."""
    shape, kept = shape_of(piece), []
    for d, size in enumerate(ints(op, "static_sizes")):
        if size != 1 or shape[len(kept) : len(kept) + 1] == (1,):
            kept.append(d)
    return kept


def pad_lists(op: Operation, dynamic: Sequence[_T]) -> list[list[int | _T]]:
    """The low and the high padding of a pad."""
    lows = ints(op, "static_low")
    entries = mixed(lows + ints(op, "static_high"), dynamic)
    return [entries[: len(lows)], entries[len(lows) :]]
