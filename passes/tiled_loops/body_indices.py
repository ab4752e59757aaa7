"""A tiled body adds its start to each `linalg.index`. In the whole op, that sum is the index.

%i = linalg.index 0
%row = affine.apply (d0)[s0] -> (d0 + s0)(%start)[%i]          %row = linalg.index 0
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_unused
from mesh_dialect.dialects.properties import integer
from mesh_dialect.passes.tiled_loops.trip_tables import Box, NotTiled, Table, only_value
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import TensorBuilder


class _Sum(NamedTuple):
    """`base`, plus a multiple of the index of each loop within the tile."""

    base: Table
    steps: np.ndarray

    def plus(self, other: "_Sum") -> "_Sum":
        return _Sum(self.base + other.base, self.steps + other.steps)

    def times(self, other: "_Sum") -> "_Sum | None":
        for first, second in ((self, other), (other, self)):
            if not second.steps.any() and (factor := only_value(second.base)) is not None:
                return _Sum(np.asarray(first.base * factor), first.steps * factor)
        return None


class _Sums:
    def __init__(self, loops: int) -> None:
        self._loops = loops
        self.known: dict[SSAValue, _Sum] = {}

    def flat(self, base: Table | int) -> _Sum:
        return _Sum(np.asarray(base), np.zeros(self._loops, int))

    def of_op(self, op: Operation) -> _Sum | None:
        if op.name == "linalg.index":
            return _Sum(np.array(0), np.eye(self._loops, dtype=int)[integer(op, "dim")])
        if not all(operand in self.known for operand in op.operands):
            return None
        operands = [self.known[operand] for operand in op.operands]
        if op.name == "arith.addi":
            return operands[0].plus(operands[1])
        if op.name == "arith.muli":
            return operands[0].times(operands[1])
        if op.name == "affine.apply":
            map_ = op.properties["map"].data  # pyright: ignore
            return self._of_expression(map_.results[0], operands, map_.num_dims)
        return None

    def _of_expression(self, index: AffineExpr, operands: list[_Sum], dims: int) -> _Sum | None:
        match index:
            case AffineConstantExpr(number):
                return self.flat(number)
            case AffineDimExpr(position):
                return operands[position]
            case AffineSymExpr(position):
                return operands[dims + position]
            case AffineBinaryOpExpr(AffineBinaryOpKind.Add | AffineBinaryOpKind.Mul as kind):
                left = self._of_expression(index.lhs, operands, dims)
                right = self._of_expression(index.rhs, operands, dims)
                if left is not None and right is not None:
                    return left.plus(right) if kind == AffineBinaryOpKind.Add else left.times(right)
        return None


def _in_whole_op(build: TensorBuilder, local: _Sum, points: Box) -> SSAValue:
    steps = [int(step) for step in local.steps]
    rest = local.base - sum(step * own.start for step, own in zip(steps, points, strict=True))
    # In a tile of size 1 the index is 0, and canonicalization has left only the tile's start.
    for loop, (start, size) in enumerate(points):
        if only_value(size) == 1 and only_value(start) is None:
            starts, rests = (table.ravel() for table in np.broadcast_arrays(start, rest))
            moved = np.argmax(starts != starts[0])
            more = int((rests[moved] - rests[0]) // (starts[moved] - starts[0]))
            steps[loop] += more
            rest = rest - more * start
    total: Index | None = only_value(np.asarray(rest))
    if total is None:
        raise NotTiled
    for loop, step in enumerate(steps):
        if step:
            total = build.plus(build.times(build.loop_index(loop), step), total)
    return build.index(total)


def rebase_indices(
    op: Operation, points: Box, captured: Callable[[SSAValue], SSAValue | Table]
) -> None:
    """Frees the body of the whole op `op` from the loops that it was copied out of.

    `captured` gives the table of an index from outside of the body, and else its replacement.
    """
    body = op.regions[0].block
    inner = list(body.walk())
    own: set[SSAValue] = {value for each in inner for value in each.results}
    own.update(v for each in (op, *inner) for r in each.regions for b in r.blocks for v in b.args)
    sums = _Sums(len(points))
    build = TensorBuilder(Block())
    build.location = op.location
    replacements: dict[SSAValue, SSAValue] = {}
    absorbed = []
    for each in inner:
        for operand in each.operands:
            if operand not in own and operand not in sums.known:
                found = captured(operand)
                if isinstance(found, SSAValue):
                    replacements[operand] = found
                else:
                    sums.known[operand] = sums.flat(found)
        if (local := sums.of_op(each)) is not None:
            sums.known[each.results[0]] = local
            absorbed.append(each)
            continue
        for number, operand in enumerate(each.operands):
            if operand in sums.known and operand not in replacements:
                replacements[operand] = _in_whole_op(build, sums.known[operand], points)
            each.operands[number] = replacements.get(operand, operand)
    Rewriter.inline_block(build.block, InsertPoint.at_start(body))
    erase_unused(absorbed, set(absorbed).__contains__)
