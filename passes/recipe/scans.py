"""Recomputation between two loops, as in the gradient of a scan over layers.

The forward loop writes a row of some stacks in each trip, and the backward loop reads them. After
the rewrite it stacks less, and the backward loop makes the other rows from that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.counters import evaluate
from mesh_dialect.analysis.dead_code import erase_behind, erase_unused
from mesh_dialect.analysis.trips import progression, trip_count
from mesh_dialect.descriptions.base import FromOperand
from mesh_dialect.descriptions.control import loop_of
from mesh_dialect.descriptions.movement import Broadcast, Range, Reshape, Slice, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.types import element_of, is_dynamic, is_tensor, shape_of
from mesh_dialect.passes.recipe.building import ProgramBuilder
from mesh_dialect.passes.recipe.saving import Arithmetic, copies_of, ops_behind, ops_to_repeat
from mesh_dialect.passes.support.carries import (
    carried_arguments,
    with_carries,
    without_unchanged_carries,
)
from mesh_dialect.rules.local.tensors import static_shape

_MOST_TRIPS = 4096
_Numbers = tuple[int, ...]
"""One for each trip."""


def is_scan(op: Operation) -> bool:
    form = loop_of(op)
    if form is None or form.forwards or is_dynamic([*op.operands, *op.results]):
        return False
    return 1 < (trip_count(op) or 0) <= _MOST_TRIPS


def _counted_values(loop: Operation) -> dict[SSAValue, _Numbers]:
    """The integers of its body that follow from the trip's number."""
    trips = range(trip_count(loop) or 0)
    body = loop.regions[-1].block
    counters = {own: progression(loop, i) for i, own in enumerate(carried_arguments(loop))}
    if len(counters) < len(body.args):
        start, step = (constant_number(loop.operands[i]) for i in (0, 2))
        is_known = isinstance(start, int) and isinstance(step, int)
        counters[body.args[0]] = (start, step) if is_known else None  # pyright: ignore[reportArgumentType]
    known = {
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


def _row_index(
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


class _Access(NamedTuple):
    op: Operation
    row_number: SSAValue


class _Stack(NamedTuple):
    number: int
    """Among the carries of the forward loop."""
    row: SSAValue
    write: _Access
    reads: list[_Access]


def _unwrapped(piece: SSAValue) -> SSAValue:
    """Without the op that only adds a dimension of size 1."""
    if not isinstance(piece, OpResult) or not piece.op.operands:
        return piece
    source = piece.op.operands[0]
    description = describe(piece.op)
    in_order = isinstance(description, Broadcast) and description.places == tuple(
        range(1, len(shape_of(piece)))
    )
    adds_one = is_tensor(source) and shape_of(piece) == (1, *shape_of(source))
    return source if adds_one and (in_order or isinstance(description, Reshape)) else piece


def _stack_at(forward: Operation, number: int, reading: Block) -> _Stack | None:
    """If each trip only writes a row of that carry, and only ops of `reading` take rows of it."""
    argument = carried_arguments(forward)[number]
    yielded = terminator_of(forward.regions[-1]).operands[number]
    tested = forward.regions[0].block.args[number] if len(forward.regions) > 1 else None
    if not (isinstance(yielded, OpResult) and yielded.has_one_use() and argument.has_one_use()):
        return None
    op = yielded.op
    update = describe(op)
    if not isinstance(update, Update) or op.operands[update.into] is not argument:
        return None
    if not update.ranges or (tested and tested.first_use):
        return None
    piece = op.operands[update.piece]
    written = _row_index(op, update.ranges, argument, piece)
    reads = []
    for use in forward.results[number].uses:
        reader = use.operation
        cut = describe(reader)
        if reader.parent is not reading or not isinstance(cut, Slice) or use.index:
            return None
        index = _row_index(reader, cut.ranges, argument, reader.results[0])
        if index is None:
            return None
        reads.append(_Access(reader, index))
    if written is None or not reads:
        return None
    return _Stack(number, _unwrapped(piece), _Access(op, written), reads)


def _stacks_in_step(
    forward: Operation, backward: Operation, counted: dict[SSAValue, _Numbers]
) -> list[_Stack]:
    """Those whose rows are all written once, and are written and read in the same order."""
    rows = list(range(trip_count(forward) or 0))
    by_order: dict[tuple[object, ...], list[_Stack]] = {}
    for number, result in enumerate(forward.results):
        stack = _stack_at(forward, number, backward.regions[-1].block)
        if stack is None or shape_of(result)[0] != len(rows):
            continue
        written = counted.get(stack.write.row_number, ())
        read, *others = {counted.get(own.row_number) for own in stack.reads}
        if sorted(written) == rows and read and not others and set(read) <= set(rows):
            by_order.setdefault((written, read), []).append(stack)
    return max(by_order.values(), key=len, default=[])


def _replace_read(build: ProgramBuilder, read: Operation, row: SSAValue) -> None:
    (piece,) = read.results
    for user in [use.operation for use in piece.uses]:
        if isinstance(describe(user), Reshape) and user.results[0].type == row.type:
            Rewriter.replace_op(user, [], [row])
    if piece.first_use:
        with build.before(read):
            piece.replace_all_uses_with(build.reshape(row, static_shape(piece)))
    erase_unused([read], lambda op: op is read or not op.operands)


def recompute_between(
    forward: Operation,
    backward: Operation,
    build: ProgramBuilder,
    arithmetic: Arithmetic,
    is_selective: bool,
) -> Operation:
    """Returns the loop that stands for `forward`. Neither loop may have unchanged carries."""
    counted = _counted_values(forward) | _counted_values(backward)
    stacks = _stacks_in_step(forward, backward, counted)
    if not stacks:
        return forward
    body = forward.regions[-1].block
    written = stacks[0].write.row_number
    places = {op: place for place, op in enumerate(ops_of(backward.regions[-1].block))}
    first_read = min((own for s in stacks for own in s.reads), key=lambda own: places[own.op])
    read = first_read.row_number
    # The row's number need not be saved, since the backward loop has it.
    values = {
        value: read
        for value, numbers in counted.items()
        if numbers == counted[written] and value.type == read.type and _is_in(value, body)
    }

    def takes_memory(value: SSAValue) -> bool:
        return _is_in(value, body) and value not in values

    ops = [op for op in ops_of(body)[:-1] if arithmetic.repeats_exactly(op)]
    rows = list(dict.fromkeys(stack.row for stack in stacks))
    worth = arithmetic.worth_of_a_byte(ops, is_selective)
    repeated = ops_to_repeat(ops, set(rows), takes_memory, arithmetic, worth)
    again, roots = ops_behind(rows, repeated, values)
    saved = [*filter(takes_memory, roots)]
    if not again or not all(map(is_tensor, saved)) or is_dynamic(saved):
        return forward

    trips = trip_count(forward) or 0
    for value in saved:
        with build.before(forward):
            empty = build.filled(0, [trips, *static_shape(value)], element_of(value))
        so_far = body.insert_arg(empty.type, len(body.args))
        end = terminator_of(forward.regions[-1])
        with build.before(end):
            end.operands = [*end.operands, build.with_row(so_far, written, value)]
        forward = with_carries(forward, range(len(forward.results)), [empty])
        with build.before(first_read.op):
            values[value] = build.row(forward.results[-1], read)
    Rewriter.insert_op(copies_of(again, values), InsertPoint.before(first_read.op))
    end = terminator_of(forward.regions[-1])
    unused = []
    for stack in stacks:
        for own in stack.reads:
            _replace_read(build, own.op, values.get(stack.row, stack.row))
        end.operands[stack.number] = carried_arguments(forward)[stack.number]
        unused.append(forward.operands[stack.number - len(forward.results)])
    erase_behind([stack.write.op.results[0] for stack in stacks], body)
    forward = without_unchanged_carries(forward)
    erase_behind(unused)
    return forward


def _is_in(value: SSAValue, block: Block) -> bool:
    return value.owner is block or (isinstance(value, OpResult) and value.op.parent is block)
