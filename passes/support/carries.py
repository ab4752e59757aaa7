"""Changing what a loop carries. An op cannot change its results, so the loop is built anew."""

from collections.abc import Sequence
from typing import TypeVar

from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.descriptions.control import LOOPS
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.ir.shard_op import unannotated

_Loop = TypeVar("_Loop", bound=Operation)


def initial_values(loop: Operation) -> Sequence[SSAValue]:
    count = len(loop.regions[0].block.args) - LOOPS[loop.name].is_counted
    return loop.operands[len(loop.operands) - count :]


def carried_arguments(loop: Operation) -> Sequence[BlockArgument]:
    """Those of the body, without a counter of the loop's own."""
    return loop.regions[-1].block.args[LOOPS[loop.name].is_counted :]


def rebuilt(loop: _Loop, initial: Sequence[SSAValue]) -> _Loop:
    """A loop with the regions of `loop`, whose body already takes and yields the new carries.

    A separate test gets their types. It must hand on its arguments, if it hands on anything.
    """
    form = LOOPS[loop.name]
    if not form.is_counted:
        test = loop.regions[0].block
        for argument, value in zip(test.args, initial, strict=False):
            if argument.type != value.type:
                Rewriter.replace_value_with_new_type(argument, value.type)
        for value in initial[len(test.args) :]:
            test.insert_arg(value.type, len(test.args))
        if form.forwards:
            end = terminator_of(loop.regions[0])
            end.operands = [end.operands[0], *test.args]
    bounds = loop.operands[:3] if form.is_counted else ()
    new = type(loop).create(
        operands=[*bounds, *initial],
        result_types=[value.type for value in initial],
        properties=loop.properties,
        attributes=loop.attributes,
        regions=[loop.detach_region(region) for region in list(loop.regions)],
    )
    new.location = loop.location
    return new


def with_carries(loop: _Loop, kept: Sequence[int], added: Sequence[SSAValue] = ()) -> _Loop:
    """Replaces `loop`. Nothing may read the carries that are not `kept`.

    `added` start new carries, whose arguments and yields the body has at its end already.
    """
    count = len(loop.results)
    initial = loop.operands[len(loop.operands) - count :]
    dropped = set(range(count)).difference(kept)
    end = terminator_of(loop.regions[-1])
    end.operands = [value for i, value in enumerate(end.operands) if i not in dropped]
    for block in (region.block for region in loop.regions):
        arguments = block.args[LOOPS[loop.name].is_counted :]
        for i in sorted(dropped, reverse=True):
            block.erase_arg(arguments[i])
    new = rebuilt(loop, [*(initial[i] for i in kept), *added])
    results = dict(zip(kept, new.results, strict=False))
    Rewriter.replace_op(loop, new, [results.get(i) for i in range(count)])
    return new


def without_unchanged_carries(loop: _Loop) -> _Loop:
    """Replaces `loop`. Whoever read what each trip only hands on reads it from outside."""
    yielded = terminator_of(loop.regions[-1]).operands
    arguments = carried_arguments(loop)
    kept = []
    for i, initial in enumerate(initial_values(loop)):
        if unannotated(yielded[i]) not in (arguments[i], initial):
            kept.append(i)
            continue
        tested = [region.block.args[i] for region in loop.regions[:-1]]
        for value in (*tested, arguments[i], loop.results[i]):
            value.replace_all_uses_with(initial)
    return loop if len(kept) == len(loop.results) else with_carries(loop, kept)
