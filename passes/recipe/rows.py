"""Loops that read and write the rows of stacks, one in each trip, as a scan over layers does."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from mesh_dialect.analysis.counters import evaluate
from mesh_dialect.analysis.trips import progression, trip_count
from mesh_dialect.descriptions.base import FromOperand
from mesh_dialect.descriptions.control import loop_of
from mesh_dialect.descriptions.movement import Range
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.types import is_dynamic, shape_of
from mesh_dialect.passes.support.carries import (
    carried_arguments,
)

_MOST_TRIPS = 4096
Numbers = tuple[int, ...]
"""One for each trip."""


def is_scan(op: Operation) -> bool:
    form = loop_of(op)
    if form is None or form.forwards or is_dynamic([*op.operands, *op.results]):
        return False
    return 1 < (trip_count(op) or 0) <= _MOST_TRIPS


def counted_values(loop: Operation) -> dict[SSAValue, Numbers]:
    """The integers of its body that follow from the trip's number."""
    trips = range(trip_count(loop) or 0)
    body = loop.regions[-1].block
    counters = {own: progression(loop, i) for i, own in enumerate(carried_arguments(loop))}
    if len(counters) < len(body.args):
        start, step = (constant_number(loop.operands[i]) for i in (0, 2))
        is_known = isinstance(start, int) and isinstance(step, int)
        counters[body.args[0]] = (start, step) if is_known else None  # pyright: ignore[reportArgumentType]
    known: dict[SSAValue, Numbers] = {
        value: tuple(counter[0] + trip * counter[1] for trip in trips)
        for value, counter in counters.items()
        if counter is not None and not shape_of(value)
    }
    for op in ops_of(body):
        if len(op.results) != 1 or shape_of(op.results[0]) or op.regions:
            continue
        columns = [known.get(own) or [constant_number(own)] * len(trips) for own in op.operands]
        try:
            rows = ([column[trip] for column in columns] for trip in trips)
            numbers = tuple(evaluate(op, row) for row in rows if None not in row)  # pyright: ignore[reportArgumentType]
        except ValueError:
            continue
        if numbers and isinstance(numbers[0], int):
            known[op.results[0]] = numbers  # pyright: ignore[reportArgumentType]
    return known


def row_index(
    op: Operation, ranges: Sequence[Range], stack: SSAValue, row: SSAValue
) -> SSAValue | None:
    """Which row `op` reads or writes. None unless it is one whole row."""
    first, *others = ranges
    rest = shape_of(stack)[1:]
    if shape_of(row) not in (rest, (1, *rest)) or not isinstance(first.start, FromOperand):
        return None
    is_whole = first.size in (1, -1) and all(own.stride == 1 for own in others)
    index = op.operands[first.start.operand]
    return index if is_whole and not shape_of(index) else None
