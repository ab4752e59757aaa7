"""What an index is in every trip of a nest of loops, and whether boxes of them cover a tensor.

A table is an array with an axis for each loop, the innermost first. An axis on which the index
does not depend has size 1, so tables grow with the trips along one dimension, not with all.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import i1
from xdsl.ir import OpResult, SSAValue

from mesh_dialect.dialects.properties import constant_number, integer
from mesh_dialect.rules.local.scalars import INDEX

Table = np.ndarray
_MOST_ENTRIES = 1 << 22
_EQUAL = 0
_ARITHMETIC: dict[str, Callable[[Table, Table], Table]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.ori": np.bitwise_or,
}
_EXTREMES = {"affine.apply": np.minimum, "affine.min": np.minimum, "affine.max": np.maximum}


class NotTiled(Exception):
    """The loop is not known to compute an op on whole tensors, so it stays a loop."""


def expect(condition: object) -> None:
    if not condition:
        raise NotTiled


def only_value(table: Table) -> int | None:
    """None if the table varies."""
    first = int(table.flat[0])
    return first if (table == first).all() else None


def step_at(table: Table, depth: int) -> int:
    """How much the table grows in a trip of the loop within `depth` others."""
    return int(np.diff(table, axis=-1 - depth).max(initial=0)) if depth < table.ndim else 0


def _check_size(tables: Sequence[Table]) -> None:
    expect(prod(np.broadcast_shapes(*(table.shape for table in tables))) <= _MOST_ENTRIES)


class Window(NamedTuple):
    """Along one dimension, in each trip."""

    start: Table
    size: Table

    def equals(self, other: "Window") -> bool:
        return bool((self.start == other.start).all() and (self.size == other.size).all())

    @property
    def is_fixed(self) -> bool:
        return None not in (only_value(self.start), only_value(self.size))


Box = tuple[Window, ...]


def same_boxes(first: Box, second: Box) -> bool:
    return len(first) == len(second) and all(map(Window.equals, first, second))


class Indices:
    def __init__(self, size_of: Callable[[SSAValue, int], Table]) -> None:
        self._size_of = size_of
        self._tables: dict[SSAValue, Table] = {}

    def of(self, value: SSAValue | int) -> Table:
        if isinstance(value, int):
            return np.array(value)
        if value not in self._tables:
            self._tables[value] = np.asarray(self._evaluate(value))
        return self._tables[value]

    def _evaluate(self, value: SSAValue) -> Any:
        if not isinstance(value, OpResult) or value.type not in (INDEX, i1):
            raise NotTiled
        op = value.op
        if (number := constant_number(value)) is not None:
            return int(number)
        if op.name == "tensor.dim":
            dimension = only_value(self.of(op.operands[1]))
            if dimension is None:
                raise NotTiled
            return self._size_of(op.operands[0], dimension)
        is_equality = op.name == "arith.cmpi" and integer(op, "predicate") == _EQUAL
        is_on_booleans = is_equality or op.name == "arith.ori"
        expect(is_on_booleans == (value.type == i1))
        expect(is_equality or op.name in _ARITHMETIC or op.name in _EXTREMES)
        operands = [self.of(operand) for operand in op.operands]
        _check_size(operands)
        if is_equality:
            expect(op.operands[0].type == INDEX)
            return operands[0] == operands[1]
        if op.name in _ARITHMETIC:
            return _ARITHMETIC[op.name](*operands)
        map_: Any = op.properties["map"].data  # pyright: ignore
        dims = operands[: map_.num_dims]
        symbols = operands[map_.num_dims :]
        return reduce(_EXTREMES[op.name], (index.eval(dims, symbols) for index in map_.results))

    def enter(self, counter: SSAValue, bounds: Sequence[SSAValue], depth: int) -> Table:
        """Returns which trips of a loop within `depth` others take place.

        Where the number of trips varies, the missing ones repeat the last.
        """
        lower, upper, step = map(self.of, bounds)
        expect((step > 0).all() and (upper > lower).all())
        counts = -((lower - upper) // step)
        expect(counts.max() * counts.size * lower.size <= _MOST_ENTRIES)
        trips = np.arange(counts.max()).reshape(-1, *[1] * depth)
        self._tables[counter] = lower + step * np.minimum(trips, counts - 1)
        return trips < counts


def covered(box: Box, trips: Sequence[Table]) -> Box:
    """The box that the trips of a nest fill, once each and in ascending order.

    `trips` is what `Indices.enter` gave for each of its loops, the outermost first. The result
    depends only on the loops around the nest.
    """
    depth = trips[-1].ndim
    count = len(trips)
    unused = {axis for axis in range(count) if trips[-1 - axis].shape[0] > 1}
    result = []
    for window in box:
        axes = _varying_axes(window, depth, count)
        is_taken = reduce(np.logical_and, (trips[-1 - axis] for axis in axes), np.array(True))
        size = window.size * is_taken
        expect(_varying_axes([size], depth, count) <= axes <= unused)
        unused -= axes
        start, size = (
            _in_order(table, depth, count) for table in np.broadcast_arrays(window.start, size)
        )
        expected = start[0] + np.cumsum(size, axis=0) - size
        expect(((start == expected) | (size == 0)).all() and (size >= 0).all())
        result.append(Window(start[0], size.sum(axis=0)))
    expect(not unused)
    return tuple(result)


def bounds_of(box: Box, trips: Sequence[Table]) -> Box:
    """Like `covered`, for boxes that are known to leave no gap."""
    result = []
    for window in box:
        start, size = (
            _in_order(table, trips[-1].ndim, len(trips)) for table in np.broadcast_arrays(*window)
        )
        end = np.where(size > 0, start + size, start[0]).max(axis=0)
        result.append(Window(start[0], end - start[0]))
    return tuple(result)


def in_each_run(table: Table, trips: Sequence[Table]) -> Table | None:
    """`table` for the loops around a nest, if the nest's own trips do not change it."""
    listed = _in_order(table, trips[-1].ndim, len(trips))
    return listed[0] if (listed == listed[0]).all() else None


def _with_depth(table: Table, depth: int) -> Table:
    return table.reshape((1,) * (depth - table.ndim) + table.shape)


def _varying_axes(tables: Sequence[Table], depth: int, count: int) -> set[int]:
    """Among the `count` innermost."""
    shapes = [_with_depth(table, depth).shape for table in tables]
    return {axis for axis in range(count) if any(shape[axis] > 1 for shape in shapes)}


def _in_order(table: Table, depth: int, count: int) -> Table:
    """With one first axis for the trips of the `count` innermost loops, in the order of time."""
    table = _with_depth(table, depth)
    order = [*reversed(range(count)), *range(count, depth)]
    return table.transpose(order).reshape(-1, *table.shape[count:])
