"""Recomputation between two loops, as in the gradient of a scan over layers.

The forward loop writes a row of some stacks in each trip, and the backward loop reads them. After
the rewrite it stacks less, and the backward loop makes the other rows from that.
"""

from typing import NamedTuple

from xdsl.dialects.builtin import BoolAttr
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind, erase_unused
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.descriptions.control import RECOMPUTES
from mesh_dialect.descriptions.movement import Broadcast, Reshape, Slice, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.types import element_of, is_dynamic, is_tensor, shape_of
from mesh_dialect.passes.recipe.building import ProgramBuilder
from mesh_dialect.passes.recipe.rows import Numbers, counted_values, row_index
from mesh_dialect.passes.recipe.saving import Arithmetic, copies_of, ops_behind, ops_to_repeat
from mesh_dialect.passes.support.carries import (
    carried_arguments,
    with_carries,
    without_unchanged_carries,
)
from mesh_dialect.rules.local.tensors import static_shape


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
    written = row_index(op, update.ranges, argument, piece)
    reads = []
    for use in forward.results[number].uses:
        reader = use.operation
        cut = describe(reader)
        if reader.parent is not reading or not isinstance(cut, Slice) or use.index:
            return None
        index = row_index(reader, cut.ranges, argument, reader.results[0])
        if index is None:
            return None
        reads.append(_Access(reader, index))
    if written is None or not reads:
        return None
    return _Stack(number, _unwrapped(piece), _Access(op, written), reads)


def _stacks_in_step(
    forward: Operation, backward: Operation, counted: dict[SSAValue, Numbers]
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
    counted = counted_values(forward) | counted_values(backward)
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
    backward.attributes[RECOMPUTES] = BoolAttr.from_bool(True)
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
