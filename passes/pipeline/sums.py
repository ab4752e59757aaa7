"""Giving each stage an accumulator of its own, so that only the totals cross.

The gradient of a shared weight is such a sum. This reorders additions, as partitioning may.
Terms that cancel in the original grow apart here, so floats under 32 bits are summed in f32.
"""

from collections.abc import Callable, Container, Hashable, Iterator
from functools import partial
from typing import NamedTuple

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Attribute, BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.descriptions.movement import Reshape, Transpose
from mesh_dialect.descriptions.registry import applies, describe
from mesh_dialect.dialects.dense import splat
from mesh_dialect.dialects.elements import bit_width, is_float
from mesh_dialect.ir.manual import MANUAL
from mesh_dialect.ir.types import element_of, is_dynamic, is_tensor, shape_of, tensor_type
from mesh_dialect.passes.pipeline.guesses import Guess
from mesh_dialect.passes.pipeline.layout import Layout
from mesh_dialect.passes.pipeline.loops import (
    Carry,
    builder_at,
    carries_of,
    end_of,
)
from mesh_dialect.passes.pipeline.loss_scales import is_invariant, split_scale
from mesh_dialect.passes.support.carries import with_carries, without_unchanged_carries
from mesh_dialect.passes.support.linearity import scaled_operand
from mesh_dialect.rules.local.scalars import neutral_element
from mesh_dialect.runtime.constants import Evaluator
from mesh_dialect.sharding.reduction import Reduction

_DEEPEST_SUM = 200


class Accumulator(NamedTuple):
    argument: BlockArgument
    addition: Operation
    """Adds one term to it, at the end of each trip."""


class Sum(NamedTuple):
    accumulators: list[Accumulator]
    guess: Guess | None
    """If they are wider or scaled apart. On one stage, the original serves better."""


class _Term(NamedTuple):
    value: SSAValue
    then: tuple[tuple[Operation, int], ...] = ()
    """The linear ops that it passes through, each with the operand that it is."""


def _is_addition(op: Operation) -> bool:
    types = {value.type for value in (*op.operands, *op.results)}
    return applies(op, "add") and len(op.operands) == 2 and len(types) == 1


_LinearOperand = Callable[[Operation], int | None]


def _widens(op: Operation) -> bool:
    """To a float that holds each number of a narrower one, as in mixed precision."""
    if not applies(op, "convert"):
        return False
    narrow = element_of(op.operands[0])
    wide = element_of(op.results[0])
    return is_float(narrow) and wide in (f32, f64) and bit_width(narrow) < bit_width(wide)


def _linear_operand(constants: Evaluator, fast_math: bool, op: Operation) -> int | None:
    """A term may be moved or widened, or scaled as far as the rules on floats allow."""
    is_move = isinstance(describe(op), Transpose | Reshape) or _widens(op)
    return 0 if is_move else scaled_operand(op, constants, fast_math)


def _terms(term: _Term, loop: scf.ForOp, linear: _LinearOperand, depth: int = 0) -> list[_Term]:
    value = term.value
    if not isinstance(value, OpResult) or not value.has_one_use() or depth > _DEEPEST_SUM:
        return [term]
    if (op := value.op).parent is not loop.body.block or MANUAL in op.attributes:
        return [term]
    if _is_addition(op):
        parts = [term._replace(value=operand) for operand in op.operands]
    elif (port := linear(op)) is not None:
        parts = [_Term(op.operands[port], ((op, port), *term.then))]
    else:
        return [term]
    found = [each for part in parts for each in _terms(part, loop, linear, depth + 1)]
    return found if len(found) > 1 else [term]


def _added_terms(carry: Carry, loop: scf.ForOp, linear: _LinearOperand) -> list[_Term]:
    """Nothing unless the carry is only added to."""
    if not carry.argument.has_one_use() or is_dynamic([carry.argument]):
        return []
    terms = _terms(_Term(carry.yielded), loop, linear)
    own = _Term(carry.argument)
    is_sum = own in terms and _is_addition(carry.yielded.owner)  # pyright: ignore[reportArgumentType]
    return [term for term in terms if term != own] if is_sum else []


def _first_not_linear(value: SSAValue, linear: _LinearOperand) -> Operation | None:
    """The op behind `value`, past the linear ops that keep its type."""
    type_ = value.type
    while isinstance(value, OpResult) and value.type == type_:
        port = linear(value.op)
        if port is None:
            return value.op
        value = value.op.operands[port]
    return None


def _open_scale(carry: Carry, loop: scf.ForOp, linear: _LinearOperand) -> _LinearOperand | None:
    """If each trip adds a sum times a run-time number, lets the terms pass that. Returns how."""
    added = _added_terms(carry, loop, linear)
    if len(added) != 1 or added[0].then:
        return None
    op = _first_not_linear(added[0].value, linear)
    if op is None or len(op.operands) != 2:
        return None
    port = scaled_operand(op, Evaluator(), fast_math=True)
    if port is None:
        return None

    def with_scale(other: Operation) -> int | None:
        return port if other is op else linear(other)

    has_terms = len(_added_terms(carry, loop, with_scale)) > 1
    if not has_terms or not is_invariant(op.operands[1 - port], loop):
        return None
    split_scale(loop, carry, op, 1 - port)
    return with_scale


def _like(op: Operation, operands: dict[int, SSAValue], place: InsertPoint) -> Operation:
    Rewriter.insert_op(new := op.clone(), place)
    for port, value in operands.items():
        new.operands[port] = value
    return new


def _zero_before(loop: Operation, like: SSAValue) -> SSAValue:
    build = builder_at(loop.location)
    element = element_of(like)
    number = neutral_element(Reduction.SUM, element)
    if is_tensor(like):
        zero = build.value(arith.ConstantOp(splat(number, like.type)))  # pyright: ignore[reportArgumentType]
    else:
        zero = build.scalar(number, element)
    Rewriter.inline_block(build.block, InsertPoint.before(loop))
    return zero


def _converted(
    value: SSAValue, element: Attribute, like: Operation, place: InsertPoint
) -> SSAValue:
    if element_of(value) == element:
        return value
    type_ = tensor_type(shape_of(value), element) if is_tensor(value) else element
    op = (arith.ExtFOp if element == f32 else arith.TruncFOp)(value, type_)  # pyright: ignore[reportArgumentType]
    op.location = like.location
    Rewriter.insert_op(op, place)
    return op.result


def _add(model: Operation, left: SSAValue, right: SSAValue, place: InsertPoint) -> Operation:
    addition = _like(model, {0: left, 1: right}, place)
    if addition.results[0].type != left.type:
        Rewriter.replace_value_with_new_type(addition.results[0], left.type)
    return addition


class _Splitter:
    def __init__(self, loop: scf.ForOp) -> None:
        self.loop = loop
        self.body = loop.body.block
        self.end = end_of(self.body)
        self.initial: list[SSAValue] = []
        """Of the carries that it adds."""

    def split(self, carry: Carry, terms: list[_Term], element: Attribute) -> list[Accumulator]:
        """The first term keeps the old carry, unless that has another `element`."""
        model = carry.yielded.owner
        assert isinstance(model, Operation)
        last = InsertPoint.before(self.end)
        accumulators = []
        for value, then in terms:
            for op, port in then:
                value = _like(op, {port: value}, last).results[0]
            value = _converted(value, element, model, last)
            if accumulators:
                argument = self._add_carry(_zero_before(self.loop, value))
            elif value.type == carry.argument.type:
                argument = carry.argument
            else:
                self.end.operands[carry.argument.index - 1] = carry.argument
                first = _converted(carry.initial, element, model, InsertPoint.before(self.loop))
                argument = self._add_carry(first)
            addition = _add(model, argument, value, last)
            self.end.operands[argument.index - 1] = addition.results[0]
            accumulators.append(Accumulator(argument, addition))
        return accumulators

    def _add_carry(self, initial: SSAValue) -> BlockArgument:
        argument = self.body.insert_arg(initial.type, len(self.body.args))
        self.end.operands = [*self.end.operands, argument]
        self.initial.append(initial)
        return argument


def _result_of(argument: BlockArgument) -> SSAValue:
    loop = argument.block.parent_op()
    assert loop is not None
    return loop.results[argument.index - 1]


def _split(loop: scf.ForOp, needless: Container[Hashable], fast_math: bool) -> Iterator[Sum]:
    linear = partial(_linear_operand, Evaluator(), fast_math)
    splitter = _Splitter(loop)
    sums: dict[BlockArgument, Sum] = {}
    for carry in carries_of(loop):
        key = loop.location, carry.argument.index, carry.argument.type
        if key in needless:
            continue
        with_scale = _open_scale(carry, loop, linear)
        if with_scale:  # It now starts from zero.
            carry = carries_of(loop)[carry.argument.index - 1]
        terms = _added_terms(carry, loop, with_scale or linear)
        if len(terms) < 2:
            continue
        element = element_of(carry.argument)
        is_narrow = is_float(element) and bit_width(element) < bit_width(f32)
        accumulators = splitter.split(carry, terms, f32 if is_narrow else element)
        is_guess = is_narrow or with_scale
        guess = Guess(key, [each.argument for each in accumulators]) if is_guess else None
        sums[carry.argument] = Sum(accumulators, guess)
    if not sums:
        return
    after = InsertPoint.after(with_carries(loop, range(len(loop.results)), splitter.initial))
    for original, own in sums.items():
        uses = list(_result_of(original).uses)
        first, *others = own.accumulators
        total = _result_of(first.argument)
        for argument, addition in others:
            total = _add(addition, total, _result_of(argument), after).results[0]
        total = _converted(total, element_of(original), first.addition, after)
        for use in uses:
            use.operation.operands[use.index] = total
        yield own


def split_sums(layout: Layout, needless: Container[Hashable], fast_math: bool) -> list[Sum]:
    """Each term of a sum gets its own accumulator, since its stage is not known yet.

    The totals of an inner loop may be terms of an outer one, so those come first.
    """
    sums = [own for loop in layout.loops() for own in _split(loop, needless, fast_math)]
    if sums:
        erase_dead_ops(layout.function)
        for loop in layout.loops():
            without_unchanged_carries(loop)
    return sums


def _drop_term(zero: SSAValue, layout: Layout) -> None:
    """Takes a value that has become zero out of the sum that it is a term of."""
    for op in [use.operation for use in zero.uses]:
        if not _is_addition(op):  # It is linear.
            _drop_term(op.results[0], layout)
            Rewriter.erase_op(op)
            continue
        (rest,) = (value for value in op.operands if value is not zero)
        Rewriter.replace_op(op, [], [rest])
        if not isinstance(rest, BlockArgument) or rest.block not in layout.trips:
            continue
        if end_of(rest.block).operands[rest.index - 1] is rest:
            _drop_term(_result_of(rest), layout)  # An outer accumulator has lost its only term.


def join_sums(layout: Layout, sums: list[Sum]) -> None:
    """The accumulators that ended up on one stage become one again."""
    for own in sums:
        first_on: dict[int, BlockArgument] = {}
        for argument, addition in own.accumulators:
            if addition.parent is None:
                continue
            first = first_on.setdefault(layout.stage[argument], argument)
            if first is argument:
                continue
            end = end_of(argument.block)
            addition.operands[0] = end.operands[first.index - 1]
            end.operands[first.index - 1] = addition.results[0]
            end.operands[argument.index - 1] = argument
            _drop_term(_result_of(argument), layout)
    if sums:
        layout.refresh_cheap_ops()
