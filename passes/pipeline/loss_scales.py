"""Letting the terms of a sum pass a scale that is known only at run time, such as a loss scale.

The scale `s` becomes two numbers, of which one is `s` and the other 1. The terms get `s` if it
cannot enlarge them, and otherwise their total does, once the loop has ended:

    t + sum(g / s)    ->    t + sum(g / inner) / outer
"""

from collections.abc import Sequence
from math import inf

from xdsl.dialects import arith, math, scf
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.descriptions.movement import Broadcast
from mesh_dialect.descriptions.registry import applies, describe
from mesh_dialect.dialects.dense import splat
from mesh_dialect.ir.types import is_tensor, shape_of
from mesh_dialect.passes.pipeline.layout import block_of
from mesh_dialect.passes.pipeline.loops import FIRST_CARRY, Carry
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape
from mesh_dialect.rules.registry import is_repeatable

_LONGEST_CHAIN = 8


def is_invariant(value: SSAValue, loop: scf.ForOp, depth: int = 0) -> bool:
    """Whether a few ops make the tensor `value` of what lies outside of `loop`."""
    if block_of(value) is not loop.body.block:
        return is_tensor(value)
    if not isinstance(value, OpResult) or value.op.regions or depth > _LONGEST_CHAIN:
        return False
    operands = value.op.operands
    return is_repeatable(value.op) and all(is_invariant(v, loop, depth + 1) for v in operands)


def _copy(build: TensorBuilder, op: Operation, operands: Sequence[SSAValue]) -> Operation:
    copy = build.add(op.clone())
    copy.operands = operands
    return copy


def _hoisted(build: TensorBuilder, value: SSAValue, loop: scf.ForOp) -> SSAValue:
    if not isinstance(value, OpResult) or value.op.parent is not loop.body.block:
        return value
    operands = [_hoisted(build, operand, loop) for operand in value.op.operands]
    return _copy(build, value.op, operands).results[value.index]


def _builder_for(op: Operation) -> TensorBuilder:
    build = TensorBuilder(Block())
    build.location = op.location
    return build


def _inner_and_outer(build: TensorBuilder, scale: SSAValue, divides: bool) -> list[SSAValue]:
    if isinstance(scale, OpResult) and isinstance(describe(scale.op), Broadcast):
        parts = _inner_and_outer(build, scale.op.operands[0], divides)
        return [_copy(build, scale.op, [part]).results[0] for part in parts]
    number = build.element(scale, [0] * len(shape_of(scale)))
    size = build.value(math.AbsFOp(number))
    low, high = (build.scalar(n, number.type) for n in ((0.0, 1.0) if divides else (1.0, inf)))
    bounds = (build.value(arith.CmpfOp(a, b, "olt")) for a, b in ((low, size), (size, high)))
    enlarges = build.all_of([*bounds])
    one = build.scalar(1.0, number.type)
    parts = build.select(enlarges, one, number), build.select(enlarges, number, one)
    return [build.full(static_shape(scale), part) for part in parts]


def split_scale(loop: scf.ForOp, carry: Carry, scaling: Operation, port: int) -> None:
    """In each trip `carry` adds a multiple of what `scaling` gives. `port` is the scale's."""
    before = _builder_for(scaling)
    scale = _hoisted(before, scaling.operands[port], loop)
    inner, outer = _inner_and_outer(before, scale, applies(scaling, "divide"))
    scaling.operands[port] = inner
    zeros = before.value(arith.ConstantOp(splat(-0.0, carry.initial.type)))  # pyright: ignore[reportArgumentType]
    loop.operands[FIRST_CARRY + carry.argument.index - 1] = zeros
    Rewriter.inline_block(before.block, InsertPoint.before(loop))
    after = _builder_for(scaling)
    uses = list(carry.result.uses)
    operands = [outer if i == port else carry.result for i in range(2)]
    (scaled,) = _copy(after, scaling, operands).results
    addition = carry.yielded.owner
    assert isinstance(addition, Operation)
    (total,) = _copy(after, addition, [carry.initial, scaled]).results
    Rewriter.inline_block(after.block, InsertPoint.after(loop))
    for use in uses:
        use.operation.operands[use.index] = total
