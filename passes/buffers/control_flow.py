"""Loops and branches pass on the contents of each buffer that they write to."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects import arith, scf
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.passes.buffers.escapes import rotation_of
from mesh_dialect.passes.buffers.handles import Buffer, Either, Handle, whole
from mesh_dialect.passes.buffers.promotion_state import Promotion, rebuilt
from mesh_dialect.rules.local.scalars import Index, ScalarBuilder

Contents = dict[Buffer, SSAValue]


class _Place(NamedTuple):
    """One of those among which a loop passes its buffers round."""

    name: Buffer
    """Stands, inside the loop, for whichever buffer is here in a trip."""
    first: Buffer
    successor: int
    """The place whose buffer is here in the next trip."""


class _Visit(NamedTuple):
    block: Block
    before: Contents
    after: Contents


def pass_contents_through(
    state: Promotion, op: Operation, rewrite_block: Callable[[Block], None]
) -> None:
    is_loop = op.name in ("scf.for", "scf.while")
    outer = state.memory.contents
    places = _name_carried_buffers(state, op)
    visible = dict(outer)
    for place in places.values():
        visible[place.name] = visible.pop(place.first)

    visits = []
    for region in op.regions:
        if not region.blocks:
            region.add_block(Block([scf.YieldOp()]))
        before = dict(visible)
        for buffer, value in visible.items() if is_loop else ():
            before[buffer] = region.block.insert_arg(value.type, len(region.block.args))
        state.memory.contents = dict(before)
        rewrite_block(region.block)
        visits.append(_Visit(region.block, before, state.memory.contents))
    state.memory.contents = outer

    successors = {place.name: places[place.successor].name for place in places.values()}
    changed = [
        buffer
        for buffer in visible
        if buffer in successors or any(v.before[buffer] is not v.after[buffer] for v in visits)
    ]
    for block, before, after in visits:
        end = block.last_op
        assert end is not None
        own = [value for value in end.operands if value not in state.handles]
        end.operands = [*own, *(after[successors.get(buffer, buffer)] for buffer in changed)]
        for buffer, argument in reversed(before.items()) if is_loop else ():
            if buffer not in changed and isinstance(argument, BlockArgument):
                argument.replace_all_uses_with(visible[buffer])
                block.erase_arg(argument)

    kept = [result for result in op.results if result not in state.handles]
    if not changed and len(kept) == len(op.results):
        return
    kept = [result for result in kept if result.index not in places]
    starts = [visible[buffer] for buffer in changed]
    operands = [value for value in op.operands if value not in state.handles]
    types = [value.type for value in (*kept, *starts)]
    state.start_at(op)
    new = state.build.add(rebuilt(op, operands + starts * is_loop, types))
    for old, result in zip(kept, new.results, strict=False):
        old.replace_all_uses_with(result)
    last: Contents = dict(zip(changed, new.results[len(kept) :], strict=True))
    outer.update((buffer, value) for buffer, value in last.items() if buffer not in successors)
    if places:
        _undo_swaps(state, op, places, last)
    state.insert_before(op)
    state.old_ops.append(op)


def _name_carried_buffers(state: Promotion, op: Operation) -> dict[int, _Place]:
    """Returns the places whose buffers a loop swaps, by their number among what it carries."""
    if not isinstance(op, scf.ForOp) or not any(map(state.escapes.is_promoted, op.results)):
        return {}
    places: dict[int, _Place] = {}
    for number, successor in (rotation_of(op) or {}).items():
        argument = op.body.block.args[1 + number]
        given = state.handles[op.iter_args[number]]
        state.old_arguments.append(argument)
        if number == successor:
            state.handles[argument] = given
            state.handles[op.results[number]] = given
            continue
        first = whole(given)
        is_free = first in state.memory.contents and all(p.first != first for p in places.values())
        if not isinstance(first, Buffer) or not is_free:
            raise ValueError("the buffers that it swaps may alias; give it whole, distinct ones")
        places[number] = _Place(Buffer(), first, successor)
        state.handles[argument] = places[number].name
    return places


def _undo_swaps(
    state: Promotion, loop: Operation, places: dict[int, _Place], last: Contents
) -> None:
    """Which buffer ends in which place depends on the number of trips."""
    build = state.build
    # For each number of trips: in which place the buffer of each place was at first.
    orders = [{number: number for number in places}]
    while (order := {n: places[at].successor for n, at in orders[-1].items()}) != orders[0]:
        orders.append(order)
    phase = _trips_modulo(build, loop.operands[:3], len(orders))
    if isinstance(phase, int):
        orders = [orders[phase]]
    tests = [build.compare("eq", phase, count) for count in range(1, len(orders))]
    for number, place in places.items():
        holders = [next(n for n in places if order[n] == number) for order in orders]
        value = last[places[holders[0]].name]
        handle: Handle = places[orders[0][number]].first
        for test, order, holder in zip(tests, orders[1:], holders[1:], strict=True):
            value = build.select(test, last[places[holder].name], value)
            handle = Either(test, places[order[number]].first, handle)
        state.memory.write(place.first, value)
        state.handles[loop.results[number]] = handle


def _trips_modulo(build: ScalarBuilder, bounds: Sequence[SSAValue], period: int) -> Index:
    numbers = [constant_number(value) for value in bounds]
    if None not in numbers and numbers[2] > 0:
        return len(range(*map(int, numbers))) % period
    start, stop, step = map(build.index_cast, bounds)
    length = build.value(arith.MaxSIOp(build.index(build.minus(stop, start)), build.index(0)))
    trips = build.value(arith.CeilDivSIOp(length, step))
    return build.value(arith.RemUIOp(trips, build.index(period)))
