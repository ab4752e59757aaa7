"""Branches and loops, from functions that emit their bodies."""

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Region, SSAValue

from mesh_dialect.rules.local.scalars import INDEX, Index, ScalarBuilder

Body = Callable[..., Sequence[SSAValue] | None]
"""Emits ops, and gives the values to yield."""


def _block(build: ScalarBuilder, body: Body, like: Sequence[SSAValue] = ()) -> Block:
    with build.inside(block := Block(arg_types=[value.type for value in like])):
        build.add(scf.YieldOp(*body(*block.args) or ()))
    return block


def when(
    build: ScalarBuilder, condition: SSAValue, then: Body, otherwise: Body | None = None
) -> Sequence[SSAValue]:
    first = _block(build, then)
    second = Region(_block(build, otherwise)) if otherwise else None
    assert first.last_op is not None
    types = first.last_op.operand_types
    return build.add(scf.IfOp(condition, types, Region(first), second)).results


def counted_loop(
    build: ScalarBuilder,
    start: Index,
    stop: Index,
    body: Body,
    carried: Sequence[SSAValue] = (),
    step: Index = 1,
) -> Sequence[SSAValue]:
    """`body` takes the counter, and then the carried values."""
    first, last, stride = map(build.index, (start, stop, step))
    block = _block(build, body, [first, *carried])
    return build.add(scf.ForOp(first, last, stride, carried, block)).results


def loop_while(
    build: ScalarBuilder,
    goes_on: Callable[[SSAValue], SSAValue],
    advance: Callable[[SSAValue], SSAValue],
    start: SSAValue,
) -> SSAValue:
    """Carries one index."""
    with build.inside(test := Block(arg_types=[INDEX])):
        build.add(scf.ConditionOp(goes_on(test.args[0]), *test.args))
    body = _block(build, lambda value: [advance(value)], [start])
    return build.value(scf.WhileOp([start], [INDEX], Region(test), Region(body)))
