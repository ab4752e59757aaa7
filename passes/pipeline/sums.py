"""Giving each stage an accumulator of its own, so that only the totals cross.

The gradient of a shared weight is such a sum. This reorders additions, as partitioning may.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from xdsl.dialects import arith, scf
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.descriptions.movement import Broadcast, Reshape, Transpose
from mesh_dialect.descriptions.registry import applies, describe
from mesh_dialect.dialects.dense import splat
from mesh_dialect.dialects.elements import is_float
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.ir.manual import MANUAL
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.types import element_of, is_dynamic, is_tensor
from mesh_dialect.passes.pipeline.layout import Layout
from mesh_dialect.passes.pipeline.loops import Carry, builder_at, carries_of, end_of, with_carries
from mesh_dialect.rules.local.scalars import neutral_element
from mesh_dialect.runtime.constants import Evaluator
from mesh_dialect.sharding.reduction import Reduction

_DEEPEST_SUM = 200


class Accumulator(NamedTuple):
    argument: BlockArgument
    addition: Operation
    """Adds one term to it, at the end of each trip."""
    total: Operation | None
    """Adds it to the accumulators before it, after the loop."""


class _Term(NamedTuple):
    value: SSAValue
    then: tuple[tuple[Operation, int], ...] = ()
    """The linear ops that it passes through, each with the operand that it is."""


def _is_addition(op: Operation) -> bool:
    types = {value.type for value in (*op.operands, *op.results)}
    return applies(op, "add") and len(op.operands) == 2 and len(types) == 1


def _single_number(value: SSAValue, constants: Evaluator) -> float | None:
    """The constant that fills `value`, which may be too large to evaluate."""
    while isinstance(value := unannotated(value), OpResult):
        if not isinstance(describe(value.op), Broadcast):
            break
        value = value.op.operands[0]
    if (number := constant_number(value)) is not None:
        return float(number)
    array = constants.of(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def _linear_operand(op: Operation, constants: Evaluator) -> int | None:
    """A term may be moved, or scaled by a constant that cannot enlarge it."""
    if isinstance(describe(op), Transpose | Reshape):
        return 0
    if not applies(op, "multiply", "divide") or not is_float(element_of(op.results[0])):
        return None
    divides = applies(op, "divide")
    for port in (0,) if divides else (0, 1):
        factor = _single_number(op.operands[1 - port], constants)
        shrinks = factor is not None and (1 <= factor < inf if divides else 0 < factor <= 1)
        if shrinks and op.operands[port].type == op.results[0].type:
            return port
    return None


def _terms(term: _Term, loop: scf.ForOp, constants: Evaluator, depth: int = 0) -> list[_Term]:
    value = term.value
    if not isinstance(value, OpResult) or not value.has_one_use() or depth > _DEEPEST_SUM:
        return [term]
    if (op := value.op).parent is not loop.body.block or MANUAL in op.attributes:
        return [term]
    if _is_addition(op):
        parts = [term._replace(value=operand) for operand in op.operands]
    elif (port := _linear_operand(op, constants)) is not None:
        parts = [_Term(op.operands[port], ((op, port), *term.then))]
    else:
        return [term]
    found = [each for part in parts for each in _terms(part, loop, constants, depth + 1)]
    return found if len(found) > 1 else [term]


def _added_terms(carry: Carry, loop: scf.ForOp, constants: Evaluator) -> list[_Term]:
    """Nothing unless the carry is only added to."""
    if not carry.argument.has_one_use() or is_dynamic([carry.argument]):
        return []
    terms, own = _terms(_Term(carry.yielded), loop, constants), _Term(carry.argument)
    is_sum = own in terms and _is_addition(carry.yielded.owner)  # pyright: ignore[reportArgumentType]
    return [term for term in terms if term != own] if is_sum else []


def _like(op: Operation, operands: dict[int, SSAValue], place: InsertPoint) -> Operation:
    Rewriter.insert_op(new := op.clone(), place)
    for port, value in operands.items():
        new.operands[port] = value
    return new


def _zero_before(loop: Operation, like: SSAValue) -> SSAValue:
    build, element = builder_at(loop.location), element_of(like)
    number = neutral_element(Reduction.SUM, element)
    if is_tensor(like):
        zero = build.value(arith.ConstantOp(splat(number, like.type)))  # pyright: ignore[reportArgumentType]
    else:
        zero = build.scalar(number, element)
    Rewriter.inline_block(build.block, InsertPoint.before(loop))
    return zero


def _split(loop: scf.ForOp) -> Iterator[list[Accumulator]]:
    body, constants = loop.body.block, Evaluator()
    end, zeros, sums = end_of(body), [], []
    for number, carry in enumerate(carries_of(loop)):
        if len(terms := _added_terms(carry, loop, constants)) < 2:
            continue
        model, parts = carry.yielded.owner, []
        assert isinstance(model, Operation)
        for value, then in terms:
            for op, port in then:
                value = _like(op, {port: value}, InsertPoint.before(end)).results[0]
            argument = body.insert_arg(value.type, len(body.args)) if parts else carry.argument
            addition = _like(model, {0: argument, 1: value}, InsertPoint.before(end))
            if parts:
                end.operands = [*end.operands, addition.results[0]]
                zeros.append(_zero_before(loop, value))
            else:
                end.operands[number] = addition.results[0]
            parts.append(Accumulator(argument, addition, None))
        sums.append(parts)
    if not sums:
        return
    loop = with_carries(loop, range(len(loop.results)), zeros)
    after = InsertPoint.after(loop)
    for parts in sums:
        first = total = loop.results[parts[0].argument.index - 1]
        uses = list(first.uses)
        for i, part in enumerate(parts[1:], 1):
            op = _like(part.addition, {0: total, 1: loop.results[part.argument.index - 1]}, after)
            parts[i], total = part._replace(total=op), op.results[0]
        for use in uses:
            use.operation.operands[use.index] = total
        yield parts


def split_sums(layout: Layout) -> list[list[Accumulator]]:
    """Each term of a sum gets its own accumulator, since its stage is not known yet."""
    sums = [parts for loop in layout.loops() for parts in _split(loop)]
    if sums:
        erase_dead_ops(layout.function)
    return sums


def join_sums(layout: Layout, sums: list[list[Accumulator]]) -> None:
    """The accumulators that ended up on one stage become one again."""
    for parts in sums:
        first_on: dict[int, BlockArgument] = {}
        for argument, addition, total in parts:
            first = first_on.setdefault(layout.stage[argument], argument)
            if first is argument or total is None:
                continue
            end = end_of(argument.block)
            addition.operands[0] = end.operands[first.index - 1]
            end.operands[first.index - 1] = addition.results[0]
            end.operands[argument.index - 1] = argument
            Rewriter.replace_op(total, [], total.operands[:1])
    for op in layout.function.walk() if sums else ():
        if op in layout.cheap:
            layout.make_cheap(op)
