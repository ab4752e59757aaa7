"""Working on the pieces of a concatenation, so that each can stay on its stage.

    %n = sum(square(concat(%a, %b)))    ->    %n = add(sum(square(%a)), sum(square(%b)))

A slice that lies within one piece, as when a flat vector is unravelled, comes from that piece too.
The concatenation stays for any other reader. This reorders a reduction, as partitioning may.
"""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerType, Signedness
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.descriptions.arithmetic import Contraction, LoopNest, Reduce
from mesh_dialect.descriptions.base import Encoding
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.movement import Broadcast, Concat, Reshape, Slice, Transpose
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.dense import splat
from mesh_dialect.dialects.elements import is_float
from mesh_dialect.dialects.shortcuts import clone
from mesh_dialect.ir.manual import MANUAL
from mesh_dialect.ir.types import element_of, is_dynamic, is_tensor, shape_of, with_shape
from mesh_dialect.passes.pipeline.anchors import Anchors
from mesh_dialect.rules.local.scalars import neutral_element
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape
from mesh_dialect.rules.registry import has_users_rule, rule_for
from mesh_dialect.rules.rule import Rule
from mesh_dialect.runtime.constants import Evaluator
from mesh_dialect.sharding.reduction import Reduction

_LONGEST_CHAIN = 64
"""Of ops between a concatenation and a reduction or a slice."""

# For floats and for integers.
_COMBINERS = {
    Reduction.SUM: (arith.AddfOp, arith.AddiOp),
    Reduction.PRODUCT: (arith.MulfOp, arith.MuliOp),
    Reduction.MAX: (arith.MaximumfOp, arith.MaxSIOp),
    Reduction.MIN: (arith.MinimumfOp, arith.MinSIOp),
    Reduction.BITWISE_AND: (None, arith.AndIOp),
    Reduction.BITWISE_OR: (None, arith.OrIOp),
}


class _Cuts(NamedTuple):
    dimension: int
    bounds: frozenset[int]
    """Where each piece starts, and where the last one ends."""
    depth: int = 0


def rule_for_any_size(op: Operation) -> Rule | None:
    """If a copy of `op` with new types does the same to a part of its operands."""
    description = describe(op)
    kinds = Elementwise, Broadcast, Transpose, Reduce, Contraction, LoopNest
    if not isinstance(description, kinds) or len(op.results) != 1 or has_users_rule(op):
        return None
    shape = shape_of(op.results[0])
    if description.encode is None or description.encode(description, shape) != Encoding():
        return None
    rule = rule_for(op, Evaluator())
    if rule is None or rule.in_blocks or rule.exchanges or len(rule.operands) > len(op.operands):
        return None
    is_plain = all(len(factors) < 2 for own in (*rule.operands, *rule.results) for factors in own)
    return rule if is_plain and not rule.whole else None


def _combiner(kind: Reduction | None, result: SSAValue) -> type[Operation] | None:
    element = element_of(result)
    for_floats, for_integers = _COMBINERS.get(kind or Reduction.GENERIC, (None, None))
    if isinstance(element, IntegerType):
        return for_integers if element.signedness.data == Signedness.SIGNLESS else None
    return for_floats if is_float(element) else None


def _reshaped_row(row: int, source: SSAValue, target: SSAValue) -> int | None:
    """The row of `target` that begins where `row` of `source` does, if there is one."""
    position = row * prod(static_shape(source)[1:])
    length = prod(static_shape(target)[1:])
    return None if position % length else position // length


class _PartBuilder(TensorBuilder):
    """Computes rows of a tensor from those of its operands."""

    def __init__(self, cuts: dict[SSAValue, _Cuts], user: Operation) -> None:
        super().__init__(Block())
        self.location = user.location
        self.cuts = cuts
        self.part = cache(self._part)

    def _part(self, value: SSAValue, d: int, rows: range) -> SSAValue:
        if len(rows) == shape_of(value)[d]:
            return value
        if isinstance(value, OpResult):
            is_cut = value in self.cuts and self.cuts[value].dimension == d
            description = describe(value.op)
            if is_cut and isinstance(description, Concat):
                return self._of_operand(value.op.operands, d, rows)
            if is_cut and isinstance(description, Reshape):
                return self._of_reshape(value, rows)
            rule = rule_for_any_size(value.op)
            if rule and rule.results[0][d] and (is_cut or rule.repeats is not None):
                return self.copy_for(value.op, rule, rule.results[0][d][0], rows)
        return self.slice(value, {d: (rows.start, len(rows))})

    def _of_operand(self, pieces: Sequence[SSAValue], d: int, rows: range) -> SSAValue:
        ends = accumulate(static_shape(piece)[d] for piece in pieces)
        piece, end = next(each for each in zip(pieces, ends, strict=True) if rows.stop <= each[1])
        start = end - static_shape(piece)[d]
        return self.part(piece, d, range(rows.start - start, rows.stop - start))

    def _of_reshape(self, value: OpResult, rows: range) -> SSAValue:
        """By way of the whole piece, whose ends are those of rows on both sides."""
        source = value.op.operands[0]
        bounds = self.cuts[value].bounds
        start = max(bound for bound in bounds if bound <= rows.start)
        stop = min(bound for bound in bounds if bound >= rows.stop)
        own = range(*(_reshaped_row(row, value, source) or 0 for row in (start, stop)))
        piece = self.reshape(self.part(source, 0, own), [stop - start, *static_shape(value)[1:]])
        return self.slice(piece, {0: (rows.start - start, len(rows))})

    def copy_for(self, op: Operation, rule: Rule, factor: int, rows: range) -> SSAValue:
        """What `op` gives for `rows` of that factor."""
        operands = list(op.operands)
        for port, dimensions in enumerate(rule.operands):
            if (factor,) in dimensions:
                operands[port] = self.part(operands[port], dimensions.index((factor,)), rows)
        for port, _ in rule.accumulators if factor in rule.reduced and rows.start else ():
            neutral = neutral_element(rule.kinds[0] or Reduction.SUM, element_of(operands[port]))
            operands[port] = self.value(arith.ConstantOp(splat(neutral, operands[port].type)))  # pyright: ignore[reportArgumentType]
        copy = self.add(clone(op))
        copy.operands = operands
        sizes = zip(shape_of(op.results[0]), rule.results[0], strict=True)
        shape = tuple(len(rows) if own == (factor,) else size for size, own in sizes)
        type_ = with_shape(op.results[0].type, shape)
        return Rewriter.replace_value_with_new_type(copy.results[0], type_)


class Concatenations:
    """Follows those whose pieces may lie on several stages. Show it the ops in program order."""

    def __init__(self, anchors: Anchors) -> None:
        self.anchors = anchors
        self.cuts: dict[SSAValue, _Cuts] = {}

    def take_apart(self, op: Operation) -> bool:
        """Returns whether it has replaced `op`."""
        follows = bool(self.cuts) and any(value in self.cuts for value in op.operands)
        if not (follows or "concat" in op.name) or MANUAL in op.attributes or not op.results:
            return False
        values = (*op.operands, *op.results)
        if is_dynamic(values) or any(0 in shape_of(value) for value in values):
            return False
        description = describe(op)
        if isinstance(description, Concat):
            self._note_concatenation(op, description.dimension)
            return False
        build = _PartBuilder(self.cuts, op)
        if isinstance(description, Slice):
            result = self._slice(build, op, description)
        elif isinstance(description, Reshape):
            result = self._note_reshape(op.operands[0], op.results[0])
        else:
            result = self._follow(build, op) if follows else None
        if result is not None:
            Rewriter.inline_block(build.block, InsertPoint.before(op))
            Rewriter.replace_op(op, [], [result])
        return result is not None

    def _note_concatenation(self, op: Operation, d: int) -> None:
        bounds = {0}
        depth = 0
        for piece in op.operands:
            start = max(bounds)
            if (own := self.cuts.get(piece)) and own.dimension == d:
                bounds.update(start + bound for bound in own.bounds)
                depth = max(depth, own.depth + 1)
            bounds.add(start + static_shape(piece)[d])
        if depth or self.anchors.may_lie_apart(op.operands):
            self._note(op.results[0], _Cuts(d, frozenset(bounds), depth))

    def _note(self, value: SSAValue, cuts: _Cuts) -> None:
        if cuts.depth <= _LONGEST_CHAIN:
            self.cuts[value] = cuts

    def _note_reshape(self, source: SSAValue, result: SSAValue) -> None:
        if (own := self.cuts.get(source)) and own.dimension == 0 and shape_of(result):
            bounds = [_reshaped_row(bound, source, result) for bound in own.bounds]
            if None not in bounds:
                self._note(result, _Cuts(0, frozenset(b or 0 for b in bounds), own.depth + 1))

    def _slice(self, build: _PartBuilder, op: Operation, description: Slice) -> SSAValue | None:
        source = op.operands[0]
        own = self.cuts.get(source)
        numbers = [number for each in description.ranges for number in each]
        if own is None or not all(isinstance(number, int) for number in numbers):
            return None
        windows = {}
        for d, (start, size, stride) in enumerate(description.ranges):
            assert isinstance(start, int) and isinstance(size, int)
            if stride != 1 or not 0 <= start < start + size <= static_shape(source)[d]:
                return None
            windows[d] = start, size
        start, size = windows.pop(own.dimension)
        if any(start < bound < start + size for bound in own.bounds):
            return None
        part = build.part(source, own.dimension, range(start, start + size))
        return build.reshape(build.slice(part, windows), static_shape(op.results[0]))

    def _follow(self, build: _PartBuilder, op: Operation) -> SSAValue | None:
        """The result, if `op` reduces along the cut dimension."""
        if (rule := rule_for_any_size(op)) is None or not is_tensor(result := op.results[0]):
            return None
        ports = zip(op.operands, rule.operands, strict=False)
        cut = [(own[c.dimension], c) for value, own in ports if (c := self.cuts.get(value))]
        if len({factors for factors, _ in cut}) != 1 or not cut[0][0]:
            return None
        (factor,) = cut[0][0]
        if rule.heavy and (len(cut) < 2 or factor not in rule.reduced):
            return None  # A matmul with a weight runs whole, on that weight's stage.
        bounds = frozenset[int]().union(*(cuts.bounds for _, cuts in cut))
        if (factor,) in rule.results[0]:
            depth = 1 + max(cuts.depth for _, cuts in cut)
            self._note(result, _Cuts(rule.results[0].index((factor,)), bounds, depth))
            return None
        kind = rule.kinds[0] if factor in rule.reduced else None
        if (combiner := _combiner(kind, result)) is None:
            return None
        terms = [build.copy_for(op, rule, factor, range(*own)) for own in pairwise(sorted(bounds))]
        return reduce(lambda a, b: build.value(combiner(a, b)), terms)  # pyright: ignore[reportCallIssue]
