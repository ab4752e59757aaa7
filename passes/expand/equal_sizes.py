"""Which dynamic sizes are equal, and which integers only count the steps of a loop.

Exporters compute one size in many ways, as `(8 * n) / 8`, and guard every index against cases that
cannot arise. Rules can keep a `?` split only where they see that an op takes all of it.
"""

import re
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from xdsl.dialects.tensor import FromElementsOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from mesh_dialect.descriptions.arithmetic import LoopNest
from mesh_dialect.descriptions.base import Number
from mesh_dialect.descriptions.movement import Concat, Reshape, Slice
from mesh_dialect.descriptions.registry import describe, operands_of, scalar_function
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS
from mesh_dialect.dialects.properties import constant_number, data_of, integer
from mesh_dialect.dialects.slices import mixed
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.types import is_tensor, shape_of


class Size(NamedTuple):
    """`factor` times the unknown size `of`, which is a tensor and one of its dimensions."""

    factor: int
    of: tuple[SSAValue, int] | None = None

    @property
    def is_given(self) -> bool:
        """Whether it is a dimension of an argument."""
        return self.factor == 1 and self.of is not None and isinstance(self.of[0], BlockArgument)


class Counter(NamedTuple):
    """Of a scalar: the index of that loop. Of a tensor: each element's index in that dimension."""

    loop: int
    extent: Size


class _IsOne(NamedTuple):
    size: Size


ZERO, ONE = Size(0), Size(1)
_WIDE = ("index", "i64")


def _times(a: Any, b: Any) -> Any:
    if ONE in (a, b):
        return b if a == ONE else a
    if isinstance(a, Size) and isinstance(b, Size) and not (a.of and b.of):
        return Size(a.factor * b.factor, a.of or b.of)
    return None


def _scalar(op: Operation, facts: Sequence[Any]) -> Any:
    """What follows for the result of an arith op, from what is known of its operands."""
    match op.name.removeprefix("arith."), *facts:
        case "index_cast", fact if {str(op.operands[0].type), str(op.results[0].type)} <= {*_WIDE}:
            return fact
        case ("muli", a, b):
            return _times(a, b)
        case ("addi", a, Size(0)) | ("addi", Size(0), a) | ("subi", a, Size(0)):
            return a
        case "divsi" | "divui", Size(a, of), Size(b, other) if b > 0 and a % b == 0:
            return Size(a // b, None if other else of) if other in (None, of) else None
        case "cmpi", Counter(least) | Size(least), Size(0) if least >= 0:
            return {2: ZERO, 5: ONE}.get(integer(op, "predicate"))  # slt and sge
        case "cmpi", Size() as size, Size(1, None) if integer(op, "predicate") == 0:
            return _IsOne(size)
        case "select", Size(condition, None), chosen, other:
            return chosen if condition else other
        case "select", _IsOne(size), Size(0), Counter() as counter if counter.extent == size:
            return counter
    return None


class Sizes:
    """`visit` takes ops in program order."""

    def __init__(self) -> None:
        self._facts: dict[Hashable, Any] = {}

    def fact(self, value: SSAValue) -> Any:
        if (known := self._facts.get(unannotated(value))) is None and not is_tensor(value):
            return Size(int(n)) if isinstance(n := constant_number(value), int) else None
        return known

    def dimension(self, value: SSAValue, d: int) -> Size:
        if (size := shape_of(value)[d]) is not None:
            return Size(size)
        return self._facts.get(key := (unannotated(value), d)) or Size(1, key)

    def number(self, op: Operation, number: Number | SSAValue) -> Any:
        if isinstance(number, int):
            return Size(number)
        return self.fact(number if isinstance(number, SSAValue) else op.operands[number.operand])

    def extents(self, loops: LoopNest) -> dict[int, Size]:
        nest = loops.nest
        return {
            index.position: self.dimension(value, d)
            for value, map_ in zip((*nest.inputs, *nest.outputs), nest.maps, strict=True)
            for d, index in enumerate(map_.results)
            if isinstance(index, AffineDimExpr)
        }

    def _shape(self, op: Operation, result: SSAValue, index: int) -> Sequence[Any]:
        def like(value: SSAValue) -> list[Size]:
            return [self.dimension(value, d) for d in range(len(shape_of(value)))]

        description = describe(op)
        if op.name in STRUCTURED_OPS:
            return like(op.operands[index - len(op.results)])
        if op.name == "tensor.empty":
            return [self.number(op, size) for size in mixed(shape_of(result), op.operands)]
        if op.name == "tensor.reshape" and isinstance(op.operands[1].owner, FromElementsOp):
            return [*map(self.fact, operands_of(op.operands[1]))]
        if isinstance(description, Slice):
            return [self.number(op, description.ranges[d].size) for d in description.kept]
        if isinstance(description, Concat):
            return [d != description.dimension and s for d, s in enumerate(like(op.operands[0]))]
        if isinstance(description, Reshape) and description.groups is not None:
            if description.sizes is not None:
                return [self.number(op, size) for size in description.sizes]
            sizes = like(op.operands[0])
            return [reduce(_times, (sizes[d] for d in group), ONE) for group in description.groups]
        return like(op.operands[0]) if op.name == "tensor.cast" else ()

    def _visit_nest(self, op: Operation, loops: LoopNest) -> None:
        nest, extents = loops.nest, self.extents(loops)
        for argument, value, map_ in zip(nest.body.args, nest.inputs, nest.maps, strict=False):
            counter = self.fact(value) if is_tensor(value) else None
            if counter and isinstance(index := map_.results[counter.loop], AffineDimExpr):
                self._facts[argument] = Counter(index.position, extents[index.position])
        for inner in nest.body.ops:
            if inner.name == "linalg.index" and (loop := integer(inner, "dim")) in extents:
                self._facts[inner.results[0]] = Counter(loop, extents[loop])
            else:
                self.visit(inner)
        assert nest.body.last_op is not None
        counter = self.fact(nest.body.last_op.operands[0])
        if isinstance(counter, Counter) and nest.maps[len(nest.inputs)].results == tuple(
            map(AffineDimExpr, range(len(nest.iterators)))
        ):
            self._facts[op.results[0]] = counter

    def visit(self, op: Operation) -> None:
        for index, result in enumerate(op.results):
            if is_tensor(result) and None in shape_of(result):
                for d, size in enumerate(self._shape(op, result, index)):
                    self._facts[result, d] = size if isinstance(size, Size) else None
        if not op.results:
            return
        result, description = op.results[0], describe(op)
        if isinstance(description, LoopNest):
            self._visit_nest(op, description)
        elif isinstance(description, Reshape) and (counter := self.fact(op.operands[0])):
            own = [
                [d for d, n in enumerate(shape_of(v)) if n != 1] for v in (*op.operands[:1], result)
            ]
            if own[0] == [counter.loop] and len(own[1]) == 1:
                self._facts[result] = counter._replace(loop=own[1][0])
        elif op.name == "tensor.dim" and is_tensor(op.operands[0]):
            if (d := constant_number(op.operands[1])) in range(len(shape_of(op.operands[0]))):
                self._facts[result] = self.dimension(op.operands[0], d)
        elif op.name == "affine.apply" and len(op.operands) == 1:
            found = re.fullmatch(r"\(?[sd]0 \* (\d+)\)?", str(data_of(op, "map").results[0]))
            self._facts[result] = found and _times(Size(int(found[1])), self.fact(op.operands[0]))
        elif scalar_function(op) and not is_tensor(result):
            self._facts[result] = _scalar(op, [*map(self.fact, op.operands)])
