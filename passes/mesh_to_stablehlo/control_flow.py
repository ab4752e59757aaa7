"""scf, cf and calls."""

from collections.abc import Sequence

from xdsl.dialects.builtin import i32
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, Region, SSAValue

from mesh_dialect.diagnostics import warn
from mesh_dialect.dialects.properties import data_of, ints
from mesh_dialect.dialects.stablehlo.ops import make_op
from mesh_dialect.passes.mesh_to_stablehlo.builder import known
from mesh_dialect.passes.mesh_to_stablehlo.converter import (
    Converter,
    Values,
    attributes_for_xla,
    lowers,
)
from mesh_dialect.passes.mesh_to_stablehlo.recomputation import held_back


def _refuse_in_scalar_body(b: Converter) -> None:
    if b.is_vectorized:
        raise ValueError("it stands in a scalar body")


def _inline(b: Converter, region: Region, arguments: Values = ()) -> Values:
    if len(region.blocks) > 1:
        raise ValueError("a region has several blocks")
    return b.lower_block(region.block, arguments) if region.blocks else ()


def _branch(b: Converter, name: str, selector: SSAValue, regions: Sequence[Region]) -> Values:
    branches = [b.region((), lambda region=region: _inline(b, region)) for region in regions]
    yielded = {branch.block.last_op.operand_types for branch in branches if branch.block.last_op}
    if len(yielded) > 1:
        raise ValueError("its branches give different shapes")
    return b.add(make_op(name, [selector], yielded.pop(), branches))


@lowers("scf.if")
def _if(b: Converter, op: Operation, condition: SSAValue) -> Values:
    if not b.is_vectorized:
        if taken := known(condition):
            return _inline(b, op.regions[1 - taken[0]])
        return _branch(b, "stablehlo.if", condition, op.regions)
    # No StableHLO op traps, so every element may take both ways.
    sides = zip(_inline(b, op.regions[0]), _inline(b, op.regions[1]), strict=True)
    return [b.select(condition, on_true, on_false) for on_true, on_false in sides]


@lowers("scf.index_switch")
def _index_switch(b: Converter, op: Operation, value: SSAValue) -> Values:
    _refuse_in_scalar_body(b)
    default, *regions = op.regions
    chosen = b.constant(len(regions), i32)
    for number, case in enumerate(ints(op, "cases")):
        chosen = b.select(b.compare("EQ", value, case), number, chosen)
    return _branch(b, "stablehlo.case", chosen, [*regions, default])


@lowers("scf.execute_region")
def _execute_region(b: Converter, op: Operation) -> Values:
    return _inline(b, op.regions[0])


def _same_shapes(after: Values, before: Values) -> Values:
    if [value.type for value in after] != [value.type for value in before]:
        raise ValueError("a carried value changes its shape")
    return after


@lowers("scf.for")
def _for(b: Converter, op: Operation, start: SSAValue, *rest: SSAValue) -> Values:
    _refuse_in_scalar_body(b)
    stop, step, *initial = rest

    def body(*state: SSAValue) -> Values:
        carried = _same_shapes(_inline(b, op.regions[0], state), state[1:])
        return [b.apply("add", state[0], step), *carried]

    first = start, *held_back(b, op, initial)
    return b.loop(first, lambda count, *_: b.compare("LT", count, stop), body)[1:]


@lowers("scf.while")
def _while(b: Converter, op: Operation, *initial: SSAValue) -> Values:
    """StableHLO's condition passes nothing on, so ours runs ahead of the loop and at its end."""
    _refuse_in_scalar_body(b)
    before, after = op.regions

    def body(*state: SSAValue) -> Values:
        return _same_shapes(_inline(b, before, _inline(b, after, state[1:])), state)

    return b.loop(_inline(b, before, initial), lambda goes_on, *_: goes_on, body)[1:]


@lowers("cf.assert")
def _assert(b: Converter, op: Operation, condition: SSAValue) -> Values:
    verdict = known(condition)
    if verdict == [0] and isinstance(op.parent_op(), FuncOp):
        raise ValueError(f"it always fails: {data_of(op, 'msg')}")
    if verdict != [1]:
        warn("XLA has no assertions, so this one is left out", op)
    return ()


@lowers("func.call", "stablehlo.composite")
def _call(b: Converter, op: Operation, *operands: SSAValue) -> Values:
    _refuse_in_scalar_body(b)
    call = b.make_call(op, operands)
    call.attributes.update(attributes_for_xla(op))
    return b.add(call)


@lowers("mesh.shard", "sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier")
def _annotation(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    """Reached only when a whole program is run on one device."""
    return value
