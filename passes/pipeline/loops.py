"""The one form of a loop that spans stages: an `scf.for` that counts from 0 in steps of 1."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects import scf, tensor
from xdsl.dialects.builtin import IndexType, IntegerType, LocationAttr, Signedness
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.trips import progression, trip_count
from mesh_dialect.descriptions.control import loop_of
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.ir.types import element_of
from mesh_dialect.passes.support.carries import initial_values, without_unchanged_carries
from mesh_dialect.rules.local.scalars import INDEX, Index, ScalarBuilder

FIRST_CARRY = 3
"""Among the operands of an `scf.for`."""


class Carry(NamedTuple):
    initial: SSAValue
    argument: BlockArgument
    yielded: SSAValue
    result: SSAValue


def end_of(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def carries_of(loop: scf.ForOp) -> list[Carry]:
    body = loop.body.block
    return [*map(Carry, loop.iter_args, body.args[1:], end_of(body).operands, loop.results)]


def trips_from_zero(loop: scf.ForOp) -> int | None:
    """None unless it has this form, in which the counter is the number of the trip."""
    start = constant_number(loop.lb)
    step = constant_number(loop.step)
    return trip_count(loop) if (start, step, loop.lb.type) == (0, 1, INDEX) else None


def builder_at(location: LocationAttr, block: Block | None = None) -> ScalarBuilder:
    build = ScalarBuilder(block or Block())
    build.location = location
    return build


def append_loop(
    build: ScalarBuilder, trips: range, initial: Sequence[SSAValue], body: Block
) -> scf.ForOp:
    bounds = [*map(build.index, (trips.start, trips.stop, 1))]
    return build.add(scf.ForOp(bounds[0], bounds[1], bounds[2], initial, body))


def keeps_types(loop: Operation) -> bool:
    """In StableHLO, a carried value may gain or lose a `?` on its way."""
    types = [value.type for value in initial_values(loop)]
    arguments = loop.regions[0].block.arg_types
    yielded = end_of(loop.regions[-1].block).operand_types
    return types == list(yielded) == list(arguments[len(arguments) - len(types) :])


def counters_of(loop: Operation) -> Iterator[tuple[int, tuple[int, int]]]:
    for i, value in enumerate(initial_values(loop)):
        element = element_of(value)
        is_signless = isinstance(element, IndexType) or (
            isinstance(element, IntegerType) and element.signedness.data == Signedness.SIGNLESS
        )
        if is_signless and (found := progression(loop, i)):
            yield i, found


def counter_at(
    build: ScalarBuilder, trip: Index, start: Index, step: Index, type_: Attribute
) -> SSAValue:
    number = build.plus(start, build.times(trip, step))
    scalar = build.index_cast(number, element_of(type_))
    if scalar.type == type_:
        return scalar
    return build.value(tensor.FromElementsOp.create(operands=[scalar], result_types=[type_]))


def _copy_into(target: Block, source: Block, arguments: Sequence[SSAValue]) -> list[SSAValue]:
    """Returns what `source` yields."""
    values: dict[SSAValue, SSAValue] = dict(zip(source.args, arguments, strict=True))
    *ops, end = source.ops
    target.add_ops(op.clone(values) for op in ops)
    return [values.get(value, value) for value in end.operands]


def count_from_zero(loop: Operation, trips: int) -> scf.ForOp:
    """Replaces `loop`. Its counters are computed from the trip's number, which every stage has."""
    form = loop_of(loop)
    initial = initial_values(loop)
    counters = dict(counters_of(loop))
    assert form is not None
    body = Block(arg_types=[INDEX, *(value.type for value in initial)])
    inside = builder_at(loop.location, body)
    outside = builder_at(loop.location)
    old_arguments = loop.regions[0].block.args[form.is_counted :]
    for new, old in zip(body.args[1:], old_arguments, strict=True):
        new.name_hint = old.name_hint

    def counted(build: ScalarBuilder, trip: Index, values: Sequence[SSAValue]) -> list[SSAValue]:
        values = [
            counter_at(build, trip, *counters[i], value.type) if i in counters else value
            for i, value in enumerate(values)
        ]
        if form.forwards:
            return _copy_into(build.block, loop.regions[0].block, values)[1:]
        return values

    arguments = counted(inside, body.args[0], body.args[1:])
    if form.is_counted:
        start, step = (
            inside.index_cast(bound) if (known := constant_number(bound)) is None else int(known)
            for bound in (loop.operands[0], loop.operands[2])
        )
        arguments.insert(0, counter_at(inside, body.args[0], start, step, loop.operands[0].type))
    yielded = _copy_into(body, loop.regions[-1].block, arguments)
    inside.add(
        scf.YieldOp(*(body.args[1 + i] if i in counters else v for i, v in enumerate(yielded)))
    )
    new = append_loop(outside, range(trips), initial, body)
    results = counted(outside, trips, new.results)
    Rewriter.inline_block(outside.block, InsertPoint.before(loop))
    Rewriter.replace_op(loop, [], results)
    return without_unchanged_carries(new)
