"""Which `?` sizes must be equal, because the program would be invalid or stop otherwise."""

from collections.abc import Iterator
from itertools import pairwise

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr

from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.movement import Concat
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, indexing_maps
from mesh_dialect.dialects.properties import integer
from mesh_dialect.ir.types import is_dynamic, is_tensor, shape_of
from mesh_dialect.rules.size_sums import SizeSums, Sum, Unknown, may_spread

_EQUAL = 0
"""The predicate of an `arith.cmpi eq`."""


def _shared_dimensions(op: Operation) -> list[list[tuple[SSAValue, int]]]:
    """Groups of its operands' dimensions that `op` needs to have one size."""
    if op.name in STRUCTURED_OPS:
        loops: dict[int, list[tuple[SSAValue, int]]] = {}
        for value, map_ in zip(op.operands, indexing_maps(op), strict=True):
            for d, index in enumerate(map_.results):
                if isinstance(index, AffineDimExpr) and is_tensor(value):
                    loops.setdefault(index.position, []).append((value, d))
        return list(loops.values())
    match describe(op):
        case Elementwise(arity=arity) if not may_spread(op):
            tensors = [value for value in op.operands[:arity] if shape_of(value)]
            joined = None
        case Concat(dimension=joined):
            tensors = op.operands
        case _:
            return []
    rank = len(shape_of(op.results[0]))
    return [[(value, d) for value in tensors] for d in range(rank) if d != joined]


def _asserted_equal(condition: SSAValue) -> Iterator[tuple[SSAValue, SSAValue]]:
    if isinstance(condition, OpResult):
        op = condition.op
        if op.name == "arith.andi":
            for operand in op.operands:
                yield from _asserted_equal(operand)
        elif op.name == "arith.cmpi" and integer(op, "predicate") == _EQUAL:
            yield op.operands[0], op.operands[1]


class SizeProofs:
    """What holds whenever `block` runs: its own ops and those of the blocks around it run too."""

    def __init__(self, block: Block, sums: SizeSums) -> None:
        self._sums = sums
        self._same_as: dict[Unknown, Unknown] = {}
        blocks = [block]
        while (op := blocks[-1].parent_op()) and op.name != "func.func" and op.parent:
            blocks.append(op.parent)
        for outer in reversed(blocks):
            for op in outer.ops:
                self._visit(op)
            for op in outer.ops:
                if op.name == "scf.for":
                    self._visit_loop(op)

    def are_equal(self, first: Sum, second: Sum) -> bool:
        return self._simplified(first - second) == Sum()

    def _simplified(self, number: Sum) -> Sum:
        total = Sum(number.constant)
        for unknown, factor in number.terms:
            while unknown in self._same_as:
                unknown = self._same_as[unknown]
            total += Sum.of(unknown) * factor
        return total

    def _equate(self, first: Sum, second: Sum) -> None:
        """Only what says that two unknowns are equal is kept."""
        difference = self._simplified(first - second)
        if not difference.constant and sorted(factor for _, factor in difference.terms) == [-1, 1]:
            one, other = difference.unknowns
            self._same_as[one] = other

    def _visit(self, op: Operation) -> None:
        if op.name == "cf.assert":
            for first, second in _asserted_equal(op.operands[0]):
                self._equate(self._sums.index(first), self._sums.index(second))
        elif op.results and is_dynamic(op.operands):
            for group in _shared_dimensions(op):
                for first, second in pairwise(group):
                    self._equate(self._sums.dimension(*first), self._sums.dimension(*second))

    def _visit_loop(self, loop: Operation) -> None:
        """By induction: a carried size is kept if each trip keeps it, given the others that are."""
        size = self._sums.dimension
        starts = loop.operands[3:]
        carried = loop.regions[0].block.args[1:]
        yielded = terminator_of(loop.regions[0]).operands
        kept = [
            (place, d)
            for place, start in enumerate(starts)
            if is_tensor(start)
            for d, length in enumerate(shape_of(start))
            if length is None
        ]
        proved = self._same_as
        while True:
            self._same_as = dict(proved)
            for place, d in kept:
                self._equate(size(carried[place], d), size(starts[place], d))
            assumed = kept
            kept = [
                (place, d)
                for place, d in assumed
                if self.are_equal(size(yielded[place], d), size(starts[place], d))
            ]
            if kept == assumed:
                break
        for place, d in kept:
            self._equate(size(loop.results[place], d), size(starts[place], d))
