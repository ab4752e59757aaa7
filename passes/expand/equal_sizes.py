"""Sizes as exporters compute them, and the integers that only count the steps of a loop.

Exporters compute one size in many ways, as `(8 * n) / 8`, and guard every index against cases that
cannot arise. Rules can keep a `?` split only where they see that an op takes all of it.
"""

from functools import reduce
from typing import NamedTuple

from xdsl.dialects.tensor import FromElementsOp
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr

from mesh_dialect.descriptions.arithmetic import LoopNest
from mesh_dialect.descriptions.movement import Reshape
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.properties import integer
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.types import is_dynamic, is_tensor, shape_of
from mesh_dialect.rules.size_sums import SizeSums, Sum

ZERO = Sum(0)
ONE = Sum(1)
_WIDE = ("index", "i64")
# Predicates of `arith.cmpi`.
_EQUAL = 0
_LESS = 2
_AT_LEAST = 5


class Counter(NamedTuple):
    """Of a scalar: the index of that loop. Of a tensor: each element's index in that dimension."""

    loop: int
    extent: Sum


def argument_dimension(size: Sum) -> tuple[SSAValue, int] | None:
    """The dimension of an argument that `size` is."""
    for unknown in size.unknowns:
        value, d = unknown
        if size == Sum.of(unknown) and d is not None and isinstance(value, BlockArgument):
            return value, d
    return None


def _is_wide(*values: SSAValue) -> bool:
    """Whether no size overflows in them."""
    return all(str(value.type) in _WIDE for value in values)


def _product(first: Sum | None, second: Sum | None) -> Sum | None:
    if first is None or second is None or (first.terms and second.terms):
        return None
    return first * second.constant if first.terms else second * first.constant


def _exact_quotient(dividend: Sum, divisor: Sum) -> Sum | None:
    if len(dividend.terms) > 1 or len(divisor.terms) > 1:
        return None
    top = sum(dividend.if_all_are_equal)
    bottom = sum(divisor.if_all_are_equal)
    if top < 0 or bottom <= 0:
        return None
    factor = top // bottom
    candidates = Sum(factor), *(Sum.of(unknown) * factor for unknown in dividend.unknowns)
    return next((each for each in candidates if _product(each, divisor) == dividend), None)


class Sizes(SizeSums):
    """Also sees through products, reshapes and guards. `visit` takes ops in program order."""

    def __init__(self) -> None:
        super().__init__()
        self._counters: dict[SSAValue, Counter] = {}

    def visit(self, op: Operation) -> None:
        for result in op.results:
            if _is_wide(result):
                self.index(result)
            elif is_dynamic([result]):
                for d in range(len(shape_of(result))):
                    self.dimension(result, d)
        description = describe(op) if op.results else None
        if isinstance(description, LoopNest):
            self._visit_nest(op, description)
        elif isinstance(description, Reshape) and (counter := self.counter(op.operands[0])):
            before = _long_dimensions(op.operands[0])
            after = _long_dimensions(op.results[0])
            if before == [counter.loop] and len(after) == 1:
                self._counters[op.results[0]] = counter._replace(loop=after[0])

    def _visit_nest(self, op: Operation, loops: LoopNest) -> None:
        nest = loops.nest
        extents = {
            index.position: self.dimension(value, d)
            for value, map_ in zip((*nest.inputs, *nest.outputs), nest.maps, strict=True)
            for d, index in enumerate(map_.results)
            if isinstance(index, AffineDimExpr)
        }
        for argument, value, map_ in zip(nest.body.args, nest.inputs, nest.maps, strict=False):
            counter = self.counter(value) if is_tensor(value) else None
            if counter and isinstance(index := map_.results[counter.loop], AffineDimExpr):
                self._counters[argument] = Counter(index.position, extents[index.position])
        for inner in nest.body.ops:
            if inner.name == "linalg.index" and (loop := integer(inner, "dim")) in extents:
                self._counters[inner.results[0]] = Counter(loop, extents[loop])
        assert nest.body.last_op is not None
        counter = self.counter(nest.body.last_op.operands[0])
        in_order = tuple(map(AffineDimExpr, range(len(nest.iterators))))
        if counter and nest.maps[len(nest.inputs)].results == in_order:
            self._counters[op.results[0]] = counter

    def counter(self, value: SSAValue) -> Counter | None:
        value = unannotated(value)
        if value in self._counters or not isinstance(value, OpResult) or not _is_wide(value):
            return self._counters.get(value)
        match value.op.name, *value.op.operands:
            case "arith.index_cast", source:
                return self.counter(source) if _is_wide(source) else None
            case "arith.addi" | "arith.subi", a, b if self.index(b) == ZERO:
                return self.counter(a)
            case "arith.addi", a, b if self.index(a) == ZERO:
                return self.counter(b)
            case "arith.muli", a, b if ONE in (self.index(a), self.index(b)):
                return self.counter(a) or self.counter(b)
            case "arith.select", condition, chosen, other:
                if (holds := self._holds(condition)) is not None:
                    return self.counter(chosen if holds else other)
                # A broadcast takes row 0 if there is only one, and so does the counter.
                counter = self.counter(other)
                if counter and self._is_one(condition, counter.extent):
                    return counter if self.index(chosen) == ZERO else None
        return None

    def _comparison(self, condition: SSAValue) -> tuple[int, SSAValue, Sum] | None:
        op = condition.owner
        if not isinstance(op, Operation) or op.name != "arith.cmpi" or not _is_wide(*op.operands):
            return None
        return integer(op, "predicate"), op.operands[0], self.index(op.operands[1])

    def _is_one(self, condition: SSAValue, size: Sum) -> bool:
        """Whether `condition` asks if `size` is 1."""
        match self._comparison(condition):
            case predicate, left, right if right == ONE:
                return predicate == _EQUAL and self.index(left) == size
        return False

    def _holds(self, condition: SSAValue) -> bool | None:
        """Known for a constant, and for the sign of a size or a counter."""
        if not (known := self.index(condition)).terms:
            return known != ZERO
        match self._comparison(condition):
            case predicate, left, right if right == ZERO:
                if self.counter(left) or _is_natural(self.index(left)):
                    return {_LESS: False, _AT_LEAST: True}.get(predicate)
        return None

    def _own_size(self, value: SSAValue, d: int) -> Sum | None:
        op = value.owner
        if shape_of(value)[d] is not None or not isinstance(op, Operation):
            return super()._own_size(value, d)
        if op.name == "tensor.cast" and is_tensor(op.operands[0]):
            return self.dimension(op.operands[0], d)
        if op.name == "tensor.reshape":
            listed = op.operands[1].owner
            return self.index(listed.operands[d]) if isinstance(listed, FromElementsOp) else None
        match describe(op):
            case Reshape(sizes=None, groups=tuple(groups)):
                return reduce(_product, (self.dimension(op.operands[0], i) for i in groups[d]), ONE)
            case Reshape(sizes=tuple(sizes), groups=tuple()):
                return self.number(op, sizes[d])
        return super()._own_size(value, d)

    def _computed(self, value: SSAValue) -> Sum | None:
        if isinstance(value, OpResult) and _is_wide(value):
            match value.op.name, *value.op.operands:
                case "arith.index_cast", source if _is_wide(source):
                    return self.index(source)
                case "arith.muli", a, b:
                    return _product(self.index(a), self.index(b))
                case "arith.divsi" | "arith.divui", a, b if _is_natural(self.index(a)):
                    return _exact_quotient(self.index(a), self.index(b))
                case "arith.select", condition, chosen, other:
                    holds = self._holds(condition)
                    return None if holds is None else self.index(chosen if holds else other)
        return super()._computed(value)


def _is_natural(number: Sum) -> bool:
    """Whether it cannot be negative."""
    factors = (factor for _, factor in number.terms)
    return number.is_of_dimensions and min((number.constant, *factors)) >= 0


def _long_dimensions(value: SSAValue) -> list[int]:
    return [d for d, size in enumerate(shape_of(value)) if size != 1]
